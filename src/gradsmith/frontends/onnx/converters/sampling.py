"""Resize and GridSample: reading a tensor between its elements, in all of ONNX's conventions."""

import itertools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

from gradsmith.errors import InvalidValueError, UndecidableError, UnsupportedError
from gradsmith.frontends.onnx.converters.axes import moved, unstacked, widened
from gradsmith.frontends.onnx.folding import Ratio, tensor_of
from gradsmith.frontends.onnx.node import Node, converts, fixed
from gradsmith.ir import Dim, Expr, const
from gradsmith.ir.dtypes import is_float
from gradsmith.ops import op
from gradsmith.ops.attributes import axis_list
from gradsmith.ops.nn.common import along
from gradsmith.ops.tensor.indexing import gather_along
from gradsmith.ops.tensor.shapes import positions

# The weight of an element at a distance from the point that is read.
Kernel = Callable[[Expr], Any]
_GRID_CUBIC = -0.75  # the coefficient that ONNX prescribes for GridSample


def _cubic(a: float) -> Kernel:
    """Keys' cubic convolution kernel."""

    def kernel(distance: Expr) -> Any:
        d = op.abs(distance)
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        return op.where(d <= 1, near, op.where(d < 2, far, 0))

    return kernel


def _triangle(distance: Expr) -> Any:
    # One-sided at whole distances, so that the gradient there is that of the cell to the right.
    rising = op.where(distance <= 1, 1 - distance, 0)
    return op.where(distance > 0, rising, op.where(distance > -1, 1 + distance, 0))


def _taps(point: Expr, kernel: Kernel, reach: int, scale: float = 1.0) -> list[tuple[Any, Any]]:
    """The index and the weight of each element within `reach` of `point`."""
    base = op.floor(point)
    return [
        (base.astype("int64") + offset, kernel((base + offset - point) * scale))
        for offset in range(1 - reach, reach + 1)
    ]


def _inside(index: Expr, size: Dim) -> Any:
    return (index >= 0) & (index < size)


_ROUNDINGS: dict[str, Callable[[Expr], Any]] = {
    "round_prefer_floor": lambda x: op.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: op.floor(x + 0.5),
    "floor": op.floor,
    "ceil": op.ceil,
}
_TRANSFORMS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)  # fmt: skip


def _points(transform: str, size: Dim, count: Dim, scale: float | None, roi: Any) -> Any:
    """Where each of `count` results lies on an axis of `size`, in float64."""
    at = op.iota(count).astype("float64")
    old, new = (tensor_of(n, "float64") for n in (size, count))

    def unscaled(x: Expr) -> Any:
        return x * old / new if scale is None else x / scale

    match transform:
        case "asymmetric":
            return unscaled(at)
        case "tf_half_pixel_for_nn":
            return unscaled(at + 0.5)
        case "align_corners":
            return op.where(new > 1, at * (old - 1) / (new - 1), 0)
        case "tf_crop_and_resize":
            start, end = roi
            spread = at * (end - start) * (old - 1) / (new - 1) + (old - 1) * start
            return op.where(new > 1, spread, (old - 1) * (start + end) * 0.5)
    centred = unscaled(at + 0.5) - 0.5
    if transform == "half_pixel_symmetric":
        return centred + (old - unscaled(new)) * 0.5
    return op.where(new > 1, centred, 0) if transform == "pytorch_half_pixel" else centred


def _resize_axis(node: Node, x: Expr, axis: int, count: Dim, scale: float | None, roi: Any) -> Any:
    size, mode = x.shape[axis], node.choice("mode", "nearest", "linear", "cubic")
    transform = node.choice("coordinate_transformation_mode", *_TRANSFORMS)
    points = _points(transform, size, count, scale, roi)

    def read(index: Expr) -> Any:
        return gather_along(x, node.weights.folder.simplified(index), axis)

    def spread(vector: Expr) -> Expr:
        return node.weights.folder.simplified(along(vector, axis, x.ndim))

    if mode == "nearest":
        y = read(_ROUNDINGS[node.choice("nearest_mode", *_ROUNDINGS)](points).astype("int64"))
    else:
        kernel, reach = (_triangle, 1) if mode == "linear" else (_cubic(node["cubic_coeff_a"]), 2)
        shrink = 1.0
        if node.get("antialias"):
            shrink = min(scale or fixed(count, "size") / fixed(size, "size"), 1.0) or 1.0
        taps = _taps(points, kernel, math.ceil(reach / shrink), shrink)
        if node["exclude_outside"]:
            taps = [(index, op.where(_inside(index, size), w, 0)) for index, w in taps]
        total = reduce(operator.add, (weight for _, weight in taps))
        y = reduce(operator.add, (read(i) * spread((w / total).astype(x.dtype)) for i, w in taps))
    if transform != "tf_crop_and_resize":
        return y
    within = (points >= 0) & (points <= size - 1)
    return op.where(spread(within), y, const(node["extrapolation_value"]).astype(y.dtype))


