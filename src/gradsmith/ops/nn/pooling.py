"""Pooling, as reductions over sliding windows."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from gradsmith.ir import Dim, Expr, Shape, const
from gradsmith.ir.dims import ceil_divide, dim_max, dim_min, exact_quotient, product
from gradsmith.ir.dtypes import limits
from gradsmith.ops.attributes import AxisList, Flag, Ints, Operand, Sizes, dims, optional
from gradsmith.ops.composite import Composite, composite
from gradsmith.ops.nn.common import along, flat_positions, floating, reciprocal
from gradsmith.ops.nn.spatial import layout_of, per_axis, per_side, relaid, spatial_axes
from gradsmith.ops.primitive import Gradients
from gradsmith.ops.primitives.arithmetic import equal, maximum, minimum, where
from gradsmith.ops.primitives.markers import require
from gradsmith.ops.primitives.reductions import reduce_max, reduce_min, reduce_sum
from gradsmith.ops.primitives.slices import fold, windows
from gradsmith.ops.primitives.views import broadcast_to, iota
from gradsmith.ops.tensor.indexing import gather_along
from gradsmith.ops.tensor.shapes import reshaped
from gradsmith.ops.tensor.slicing import padded
from gradsmith.ops.tensor.statistics import count_over

_PAST_THE_END = 2**31 - 1


@composite("nn.window_max", widen=True)
def window_max(
    data: Operand, axes: AxisList, sizes: Sizes, strides: Ints, padding: Sizes, dilation: Ints
) -> Expr:
    """The maximum of each window along `axes`. Of equal elements, the first gets the gradient."""
    whole = padded(data, axes, padding, limits(data.dtype)[0])
    return reduce_max(windows(whole, axes, sizes, strides, dilation), range(-len(axes), 0))


@window_max.gradient
def _window_max_gradient(dy: Expr, y: Expr, data: Expr, **attrs: Any) -> Gradients:
    axes, sizes, strides, padding, dilation = attrs.values()
    whole = padded(data, axes, padding, math.nan)  # equal to nothing, so padding never wins a tie
    values = windows(whole, axes, sizes, strides, dilation)
    position = flat_positions(sizes).astype("int32")
    hits = equal(values, along(y, 0, values.ndim))
    first = reduce_min(where(hits, position, _PAST_THE_END), range(-len(axes), 0), True)
    shares = where(equal(position, first), along(dy, 0, values.ndim), 0)
    total = fold(shares, axes, [whole.shape[axis] for axis in axes], strides, dilation)
    return (padded(total, axes, [-pad for pad in padding]),)


def _rounded_up(
    sizes: Shape, strides: Sequence[int], padding: Shape, dilation: Sequence[int]
) -> Shape:
    """`padding` extended to admit a last, partial window, unless that would hold only padding."""
    before, after = padding[: len(sizes)], padding[len(sizes) :]
    axes = zip(after, sizes, strides, dilation, strict=True)
    return before + tuple(
        dim_max(pad, dim_min(pad + stride - 1, (size - 1) * gap)) for pad, size, stride, gap in axes
    )


def _window_mean(
    x: Expr,
    axes: Sequence[int],
    sizes: Shape,
    strides: Sequence[int],
    padding: Shape,
    dilation: Sequence[int],
    counted: Shape,
) -> Expr:
    """The mean of each window. Of `padding`, only the part `counted` adds to the divisor."""

    def sums(values: Expr, amounts: Sequence[Dim]) -> Expr:
        pieces = windows(padded(values, axes, amounts), axes, sizes, strides, dilation)
        return reduce_sum(pieces, range(-len(axes), 0))

    dtype = floating(x)
    if counted == padding:
        return sums(x, padding) * reciprocal(product(sizes), dtype)
    plane = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    ones = padded(broadcast_to(const(1, dtype), plane), axes, counted, 1.0)
    counts = sums(ones, [pad - part for pad, part in zip(padding, counted, strict=True)])
    return sums(x, padding) * (1 / maximum(counts, 1))


class _SlidingPool(Composite):
    if TYPE_CHECKING:  # which cannot see the signature of a body that a function makes

        def __call__(
            self, data: Operand, pool_size: Any = 1, strides: Any = 1, padding: Any = 0,
            dilation: Any = 1, ceil_mode: bool = False, count_include_pad: bool = False,
            layout: str = ..., out_layout: str | None = None,
        ) -> Expr: ...  # fmt: skip


def _sliding_pool(name: str, letters: str, average: bool, doc: str) -> _SlidingPool:
    rank = len(letters) - 2

    def pool(
        data: Operand,
        pool_size: Annotated[Any, per_axis(rank, dims)] = 1,
        strides: Annotated[Any, per_axis(rank)] = 1,
        padding: Annotated[Any, per_side(rank)] = 0,
        dilation: Annotated[Any, per_axis(rank)] = 1,
        ceil_mode: Flag = False,
        count_include_pad: Flag = False,
        layout: Annotated[str, layout_of(letters)] = letters,
        out_layout: Annotated[str | None, layout_of(letters, optional=True)] = None,
    ) -> Expr:
        axes = spatial_axes(data, layout)
        full = _rounded_up(pool_size, strides, padding, dilation) if ceil_mode else padding
        if average:
            counted = padding if count_include_pad else (0,) * len(padding)
            y = _window_mean(data, axes, pool_size, strides, full, dilation, counted)
        else:
            y = window_max(data, axes, pool_size, strides, full, dilation)
        return relaid(y, layout, out_layout or layout)

    pool.__doc__ = f"{doc} With `ceil_mode`, a last window may be partial."
    return _SlidingPool(name, pool, widen=True)


_MAX = "The maximum of each window; the first of equal elements gets the gradient."
_MEAN = "The mean of each window, counting the padding only with `count_include_pad`."
max_pool1d = _sliding_pool("nn.max_pool1d", "NCW", False, _MAX)
max_pool2d = _sliding_pool("nn.max_pool2d", "NCHW", False, _MAX)
max_pool3d = _sliding_pool("nn.max_pool3d", "NCDHW", False, _MAX)
avg_pool1d = _sliding_pool("nn.avg_pool1d", "NCW", True, _MEAN)
avg_pool2d = _sliding_pool("nn.avg_pool2d", "NCHW", True, _MEAN)
avg_pool3d = _sliding_pool("nn.avg_pool3d", "NCDHW", True, _MEAN)


def _bin_axis(x: Expr, axis: int, bins: Dim, average: bool) -> Expr:
    """Pool `axis` into `bins` that cover it evenly, and may overlap and differ in size."""
    length = x.shape[axis]
    start = along(iota(bins), 0, 2) * length // bins
    stop = (along(iota(bins), 0, 2) * length + (length + bins - 1)) // bins
    widest = ceil_divide(length, bins) + 1
    index = start + iota(widest)
    values = gather_along(x, minimum(index, stop - 1), axis)
    if average:
        inside = where(along(index < stop, axis, values.ndim), values, 0)
        share = along(1 / (stop - start).astype(x.dtype), axis, values.ndim)
        y = reduce_sum(inside, axis + 1, True) * share
    else:
        y = window_max(values, [axis + 1], [widest], [1], [0, 0], [1])
    return reshaped(y, (*x.shape[:axis], bins, *x.shape[axis + 1 :]))


def _binned(x: Expr, axes: Sequence[int], bins: Shape, average: bool) -> Expr:
    for axis in axes:
        x = require(x, x.shape[axis] - 1, "cannot pool an empty axis")
    sizes = [exact_quotient(x.shape[axis], count) for axis, count in zip(axes, bins, strict=True)]
    if average and set(bins) == {1}:
        return reduce_sum(x, axes, True) * reciprocal(count_over(x, axes), x.dtype)
    if all(isinstance(size, int) for size in sizes):
        equal_bins: Any = tuple(sizes)
        none, ones = (0,) * 2 * len(axes), (1,) * len(axes)
        if average:
            return _window_mean(x, axes, equal_bins, equal_bins, none, ones, none)
        return window_max(x, axes, equal_bins, equal_bins, none, ones)
    # The width goes first, so that the first of equal maxima is the first in row-major order.
    for axis, count in reversed(list(zip(axes, bins, strict=True))):
        x = _bin_axis(x, axis, count, average)
    return x


class _AdaptivePool(Composite):
    if TYPE_CHECKING:

        def __call__(
            self, data: Operand, output_size: Any = None, layout: str = ..., out_layout: Any = None
        ) -> Expr: ...


def _adaptive_pool(name: str, letters: str, average: bool) -> _AdaptivePool:
    def pool(
        data: Operand,
        output_size: Annotated[Any, optional(per_axis(len(letters) - 2, dims))] = None,
        layout: Annotated[str, layout_of(letters)] = letters,
        out_layout: Annotated[str | None, layout_of(letters, optional=True)] = None,
    ) -> Expr:
        floating(data)
        axes = spatial_axes(data, layout)
        y = data if output_size is None else _binned(data, axes, output_size, average)
        return relaid(y, layout, out_layout or layout)

    statistic = "mean" if average else "maximum"
    pool.__doc__ = f"The {statistic} of each of `output_size` bins that cover the input evenly."
    return _AdaptivePool(name, pool, widen=True)


adaptive_avg_pool1d = _adaptive_pool("nn.adaptive_avg_pool1d", "NCW", True)
adaptive_avg_pool2d = _adaptive_pool("nn.adaptive_avg_pool2d", "NCHW", True)
adaptive_avg_pool3d = _adaptive_pool("nn.adaptive_avg_pool3d", "NCDHW", True)
adaptive_max_pool1d = _adaptive_pool("nn.adaptive_max_pool1d", "NCW", False)
adaptive_max_pool2d = _adaptive_pool("nn.adaptive_max_pool2d", "NCHW", False)
adaptive_max_pool3d = _adaptive_pool("nn.adaptive_max_pool3d", "NCDHW", False)
