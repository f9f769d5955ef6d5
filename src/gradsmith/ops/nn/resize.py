"""Resizing images, one axis at a time."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Annotated, Any

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.ir import Dim, Expr, const
from gradsmith.ir.dims import dim_max, dim_min, exact_quotient
from gradsmith.ir.dtypes import is_float
from gradsmith.ops.attributes import Flag, Operand, OutDType, Real, dims, one_of, optional, real
from gradsmith.ops.composite import composite
from gradsmith.ops.nn.common import along, floating, widened
from gradsmith.ops.nn.spatial import layout_of, per_axis, spatial_axes
from gradsmith.ops.primitives.arithmetic import (
    as_dtype_of,
    ceil,
    floor,
    maximum,
    round_to_even,
    where,
)
from gradsmith.ops.primitives.views import broadcast_to, iota
from gradsmith.ops.tensor.creation import scalar
from gradsmith.ops.tensor.indexing import gather_along
from gradsmith.ops.tensor.shapes import reshaped

# What is added to a position in the result before scaling it, and what is taken off afterwards.
_OFFSETS = {
    "half_pixel": (0.5, 0.5),
    "pytorch_half_pixel": (0.5, 0.5),
    "tf_half_pixel_for_nn": (0.5, 0.0),
    "asymmetric": (0.0, 0.0),
    "align_corners": (0.0, 0.0),
}
_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round": round_to_even,
    "floor": floor,
    "ceil": ceil,
    "round_prefer_floor": lambda x: ceil(x - 0.5),
    "round_prefer_ceil": lambda x: floor(x + 0.5),
}


def _scales(value: Any, _: Any) -> tuple[float, ...]:
    scales = tuple(map(real, value if isinstance(value, list | tuple) else [value] * 2))
    if len(scales) != 2 or not all(0 < scale < float("inf") for scale in scales):
        raise InvalidValueError(f"expected a positive factor for each of 2 axes, not {value}")
    return scales


def _sources(
    length: Dim, size: Dim, scale: float | None, mode: str, dtype: str, by_step: bool = False
) -> Expr:
    """Where each of `size` results lies on an axis of `length`.

    Multiplying before dividing keeps ties exact. `by_step` rounds the ratio first, as PyTorch does.
    """
    if mode == "align_corners":
        top, bottom = scalar(length - 1, dtype), scalar(dim_max(size - 1, 1), dtype)
    elif scale is None:
        top, bottom = scalar(length, dtype), scalar(size, dtype)
    else:
        top, bottom = (const(n, dtype) for n in ((1 / scale, 1) if by_step else (1, scale)))
    added, removed = _OFFSETS[mode]
    at = iota(size).astype(dtype) + added
    sources = (at * (top / bottom) if by_step else at * top / bottom) - removed
    return sources * dim_min(size - 1, 1) if mode == "pytorch_half_pixel" else sources


def _nearest(x: Expr, axis: int, size: Dim, scale: float | None, mode: str, rounding: str) -> Expr:
    length = x.shape[axis]
    factor = exact_quotient(size, length)
    repeats = rounding == "floor" and mode in ("asymmetric", "tf_half_pixel_for_nn")
    if repeats and isinstance(factor, int) and scale in (None, factor):
        # A broadcast needs no indices, and its gradient is a sum instead of a scatter.
        before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
        copies = broadcast_to(reshaped(x, (*before, 1, *after)), (*before, factor, *after))
        return reshaped(copies, (*before[:-1], size, *after))
    sources = _sources(length, size, scale, mode, "float32", by_step=rounding == "floor")
    return gather_along(x, _ROUNDINGS[rounding](sources).astype("int64"), axis)


def _blended(x: Expr, axis: int, start: Expr, weights: list[Expr]) -> Expr:
    """The weighted sum of the elements from `start` on; those beyond an edge repeat it."""
    terms = (
        gather_along(x, start + tap, axis) * along(weight, axis, x.ndim)
        for tap, weight in enumerate(weights)
    )
    return reduce(operator.add, terms)


def _linear(x: Expr, axis: int, sources: Expr) -> Expr:
    sources = maximum(sources, 0)
    fraction = sources - floor(sources)
    return _blended(x, axis, floor(sources).astype("int64"), [1 - fraction, fraction])


def _cubic(x: Expr, axis: int, sources: Expr, alpha: float, exclude: bool) -> Expr:
    """Keys' cubic convolution, whose kernel has one polynomial within distance 1 and one beyond."""

    def near(distance: Expr) -> Expr:
        return (distance * (alpha + 2) - (alpha + 3)) * distance * distance + 1

    def far(distance: Expr) -> Expr:
        return (((distance - 5) * distance + 8) * distance - 4) * alpha

    fraction, start = sources - floor(sources), floor(sources).astype("int64") - 1
    weights = [far(fraction + 1), near(fraction), near(1 - fraction), far(2 - fraction)]
    if exclude:
        weights = [
            where((start + tap >= 0) & (start + tap < x.shape[axis]), weight, 0)
            for tap, weight in enumerate(weights)
        ]
        total = reduce(operator.add, weights)
        weights = [weight / total for weight in weights]
    return _blended(x, axis, start, weights)


@composite("image.resize2d")
def resize2d(
    data: Operand,
    size: Annotated[Any, per_axis(2, dims)],
    roi: Any = None,
    layout: Annotated[str, layout_of("NCHW")] = "NCHW",
    method: Annotated[str, one_of("nearest_neighbor", "linear", "cubic")] = "linear",
    coordinate_transformation_mode: Annotated[str, one_of(*_OFFSETS)] = "half_pixel",
    rounding_method: Annotated[str, one_of(*_ROUNDINGS)] = "round",
    cubic_alpha: Real = -0.75,
    cubic_exclude: Flag = False,
    extrapolation_value: Real = 0.0,
    out_dtype: OutDType = None,
    scales: Annotated[Any, optional(_scales)] = None,
) -> Expr:
    """Images resampled to `size`, with ONNX's coordinate modes and no antialiasing.

    PyTorch's "nearest" is "asymmetric" with "floor", and its "nearest-exact" is
    "tf_half_pixel_for_nn" with "floor". `scales` replaces the ratios of the sizes in mapping
    coordinates. There is no cropping: `roi` and `extrapolation_value` only keep Relax's places.
    """
    if roi is not None and (not isinstance(roi, tuple) or any(roi)):
        raise UnsupportedError("roi is not supported", hint="crop with strided_slice first")
    mode, y = coordinate_transformation_mode, data
    if method != "nearest_neighbor":
        y = widened(data) if is_float(data.dtype) else data.astype("float32")
    axes = zip(spatial_axes(data, layout), size, scales or (None, None), strict=True)
    for axis, count, scale in axes:
        if method == "nearest_neighbor":
            y = _nearest(y, axis, count, scale, mode, rounding_method)
            continue
        sources = _sources(y.shape[axis], count, scale, mode, floating(y))
        if method == "linear":
            y = _linear(y, axis, sources)
        else:
            y = _cubic(y, axis, sources, cubic_alpha, cubic_exclude)
    dtype = out_dtype or data.dtype
    if method != "nearest_neighbor" and not is_float(dtype):
        y = round_to_even(y)
    return as_dtype_of(y, dtype)
