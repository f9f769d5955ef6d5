"""What the network ops share: layouts, spatial attributes, and moves along single axes."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Dim, Expr, Shape, const
from gradsmith.ir.dims import dim_max, provably_nonnegative
from gradsmith.ir.dtypes import FLOATS, as_dtype, compute_dtype
from gradsmith.ops.attributes import Converter, dims, integers, real, text
from gradsmith.ops.primitive import common_dtype
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.slices import slice_, unslice
from gradsmith.ops.primitives.views import dim_value, iota
from gradsmith.ops.tensor.shapes import permuted, reshaped


def probability(value: Any, _: Any = None) -> float:
    if not 0 <= real(value) <= 1:
        raise InvalidValueError(f"{value} is not between 0 and 1")
    return float(value)


def per_axis(rank: int, convert: Converter = integers, least: int = 1) -> Converter:
    """One value for each of `rank` spatial axes; a single one stands for all."""

    def converted(value: Any, first: Any) -> Any:
        values = convert(value, first)
        if len(values) not in (1, rank):
            raise InvalidValueError(f"expected one value for each of {rank} axes, not {values}")
        if any(provably_nonnegative(least - 1 - each) for each in values):
            raise InvalidValueError(f"every value must be at least {least}, but got {values}")
        return values * (rank // len(values))

    return converted


def per_side(rank: int) -> Converter:
    """Padding before each spatial axis, then after each. Fewer values are repeated."""

    def converted(value: Any, first: Any) -> Any:
        values = dims(value)
        return per_axis(2 * rank, dims, 0)(values * 2 if len(values) == rank else values, first)

    return converted


def layout_of(letters: str) -> Converter:
    def converted(value: Any, _: Any) -> Any:
        if sorted(text(value)) != sorted(letters):
            raise InvalidValueError(f"{value!r:.80} is not an ordering of the letters {letters}")
        return value

    return converted


def result_layout_of(letters: str) -> Converter:
    return lambda value, _: None if value in (None, "") else layout_of(letters)(value, None)


Probability = Annotated[float, probability]
OutDType = Annotated[str | None, lambda v, _: None if v in (None, "", "void") else as_dtype(v)]
Steps1 = Annotated[Any, per_axis(1)]
Steps2 = Annotated[Any, per_axis(2)]
Sizes1 = Annotated[Any, per_axis(1, dims)]
Sizes2 = Annotated[Any, per_axis(2, dims)]
Padding1 = Annotated[Any, per_side(1)]
Padding2 = Annotated[Any, per_side(2)]
Layout1 = Annotated[str, layout_of("NCW")]
Layout2 = Annotated[str, layout_of("NCHW")]
OutLayout1 = Annotated[str | None, result_layout_of("NCW")]
OutLayout2 = Annotated[str | None, result_layout_of("NCHW")]


def floating(*operands: Expr | None) -> str:
    """The one floating dtype of the operands that are present."""
    return common_dtype([each for each in operands if each is not None], FLOATS)


def widened(x: Expr) -> Expr:
    """`x` in the dtype that it is computed in."""
    return as_dtype_of(x, compute_dtype(x.dtype))


def size_as(size: Dim, dtype: str) -> Expr:
    return const(size, dtype) if isinstance(size, int) else dim_value(size, dtype)


def reciprocal(size: Dim, dtype: str) -> Expr:
    """`1 / size` as a scalar, since multiplying each element is cheaper than dividing it."""
    if isinstance(size, int) and size:
        return const(1 / size, dtype)
    return 1 / dim_value(size, dtype)


def spatial_axes(x: Expr, layout: str) -> list[int]:
    """Where the height, if any, and the width are."""
    _check_layout(x, layout)
    return [layout.index(letter) for letter in "HW" if letter in layout]


def relaid(x: Expr, layout: str, wanted: str) -> Expr:
    """`x`, whose axes are named by the letters of `layout`, with them in the order `wanted`."""
    _check_layout(x, layout)
    return permuted(x, [layout.index(letter) for letter in wanted])


def _check_layout(x: Expr, layout: str) -> None:
    if x.ndim != len(layout):
        raise ShapeError(f"the layout {layout} needs rank {len(layout)}, but got {x.type}")


def along(x: Expr, axis: int, rank: int) -> Expr:
    """`x` with its axes starting at `axis` of `rank` axes, ready to broadcast."""
    return reshaped(x, (*[1] * axis, *x.shape, *[1] * (rank - axis - x.ndim)))


def flat_positions(shape: Shape) -> Expr:
    """Each element's row-major position in `shape`."""
    position: Expr = const(0, "int64")
    for axis, size in enumerate(shape):
        position = position * size + along(iota(size), axis, len(shape))
    return position


def padded(x: Expr, axes: Sequence[int], padding: Sequence[Dim], value: float = 0.0) -> Expr:
    """`x` with `padding` before each of `axes`, then after each. Negative amounts crop."""
    before = dict(zip(axes, padding[: len(axes)], strict=True))
    after = dict(zip(axes, padding[len(axes) :], strict=True))

    def amounts(side: Mapping[int, Dim], sign: int = 1) -> list[Dim]:
        return [dim_max(sign * side.get(axis, 0), 0) for axis in range(x.ndim)]

    steps = [1] * x.ndim
    shape = tuple(n + before.get(axis, 0) + after.get(axis, 0) for axis, n in enumerate(x.shape))
    grown = tuple(
        n + a + b for n, a, b in zip(x.shape, amounts(before), amounts(after), strict=True)
    )
    whole = x if grown == x.shape else unslice(x, amounts(before), grown, steps, value)
    return whole if grown == shape else slice_(whole, amounts(before, -1), shape, steps)


def never_empty(scores: Expr) -> Expr:
    """`scores` with -inf at the end of each row, so that even an empty row has a maximum."""
    *rows, size = scores.shape
    return unslice(scores, [0] * scores.ndim, (*rows, size + 1), [1] * scores.ndim, -math.inf)
