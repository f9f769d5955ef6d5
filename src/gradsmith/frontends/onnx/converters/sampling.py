"""Resize and GridSample: reading a tensor between its elements, in all of ONNX's conventions."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

from gradsmith.errors import InvalidValueError, UndecidableError, UnsupportedError
from gradsmith.frontends.folding import Ratio, tensor_of
from gradsmith.frontends.interpolation import cubic, is_inside, sampled, taps_around, triangle
from gradsmith.frontends.onnx.converters.axes import widened
from gradsmith.frontends.onnx.node import Node, converts, fixed
from gradsmith.ir import Dim, Expr, const
from gradsmith.ir.dtypes import is_float
from gradsmith.ops import op
from gradsmith.ops.attributes import axis_list
from gradsmith.ops.nn.common import along
from gradsmith.ops.tensor.indexing import gather_along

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
        kernel, reach = (triangle, 1) if mode == "linear" else (cubic(node["cubic_coeff_a"]), 2)
        shrink = 1.0
        if node.get("antialias"):
            shrink = min(scale or fixed(count, "size") / fixed(size, "size"), 1.0) or 1.0
        taps = taps_around(points, kernel, math.ceil(reach / shrink), shrink)
        if node["exclude_outside"]:
            taps = [(index, op.where(is_inside(index, size), w, 0)) for index, w in taps]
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


@converts("GridSample")
def grid_sample(node: Node, x: Expr, grid: Expr) -> Any:
    mode = node.choice("mode", "linear", "bilinear", "nearest", "cubic", "bicubic")
    mode = mode.removeprefix("bi")
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    corners, rank = bool(node["align_corners"]), x.ndim - 2
    grid = node.sizes.fit(grid, (x.shape[0], *grid.shape[1 : rank + 1], rank))
    return _on_floats(lambda wide: sampled(wide, grid, mode, padding, corners), x)
