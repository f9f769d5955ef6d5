"""Reading a tensor between its elements: kernels, and sampling at the points of a grid."""

import itertools
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from gradsmith.ir import Dim, Expr, const
from gradsmith.ops import op
from gradsmith.ops.tensor.creation import scalar
from gradsmith.ops.tensor.shapes import moved, positions

# The weight of an element at a distance from the point that is read.
Kernel = Callable[[Expr], Any]
_GRID_CUBIC = -0.75  # the coefficient of PyTorch and ONNX


def cubic(a: float) -> Kernel:
    """Keys' cubic convolution kernel."""

    def kernel(distance: Expr) -> Any:
        d = op.abs(distance)
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        return op.where(d <= 1, near, op.where(d < 2, far, 0))

    return kernel


def triangle(distance: Expr) -> Any:
    # One-sided at whole distances, so that the gradient there is that of the cell to the right.
    rising = op.where(distance <= 1, 1 - distance, 0)
    return op.where(distance > 0, rising, op.where(distance > -1, 1 + distance, 0))


def taps_around(
    point: Expr, kernel: Kernel, reach: int, scale: float = 1.0
) -> list[tuple[Any, Any]]:
    """The index and the weight of each element within `reach` of `point`."""
    base = op.floor(point)
    return [
        (base.astype("int64") + offset, kernel((base + offset - point) * scale))
        for offset in range(1 - reach, reach + 1)
    ]


def is_inside(index: Expr, size: Dim) -> Any:
    return (index >= 0) & (index < size)


def _reflected(point: Expr, low: float, high: Expr) -> Any:
    """`point`, mirrored at `low` and `high` until it lies between them."""
    length = high - low
    # In PyTorch's order of operations, so that a point near an element falls in the same cell.
    distance, span = (
        op.where(point < low, low - point, point - low),
        op.where(length > 0, length, 1),
    )
    rest, is_mirrored = distance % span, op.floor(distance / span) % 2 > 0
    return op.where(length > 0, op.where(is_mirrored, length - rest, rest), 0) + low


def sampled(x: Expr, grid: Expr, mode: str, padding: str, corners: bool) -> Expr:
    """`x`, (batch, channels, *places), at the points from -1 to 1 on the last axis of `grid`.

    `mode` is "nearest", "linear" or "cubic", and `padding` is "zeros", "border" or "reflection".
    """
    grid = grid if grid.dtype == "float64" else grid.astype("float32")

    def pulled_in(point: Expr, size: Expr) -> Any:
        if padding == "reflection":
            margin = 0 if corners else 0.5
            point = _reflected(point, -margin, size - (1 - margin))
        if padding == "zeros":
            return point
        return op.where(point <= 0, 0, op.where(point >= size - 1, size - 1, point))

    def taps_of(coordinate: Expr, size: Dim) -> list[tuple[Any, Any]]:
        real = scalar(size, grid.dtype)
        point = (
            (coordinate + 1) * 0.5 * (real - 1) if corners else ((coordinate + 1) * real - 1) * 0.5
        )
        if mode == "cubic":  # here each element is pulled in, and not the point
            taps = taps_around(point, cubic(_GRID_CUBIC), 2)
            return [(pulled_in(i.astype(grid.dtype), real).astype("int64"), w) for i, w in taps]
        point = pulled_in(point, real)
        if mode == "nearest":
            return [(op.round(point).astype("int64"), const(1, grid.dtype))]
        return taps_around(point, triangle, 1)

    lengths, channels_last = x.shape[2:], moved(x, 1, -1)
    coordinates = [op.squeeze(each, -1) for each in op.split(grid, len(lengths), -1)][::-1]
    batch, terms = positions(grid.shape[:-1], 0), []
    for corner in itertools.product(*map(taps_of, coordinates, lengths)):
        indices, weights = zip(*corner, strict=True)
        inside = reduce(operator.and_, map(is_inside, indices, lengths))
        weight = reduce(operator.mul, weights).astype(x.dtype)
        values = moved(op.gather(channels_last, [batch, *indices]), -1, 0)
        terms.append(op.where(inside, values * weight, 0))
    return moved(reduce(operator.add, terms), 0, 1)
