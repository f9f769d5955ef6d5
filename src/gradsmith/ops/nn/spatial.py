"""The attributes of ops that slide over images: steps, padding and layouts."""

from typing import Any

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Expr
from gradsmith.ir.dims import provably_nonnegative
from gradsmith.ops.attributes import Converter, dims, integers, text
from gradsmith.ops.tensor.shapes import permuted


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


def layout_of(letters: str, optional: bool = False) -> Converter:
    def converted(value: Any, _: Any) -> Any:
        if optional and value in (None, ""):
            return None
        if sorted(text(value)) != sorted(letters):
            raise InvalidValueError(f"{value!r:.80} is not an ordering of the letters {letters}")
        return value

    return converted


def spatial_axes(x: Expr, layout: str) -> list[int]:
    """Where the depth and the height, if any, and the width are."""
    _check_layout(x, layout)
    return [layout.index(letter) for letter in "DHW" if letter in layout]


def relaid(x: Expr, layout: str, wanted: str) -> Expr:
    """`x`, whose axes are named by the letters of `layout`, with them in the order `wanted`."""
    _check_layout(x, layout)
    return permuted(x, [layout.index(letter) for letter in wanted])


def _check_layout(x: Expr, layout: str) -> None:
    if x.ndim != len(layout):
        raise ShapeError(f"the layout {layout} needs rank {len(layout)}, but got {x.type}")
