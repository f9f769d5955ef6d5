"""Rows for sizes that depend on data, and for grouped products.

The table knows every shape beforehand, so these rows pad or reduce a selection.
"""

import numpy as np

from gradsmith import op
from gradsmith.passes.counts import padded_to_bounds
from tests.ops.table import Case, Operand, indices


def padded(x, rows):
    return np.concatenate([x, np.zeros((rows - len(x), *x.shape[1:]), x.dtype)])


def written(x, mask, values):
    x = x.copy()
    x[mask] = values[: mask.sum()]
    return x


def by_groups(x, weight, ends):
    group = np.searchsorted(ends, np.arange(len(x)), "right")
    matrices = np.concatenate([weight, np.zeros_like(weight[:1])])[group]
    return np.einsum("mk,mkn->mn", x, matrices)


def ends(text, rows):
    return Operand(text, lambda rng, shape, size: np.sort(rng.integers(0, size(rows) + 1, shape)))


CASES = [
    Case(
        op.bounded_range,
        [indices("i32[]", "n + 1"), "f32[n]"],
        call=lambda count, x: op.sum(op.take(x, op.bounded_range(count, x.shape[0]))),
        expect=lambda count, x: x[:count].sum(),
    ),
    Case(
        op.flatnonzero,
        ["bool[n, m]"],
        call=lambda x: padded_to_bounds(op.flatnonzero(x)),
        expect=lambda x: padded(np.flatnonzero(x), x.size),
    ),
    Case(
        op.nonzero,
        ["i32[n, 2, m]"],
        call=lambda x: padded_to_bounds(op.nonzero(x)),
        expect=lambda x: padded(np.argwhere(x), x.size),
    ),
    Case(
        op.masked_select,
        ["f32[n, m, 3]", "bool[n, m]"],
        call=lambda x, mask: padded_to_bounds(op.masked_select(x, mask)),
        expect=lambda x, mask: padded(x[mask], mask.size),
    ),
    Case(op.masked_scatter, ["f32[n, 3]", "bool[n]", "f32[n + 1, 3]"], expect=written),
    Case(op.grouped_matmul, ["f32[n, k]", "f32[g, k, 19]", ends("i32[g]", "n")], expect=by_groups),
]