def _scaled(size: Dim, scale: float) -> Dim:
    if not 0 < scale < math.inf:
        raise InvalidValueError(f"the scale {scale} is not a positive number")
    if isinstance(size, int):
        return int((const(size, "float32").data * const(scale, "float32").data).item())
    try:
        return (Ratio(size) * Ratio.of(scale) // Ratio(1)).top
    except UndecidableError:
        raise UnsupportedError(f"scaling the symbolic size {size} by {scale:g}") from None


@converts("Resize")
def resize(
    node: Node,
    x: Expr,
    roi: Expr | None = None,
    scales: Expr | None = None,
    sizes: Expr | None = None,
) -> Any:
    axes = axis_list(node.get("axes", range(x.ndim)), x)
    old = [x.shape[axis] for axis in axes]
    cropping = node["coordinate_transformation_mode"] == "tf_crop_and_resize"
    factors: list[float | None] = [None] * len(axes)
    if sizes is not None and sizes.shape != (0,):
        counts = node.dims(sizes, "sizes")
        policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
        if policy != "stretch":
            pairs = zip(counts, old, strict=True)
            ratios = [Fraction(fixed(a, "size"), fixed(b, "size")) for a, b in pairs]
            ratio = min(ratios) if policy == "not_larger" else max(ratios)
            counts = [math.floor(ratio * int(size) + Fraction(1, 2)) for size in old]
            factors = [float(ratio)] * len(axes)
    elif scales is None:
        raise InvalidValueError("it needs scales or sizes")
    elif cropping:  # the specification and the runtimes disagree on the size of the result
        raise UnsupportedError("cropping by scales")
    else:
        given = [float(each) for each in node.constant(scales, "scales").flat]
        counts, factors = [_scaled(*pair) for pair in zip(old, given, strict=True)], [*given]
    box = [0.0] * len(axes) + [1.0] * len(axes)
    if cropping and roi is not None:
        box = [float(each) for each in node.constant(roi, "a region").flat]
    regions = zip(box[: len(axes)], box[len(axes) :], strict=True)

    def resized(x: Expr) -> Expr:
        for axis, count, scale, region in zip(axes, counts, factors, regions, strict=True):
            if (count, scale or 1, region) != (x.shape[axis], 1, (0, 1)):
                x = _resize_axis(node, x, axis, count, scale, region)
        return x

    return resized(x) if node["mode"] == "nearest" else _on_floats(resized, x)


def _on_floats(function: Callable[[Expr], Expr], x: Expr) -> Expr:
    if not is_float(x.dtype):
        raise UnsupportedError(f"interpolating {x.dtype}")
    return widened(function, x)


def _reflected(point: Expr, low: float, high: Expr) -> Any:
    """`point`, mirrored at `low` and `high` until it lies between them."""
    length = high - low
    phase = (point - low) % op.where(length > 0, length * 2, 1)
    return op.where(length > 0, op.where(phase > length, length * 2 - phase, phase), 0) + low


@converts("GridSample")
def grid_sample(node: Node, x: Expr, grid: Expr) -> Any:
    mode = node.choice("mode", "linear", "bilinear", "nearest", "cubic", "bicubic")
    mode = mode.removeprefix("bi")
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    corners, rank = bool(node["align_corners"]), x.ndim - 2
    grid = node.sizes.fit(grid, (x.shape[0], *grid.shape[1 : rank + 1], rank))
    grid = grid if grid.dtype == "float64" else grid.astype("float32")

    def pulled_in(point: Expr, size: Expr) -> Any:
        if padding == "reflection":
            margin = 0 if corners else 0.5
            point = _reflected(point, -margin, size - (1 - margin))
        return point if padding == "zeros" else op.minimum(op.maximum(point, 0), size - 1)

    def taps_of(coordinate: Expr, size: Dim) -> list[tuple[Any, Any]]:
        real = tensor_of(size, grid.dtype)
        point = (
            (coordinate + 1) * 0.5 * (real - 1) if corners else ((coordinate + 1) * real - 1) * 0.5
        )
        if mode == "cubic":  # here each element is pulled in, and not the point
            taps = _taps(point, _cubic(_GRID_CUBIC), 2)
            return [(pulled_in(i.astype(grid.dtype), real).astype("int64"), w) for i, w in taps]
        point = pulled_in(point, real)
        if mode == "nearest":
            return [(op.round(point).astype("int64"), const(1, grid.dtype))]
        return _taps(point, _triangle, 1)

    def sampled(x: Expr) -> Expr:
        lengths, channels_last = x.shape[2:], moved(x, 1, -1)
        coordinates = unstacked(grid, grid.ndim - 1, rank)[::-1]
        batch, terms = positions(grid.shape[:-1], 0), []
        for corner in itertools.product(*map(taps_of, coordinates, lengths)):
            indices, weights = zip(*corner, strict=True)
            inside = reduce(operator.and_, map(_inside, indices, lengths))
            weight = reduce(operator.mul, weights).astype(x.dtype)
            values = moved(op.gather(channels_last, [batch, *indices]), -1, 0)
            terms.append(op.where(inside, values * weight, 0))
        return moved(reduce(operator.add, terms), 0, 1)

    return _on_floats(sampled, x)
