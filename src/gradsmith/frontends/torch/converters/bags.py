"""`EmbeddingBag`: the rows of a table, reduced over each bag of indices."""

import math
from typing import Any

from gradsmith.frontends.formulas import span
from gradsmith.frontends.torch.converters.registry import Site, aligned, converts, nn, op, refuse
from gradsmith.ir import Constant, Dim, Expr
from gradsmith.ir.dims import ceil_divide, exact_quotient
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ir.graph import is_call
from gradsmith.ops.primitives.arithmetic import as_dtype_of

_SUM, _MEAN, _MAX = range(3)


@converts("embedding_bag.padding_idx")
def padded_bag(site: Site, table: Expr, *rest: Any) -> tuple[Any, ...]:
    """Only here does a negative padding count from the end. Elsewhere it means none."""
    *others, padding = rest
    is_negative = padding is not None and padding < 0
    others.append(padding + table.shape[0] if is_negative else padding)
    return embedding_bag(site, table, *others)


@converts("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    site: Site,
    table: Expr,
    indices: Expr,
    offsets: Expr,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Expr | None,
    has_last_offset: bool,
    padding: int | None = None,
) -> tuple[Any, ...]:
    refuse(by_frequency, "with scale_grad_by_freq")
    refuse(indices.ndim != 1, "with indices that are not flat")
    padding = None if padding is None or padding < 0 else padding
    bags, dtype = site.shape[0], compute_dtype(table.dtype)
    length = None if mode == _MAX or has_last_offset else _common_length(offsets, indices.shape[0])
    owners = None
    if length is None:
        owners = _owners(offsets, indices.shape[0], has_last_offset)
    else:
        indices = op.reshape(indices, (indices.shape[0] // length, length))

    def total(x: Expr) -> Expr:
        if owners is None:
            return op.sum(x, 1)
        return span(op.scatter(op.zeros((bags + 1, x.shape[1]), dtype), [owners], x), 0, 0, bags)

    rows = as_dtype_of(nn.embedding(table, indices, padding, sparse), dtype)
    column = (*indices.shape, 1)
    counted = op.ones(column, "bool") if padding is None else op.reshape(indices, column) != padding
    if owners is not None and mode == _MAX:
        owners = op.where(op.reshape(counted, owners.shape), owners, op.dim_value(bags, "int64"))
        return _maxima(rows, owners, bags), None, None, None
    if weights is not None:
        rows = rows * op.reshape(as_dtype_of(weights, dtype), column)
    sums = total(rows if padding is None else op.where(counted, rows, 0))
    if mode == _MEAN:
        sums = sums / op.maximum(total(counted.astype(dtype)), 1)
    return aligned(sums, site.shape), None, None, None


def _common_length(offsets: Expr, count: Dim) -> Dim | None:
    """The length of every bag, if `offsets` is the `arange` that PyTorch makes for a matrix."""
    while is_call(offsets, op.astype) or is_call(offsets, op.stop_gradient):
        offsets = offsets.args[0]
    length: Dim = 1
    if is_call(offsets, op.multiply):
        offsets, step = offsets.args
        if is_call(step, op.dim_value):
            length = step.attrs.dim
        elif isinstance(step, Constant) and step.ndim == 0 and step.data > 0:
            length = int(step.data)
        else:
            return None
    if not is_call(offsets, op.iota) or (bags := exact_quotient(count, length)) is None:
        return None
    return length if offsets.shape[0] in (bags, ceil_divide(count, length)) else None


def _owners(offsets: Expr, count: Dim, has_last_offset: bool) -> Expr:
    """The bag of each of `count` indices. Those after the last bag have the number of bags."""
    starts = op.check_index(offsets, count + 1, what="bag offset")
    if not has_last_offset:
        starts = op.concat([starts, op.reshape(op.dim_value(count, "int64"), (1,))])
    bags = starts.shape[0] - 1
    starts, ends, first = span(starts, 0, 0, bags), span(starts, 0, 1, bags), span(starts, 0, 0, 1)
    # The ends are rebuilt from what is checked, so that the checks stay.
    lengths = op.check_index(ends - starts, count + 1, what="bag length")
    ends = starts + lengths + op.check_index(first, 1, what="first bag offset")
    ending = op.scatter(op.zeros((count + 1,), "int64"), [ends], op.ones(ends.shape, "int64"))
    return op.cumsum(span(ending, 0, 0, count), 0)


def _maxima(rows: Expr, owners: Expr, bags: Dim) -> Expr:
    """Of equal elements the first has the gradient. An empty bag gives zeros."""
    (count, width), fixed = rows.shape, op.stop_gradient(rows)
    shape, none = (bags + 1, width), op.dim_value(count, "int64")
    best = op.scatter(op.full(shape, -math.inf, rows.dtype), [owners], fixed, "max")
    positions = op.reshape(op.iota(count), (count, 1))
    candidates = op.where(fixed < op.gather(best, [owners]), none, positions)
    winners = op.scatter(op.broadcast_to(none, shape), [owners], candidates, "min")
    padded = op.concat([rows, op.zeros((1, width), rows.dtype)])
    return op.gather(padded, [span(winners, 0, 0, bags), op.iota(width)])
