"""Selecting and writing with masks, and products over groups of rows."""

from collections.abc import Sequence
from typing import Any

from gradsmith.frontends.torch.converters.registry import (
    Site,
    aligned,
    as_tensor,
    converts,
    op,
    refuse,
    stretched,
)
from gradsmith.ir import Expr, Shape, const
from gradsmith.ir.dims import exact_quotient, product
from gradsmith.ir.types import broadcast_shapes
from gradsmith.ops.primitives.domains import check_domain
from gradsmith.ops.primitives.views import inverse, unstretched
from gradsmith.ops.tensor.shapes import permuted, reshaped

# Their converters make a count, so they cannot ask the site for the shape of their result.
COUNTING = frozenset({"index", "nonzero", "nonzero_numpy", "argwhere", "masked_select", "where"})


def is_mask(index: Expr | None) -> bool:
    return index is not None and index.dtype in ("bool", "uint8")


@converts("nonzero", "argwhere")
def nonzero(site: Site, x: Expr) -> Expr:
    if not x.ndim:
        return op.zeros((*site.sizes.counts.positions(x).shape, 0), "int64")
    return op.stack(site.sizes.counts.coordinates(x), 1)


@converts("nonzero_numpy", "where.default")
def coordinates(site: Site, x: Expr) -> list[Expr]:
    return site.sizes.counts.coordinates(x)


@converts("masked_select")
def masked_select(site: Site, x: Expr, mask: Expr) -> Expr:
    shape = broadcast_shapes(x.shape, mask.shape)
    return op.gather(op.flatten(stretched(x, shape)), [site.sizes.counts.positions(mask, shape)])


@converts("masked_scatter")
def masked_scatter(site: Site, x: Expr, mask: Expr, source: Expr) -> Expr:
    x, mask, size = site.filled(x), aligned(unstretched(mask), site.shape), source.tensor_type.size
    # A mask that is the same along the last axes, as one of tokens is, takes whole rows.
    shape = (1,) * (x.ndim - mask.ndim) + mask.shape
    rank = max((axis + 1 for axis, each in enumerate(shape) if each != 1), default=0)
    rows = exact_quotient(size, product(x.shape[rank:]))
    if rows is None:
        rank, rows = x.ndim, size
    by_row = stretched(reshaped(as_tensor(mask, "bool"), shape[:rank]), x.shape[:rank])
    return op.masked_scatter(x, by_row, reshaped(source, (rows, *x.shape[rank:])))


def without_masks(
    site: Site, x: Expr, indices: Sequence[Expr | None]
) -> tuple[Expr, list[Expr | None]]:
    """`x` with the axes of each mask as one, and `indices` with positions on that for the mask."""
    shape, rest, plain = [], list(x.shape), list(indices)
    for number, index in enumerate(indices):
        width = 1
        if index is not None and is_mask(index):
            width, plain[number] = index.ndim, site.sizes.counts.positions(index)
        shape.append(product(rest[:width]))
        rest = rest[width:]
    return reshaped(x, (*shape, *rest)), plain


def put_by_mask(x: Expr, axis: int, mask: Expr, values: Expr, accumulate: bool) -> Expr:
    """`x[:, ..., mask] = values`, or `+=`, for a mask from `axis` on. It needs no count."""
    stop = axis + mask.ndim
    mask, rank = reshaped(as_tensor(mask, "bool"), x.shape[axis:stop]), x.ndim - mask.ndim + 1
    values = reshaped(values, ((1,) * rank + values.shape)[-rank:])
    if values.shape[axis] == 1:
        spread = reshaped(values, _replacing(values.shape, axis, (1,) * mask.ndim))
        chosen = reshaped(mask, (*mask.shape, *[1] * (x.ndim - stop)))
        return op.where(chosen, x + aligned(spread, x.shape) if accumulate else spread, x)
    order = [*range(axis, stop), *range(axis), *range(stop, x.ndim)]
    front, rows = permuted(x, order), permuted(values, [axis, *range(axis), *range(axis + 1, rank)])
    rows = stretched(rows, (rows.shape[0], *front.shape[mask.ndim :]))
    differs = op.not_equal(op.sum(mask.astype("int64")), rows.shape[0]).astype("int64")
    passed = check_domain(differs, "the mask must select as many places as there are values")
    mask = mask & op.equal(passed, 0)
    if accumulate:
        result = front + op.masked_scatter(op.zeros_like(front), mask, rows)
    else:
        result = op.masked_scatter(front, mask, rows)
    return permuted(result, inverse(order))


def _replacing(shape: Shape, axis: int, sizes: Shape) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@converts("histc")
def histogram(site: Site, x: Expr, bins: int, low: Any, high: Any) -> Expr:
    x = op.flatten(x)
    if low == high:  # then the data gives the range
        is_flat = op.equal(op.min(x), op.max(x)).astype(x.dtype)
        low, high = op.min(x) - is_flat, op.max(x) + is_flat
    low, high = as_tensor(low, x.dtype), as_tensor(high, x.dtype)
    inside = (x >= low) & (x <= high)
    places = op.where(inside, (x - low) * bins / (high - low), 0).astype("int64")
    # The scatter clamps the upper edge into the last bin.
    return op.scatter(op.broadcast_to(const(0, "int64"), (bins,)), [places], inside.astype("int64"))


@converts("_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_matmul(
    site: Site, a: Expr, b: Expr, ends: Expr | None, bias: Expr | None = None, dtype: Any = None
) -> Expr:
    refuse(bias is not None, "with a bias")
    if ends is None:
        return op.matmul(a, b)
    refuse((a.ndim, b.ndim) != (2, 3), "with groups of anything but the first operand's rows")
    return op.grouped_matmul(a, b, ends)
