"""`sin` and `cos`. The argument is reduced in float64, by a routine if it is very large."""

import math

from gradsmith.codegen.math.coefficients import COS, SIN, TURNS_PER_RADIAN
from gradsmith.codegen.math.floats import (
    fma,
    minus_multiple,
    nearest_integer,
    pieces,
    polynomial,
    unless_tiny,
)
from gradsmith.loops.scalars import Apply, Scalar, apply, cast, guarded, number, select

_LARGE = 2.0**24  # below it, a count of quarter turns times a piece of 29 bits is exact
_QUARTER_TURN = {
    dtype: pieces(1 / (4 * TURNS_PER_RADIAN), 29, count)
    for dtype, count in (("float32", 2), ("float64", 4))
}


def _sine(x: Scalar, quarters: int) -> Scalar:
    """`sin(x + quarters * pi / 2)`."""
    large, wide = apply("abs", x) >= _LARGE, cast(x, "float64")
    folded = Apply("fold_angle", "float64", (wide, number(quarters, "int32")))
    angle = guarded(large, folded, wide)
    n, bits = nearest_integer(angle, 2 / math.pi)
    r = cast(minus_multiple(angle, n, _QUARTER_TURN[x.dtype]), x.dtype)
    quadrant = cast(bits, "int32") if x.dtype == "float32" else bits
    if quarters:
        quadrant = select(large, quadrant, quadrant + quarters)
    z = r * r
    sine, cosine = fma(r * z, polynomial(z, SIN[x.dtype]), r), polynomial(z, (1, *COS[x.dtype]))
    value = select((quadrant & 1).eq(0), sine, cosine)
    return select((quadrant & 2).eq(0), value, -value)


def sin(x: Scalar) -> Scalar:
    return unless_tiny(x, _sine(x, 0))


def cos(x: Scalar) -> Scalar:
    return _sine(x, 1)
