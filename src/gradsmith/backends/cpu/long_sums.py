"""Sums that stay accurate at any length.

A float that takes a million terms one by one ends too coarse for them. So terms are added in short
runs, and each run is added to a total, leaving its rounding error for the next (Kahan, 1965).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from gradsmith.ir import Dim
from gradsmith.ir.dims import Counter, ceil_divide, dim_max, dim_min, product, provably_at_most
from gradsmith.loops.indexing import linearize
from gradsmith.loops.nests import nest, when
from gradsmith.loops.scalars import Local, Scalar, apply, nonnegative, number, select
from gradsmith.loops.statements import Assign, For, Statement, Store
from gradsmith.lower.kernel import KernelContext
from gradsmith.lower.nests.nest import Nest
from gradsmith.lower.nests.stages import ACCURATE_TERMS

_RUN = 256  # terms for each lane: their error stays near 1e-6, and carrying costs under 1%


def is_long(turns: Dim) -> bool:
    return not provably_at_most(turns, _RUN)


def in_runs(body: Sequence[Statement], sums: Sequence[Local], terms: Dim) -> list[Statement]:
    """`body` with `sums` carried after each run of its loops, a turn of which adds `terms`."""
    carry = [statement for local in sums for statement in _carry(local)]
    length = max(_RUN // max(terms, 1), 1) if isinstance(terms, int) else 1
    return [
        _divided(s, length, lambda _: carry) if sums and isinstance(s, For) else s for s in body
    ]


def _divided(loop: For, length: Dim, carry: Callable[[Counter], list[Statement]]) -> For:
    run = Counter(f"{loop.counter!r}_run", ceil_divide(loop.stop - loop.start, length))
    first = loop.start + run.dim * length
    inner = replace(loop, start=first, stop=dim_min(first + length, loop.stop))
    return For(run, 0, run.extent, [inner, *carry(run)])


def in_stored_runs(
    name: str, body: list[Statement], sums: Sequence[Nest], level: int, context: KernelContext
) -> list[Statement]:
    """`body`, the loop `level` from the inside, in runs for `sums`, which add into their places.

    A sum that turns out to be one run long skips the carry.
    """
    inside = [[a.extent for a in each.axes[-level:] if a.reduced] for each in sums]
    if all(provably_at_most(product(extents), ACCURATE_TERMS) for extents in inside):
        return body
    per_turn = dim_max(reduce(dim_max, (product(extents[1:]) for extents in inside)), 1)

    def carry(run: Counter) -> list[Statement]:
        loops: list[Statement] = []
        for n, each in enumerate(sums):
            kept = [axis.counter for axis in each.axes[-level:] if not axis.reduced]
            place, extents = each.place, [counter.extent for counter in kept]
            totals = context.workspace(f"{name}_totals{level}_{n}", place.dtype, product(extents))
            total = totals[linearize([counter.dim for counter in kept], extents)]
            old = select(nonnegative(run.dim - 1), total, 0)
            new = Local(f"{totals.name}_new", place.dtype, 1)
            left = select(nonnegative(run.dim + 1 - run.extent), new, _error(old, place, new))
            stores = [Store(x.buffer, x.index, value) for x, value in ((place, left), (total, new))]
            loops += nest(kept, [Assign(new, old + place), *stores])
        return when(nonnegative(run.extent - 2), loops)

    length = dim_max(ACCURATE_TERMS // per_turn, 1)
    return [_divided(each, length, carry) if isinstance(each, For) else each for each in body]


def with_totals(body: Sequence[Statement], sums: Sequence[Local]) -> list[Statement]:
    """`body`, which is `in_runs`, and after which each of `sums` is whole."""
    before = [Assign(_total(local), number(0, local.dtype)) for local in sums]
    return [*before, *body, *(Assign(local, _total(local) + local) for local in sums)]


def _total(local: Local) -> Local:
    return Local(f"{local.name}_total", local.dtype, local.lanes)


def _carry(local: Local) -> list[Statement]:
    total, new = _total(local), Local(f"{local.name}_new", local.dtype, local.lanes)
    return [
        Assign(new, total + local),
        Assign(local, _error(total, local, new)),
        Assign(total, new),
    ]


def _error(total: Scalar, run: Scalar, new: Scalar) -> Scalar:
    """What `new`, the rounded sum of `total` and `run`, has lost."""
    return select(apply("abs", new) < math.inf, run - (new - total), 0)
