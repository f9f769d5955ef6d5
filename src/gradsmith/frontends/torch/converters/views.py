"""Reshaping, slicing and joining. Views are made of the primitives that a write can undo."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from gradsmith.frontends.formulas import span
from gradsmith.frontends.torch.converters.registry import (
    Site,
    as_tensor,
    converts,
    op,
    refuse,
    stretched,
)
from gradsmith.ir import Dim, Expr
from gradsmith.ir.dims import dim_max
from gradsmith.ir.types import replaced
from gradsmith.ops.primitives.slices import unslice
from gradsmith.ops.primitives.views import inverse
from gradsmith.ops.tensor.shapes import moved, permuted, reshaped
from gradsmith.ops.tensor.slicing import padded


def position(site: Site, index: Dim, size: Dim) -> Dim:
    """An index that counts from the end if it is negative."""
    return index + size if site.sizes.negative(index) else index


@converts(
    "alias", "clone", "contiguous", "lift_fresh", "lift_fresh_copy", "to", "_to_copy", "type_as",
    "resolve_conj", "resolve_neg", "positive", "alias_copy",
)  # fmt: skip
def same(site: Site, x: Expr, *_: Any, **__: Any) -> Expr:
    return x


@converts("detach", "detach_copy")
def detach(site: Site, x: Expr) -> Expr:
    return op.stop_gradient(x)


@converts(
    "view.default", "_unsafe_view", "reshape", "flatten", "unflatten", "unsqueeze", "view_as",
    "reshape_as", "ravel", "view_copy.default", "unsqueeze_copy",
)  # fmt: skip
def reshape(site: Site, x: Expr, *_: Any) -> Expr:
    return reshaped(x, site.shape)


def squeezed_axes(rank: int, axes: int | Sequence[int] | None = None) -> Sequence[int]:
    """The axes that a squeeze drops if their size is 1."""
    if axes is None or rank == 0:
        return range(rank)
    return [axes] if isinstance(axes, int) else axes


@converts("squeeze", "squeeze_copy")
def squeeze(site: Site, x: Expr, axes: Any = None) -> Expr:
    for size in (x.shape[axis] for axis in squeezed_axes(x.ndim, axes)):
        if not isinstance(size, int):
            site.sizes.require(f"{size} != 1", dim_max(size - 1, 1 - size) - 1, firm=False)
    return reshaped(x, site.shape)


@converts("expand", "expand_as", "broadcast_to", "expand_copy")
def expand(site: Site, x: Expr, *_: Any, **__: Any) -> Expr:
    return stretched(x, site.shape)


@converts("permute", "permute_copy", "numpy_T")
def permute(site: Site, x: Expr, axes: Sequence[int] | None = None) -> Expr:
    return op.permute_dims(x, axes)


@converts("transpose", "swapaxes", "swapdims", "t", "transpose_copy", "t_copy")
def transpose(site: Site, x: Expr, first: int = 0, second: int = -1) -> Expr:
    axes = list(range(x.ndim))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return op.permute_dims(x, axes)


def _slice_start(site: Site, start: Dim | None, size: Dim) -> Dim:
    return dim_max(position(site, start or 0, size), 0)


@converts("slice", "slice_copy")
def slice_of(site: Site, x: Expr, axis: int, start: Any, end: Any, step: Dim) -> Expr:
    refuse(not isinstance(step, int), "with a symbolic step")
    return span(x, axis, _slice_start(site, start, x.shape[axis]), site.shape[axis], int(step))


@converts("narrow.default", "narrow_copy")
def narrow(site: Site, x: Expr, axis: int, start: Dim, length: Dim) -> Expr:
    return span(x, axis, position(site, start, x.shape[axis]), length)


@converts("select", "select_copy")
def select(site: Site, x: Expr, axis: int, index: Dim) -> Expr:
    return op.reshape(span(x, axis, position(site, index, x.shape[axis]), 1), site.shape)


@converts("split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk")
def split(site: Site, x: Expr, _: Any, axis: int) -> list[Expr]:
    counts = [part.shape[axis] for part in site.types]
    starts = accumulate(counts[:-1], initial=0)
    return [span(x, axis, *bounds) for bounds in zip(starts, counts, strict=False)]


@converts("unbind", "unbind_copy")
def unbind(site: Site, x: Expr, axis: int) -> list[Expr]:
    return [select(site, x, axis, index) for index in range(len(site.types))]


@converts("slice_scatter")
def slice_scatter(
    site: Site, x: Expr, part: Expr, axis: int, start: Any, end: Any = None, step: int = 1
) -> Expr:
    starts = replaced([0] * x.ndim, axis, _slice_start(site, start, x.shape[axis]))
    lattice = starts, x.shape, replaced([1] * x.ndim, axis, step)
    inside = unslice(stretched(as_tensor(True, "bool"), part.shape), *lattice)
    return op.where(inside, unslice(as_tensor(part, x.dtype), *lattice), x)


@converts("select_scatter")
def select_scatter(site: Site, x: Expr, part: Expr, axis: int, index: int) -> Expr:
    return slice_scatter(site, x, op.reshape(part, replaced(x.shape, axis, 1)), axis, index)


@converts("cat", "concat", "concatenate")
def concatenate(site: Site, tensors: Sequence[Expr], axis: int) -> Expr:
    # PyTorch lets an empty vector join tensors of any rank.
    parts = [
        reshaped(as_tensor(x, site.dtype), replaced(site.shape, axis, x.shape[axis]))
        for x in tensors
        if x.shape != (0,)
    ]
    return op.concat(parts, axis) if len(parts) > 1 else (parts or tensors)[0]


@converts("stack")
def stack(site: Site, tensors: Sequence[Expr], axis: int) -> Expr:
    shape = replaced(site.shape, axis, 1)
    return concatenate(site, [op.reshape(x, shape) for x in tensors], axis)


@converts("flip")
def flip(site: Site, x: Expr, axes: Sequence[int]) -> Expr:
    return op.flip(x, axes) if x.ndim else x


@converts("repeat", "tile")
def repeat(site: Site, x: Expr, counts: Sequence[Dim]) -> Expr:
    return op.tile(x, counts)


@converts("diagonal")
def diagonal(site: Site, x: Expr, offset: int, first: int, second: int) -> Expr:
    axes = [first % x.ndim, second % x.ndim]
    x = op.permute_dims(x, [*axes, *(axis for axis in range(x.ndim) if axis not in axes)])
    steps = op.iota(site.shape[-1])
    found = op.gather(x, [steps + max(-offset, 0), steps + max(offset, 0)])
    return op.permute_dims(found, [*range(1, found.ndim), 0])


@converts("diagonal_scatter")
def diagonal_scatter(site: Site, x: Expr, part: Expr, offset: int, first: int, second: int) -> Expr:
    axes = [first % x.ndim, second % x.ndim]
    order, steps = [*axes, *(a for a in range(x.ndim) if a not in axes)], op.iota(part.shape[-1])
    places = [steps + max(-offset, 0), steps + max(offset, 0)]
    y = op.index_put(permuted(x, order), places, moved(as_tensor(part, x.dtype), -1, 0))
    return permuted(y, inverse(order))


@converts("take")
def take(site: Site, x: Expr, indices: Expr) -> Expr:
    return op.take(op.flatten(x), indices)


@converts("put")
def put(site: Site, x: Expr, indices: Expr, values: Expr, accumulate: bool) -> Expr:
    flat = op.index_put(op.flatten(x), [op.flatten(indices)], op.flatten(values), accumulate)
    return reshaped(flat, x.shape)


@converts("unfold")
def unfold(site: Site, x: Expr, axis: int, size: Dim, step: int) -> Expr:
    return op.windows(x, [axis], [size], [step], [1])


@converts("constant_pad_nd")
def pad_with_value(site: Site, x: Expr, widths: Sequence[Dim], value: Any) -> Expr:
    axes = [x.ndim - 1 - back for back in range(len(widths) // 2)]
    return reshaped(padded(x, axes, [*widths[::2], *widths[1::2]], value or 0), site.shape)


@converts("pad")
def pad(site: Site, x: Expr, widths: Sequence[Dim], mode: str, value: Any) -> Expr:
    if mode == "constant":
        return pad_with_value(site, x, widths, value)
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        refuse(min(map(site.sizes.at_example, (before, after))) < 0, "with negative widths")
        size = x.shape[-back]
        if mode == "reflect":
            ends = [span(x, -back, before, before, -1), span(x, -back, size - 2, after, -1)]
        elif mode == "circular":
            ends = [span(x, -back, size - before, before), span(x, -back, 0, after)]
        else:
            ends = [
                op.broadcast_to(span(x, -back, edge, 1), replaced(x.shape, -back, width))
                for edge, width in ((0, before), (size - 1, after))
            ]
        x = op.concat([ends[0], x, ends[1]], -back)
    return x
