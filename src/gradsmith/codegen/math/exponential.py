"""`exp`, and the functions that saturate as it does: `expm1`, `tanh` and `erf`.

With `x = n log 2 + r`, `exp(x)` is `2^n exp(r)`: a shift into the exponent field and a polynomial.
"""

import math

from gradsmith.codegen.math.coefficients import ERF, ERFC, EXP, EXPM1, LOG_2, LOG_ERFC
from gradsmith.codegen.math.floats import (
    FORMATS,
    clamp,
    fma,
    from_bits,
    minus_multiple,
    nearest_integer,
    pieces,
    polynomial,
    sum_and_error,
    unless_tiny,
    with_sign_of,
)
from gradsmith.loops.scalars import Scalar, apply, number, select

LN2 = math.log(2)
# The first piece leaves room for a factor as large as any exponent.
LN2_PIECES = {"float32": pieces(LOG_2, 16, 2), "float64": pieces(LOG_2, 42, 2)}


def exp(x: Scalar) -> Scalar:
    return _exp_float32(x) if x.dtype == "float32" else exp_of_sum(x)


def _exp_float32(x: Scalar) -> Scalar:
    """Fourteen instructions. Results below the normal range are zero.

    Here `n` is rounded down, so that one factor `2^n` serves every normal result, and the exponent
    fields of zero and infinity serve the rest. The slope is a little low, so that rounding never
    gives a normal result one of those two; the intercept is a little high, so that `n` is 0 on
    both sides of `x = 0`.
    """
    x = clamp(x, -126.5 * LN2, 128.5 * LN2)
    n, field = nearest_integer(fma(x, (1 - 2**-14) / LN2, 2**-8 - 0.5), offset=127)
    r = minus_multiple(x, n, LN2_PIECES["float32"])
    return polynomial(r, (1, *EXP["float32"])) * from_bits(field << 23)


def exp_of_sum(x: Scalar, tail: Scalar | float = 0) -> Scalar:
    """`exp(x + tail)` in float64, for a `tail` of the size of the rounding errors of `x`."""
    x = clamp(x, -750, 710)
    n, fields = nearest_integer(x, 1 / LN2, offset=2 * 1023)
    high, low = LN2_PIECES["float64"]
    head, rest = fma(n, -high, x), fma(n, -low, tail)
    r = head + rest
    leading, lost = sum_and_error(number(1, "float64"), head)
    value = leading + (lost + fma(r * r, polynomial(r, EXPM1["float64"]), rest))
    # `2^n` is applied in two halves, since it may be out of range where the result is not.
    half = fields >> 1
    return value * from_bits(half << 52) * from_bits(fields - half << 52)


def expm1(x: Scalar) -> Scalar:
    form = FORMATS[x.dtype]
    inside = clamp(x, -(form.fraction + 3) * LN2, (form.bias + 1.25) * LN2)
    n, field = nearest_integer(inside, 1 / LN2, offset=form.bias - 1)
    r = minus_multiple(inside, n, LN2_PIECES[x.dtype])
    half_scale = from_bits(field << form.fraction)  # the whole may overflow before the result does
    half = fma(fma(r * r, polynomial(r, EXPM1[x.dtype]), r), half_scale, half_scale - 0.5)
    return unless_tiny(x, half + half)


def _growth(x: Scalar, rate: int) -> Scalar:
    """`expm1(rate * x) / rate`, for a `rate` that folds into the constants exactly.

    `log 2` is in one piece, so the error grows with `x`. It serves functions that flatten faster.
    """
    form = FORMATS[x.dtype]
    n, field = nearest_integer(x, rate / LN2, offset=form.bias)
    r = fma(n, -LN2 / rate, x)
    series = polynomial(r, [c * rate ** (k + 1) for k, c in enumerate(EXPM1[x.dtype])])
    scale = from_bits(field << form.fraction)
    return fma(fma(r * r, series, r), scale, fma(scale, 1 / rate, -1 / rate))


def tanh(x: Scalar) -> Scalar:
    rounds_to_one = (FORMATS[x.dtype].fraction + 4) * LN2 / 2
    odds = _growth(apply("min", apply("abs", x), rounds_to_one), rate=2)
    return with_sign_of(x, odds / (odds + 1))


def erf(x: Scalar) -> Scalar:
    if x.dtype == "float32":
        a = apply("min", apply("abs", x), 4)
        return with_sign_of(x, _growth(a * polynomial(a, LOG_ERFC["float32"]), rate=-1))
    a = apply("min", apply("abs", x), 6)
    near = a * polynomial(a * a, ERF["float64"])
    far = fma(-exp(-(a * a)), polynomial((a - 2) / (a + 2), ERFC["float64"]), 1)
    return with_sign_of(x, select(a < 1, near, far))
