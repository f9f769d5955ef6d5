"""`log`, `log1p` and `pow`.

With `x = 2^e m` and `m` near 1, `log(x)` is `e log 2 + 2 atanh(s)` for `s = (m - 1) / (m + 1)`.
"""

import math
from fractions import Fraction

from gradsmith.codegen.math.coefficients import LOG, LOG_TAIL
from gradsmith.codegen.math.exponential import LN2_PIECES, exp_of_sum
from gradsmith.codegen.math.floats import (
    FORMATS,
    bits_of,
    clamp,
    fma,
    from_bits,
    magnitude_bits,
    polynomial,
    product_and_error,
    sum_and_error,
    unless_tiny,
)
from gradsmith.loops.scalars import Scalar, apply, cast, number, select


def _split_normal(x: Scalar) -> tuple[Scalar, Scalar]:
    """`e` and `m` with `x = 2^e m` and `m` between the roots of 1/2 and 2, for a normal `x > 0`."""
    form = FORMATS[x.dtype]
    unit = 1 << form.fraction
    gap = int((2 - math.sqrt(2)) * unit)  # what carries a significand of root 2 into the exponent
    moved = bits_of(x) + gap
    field = from_bits(apply("shr", moved, form.fraction) | form.power_of_two(form.fraction))
    return field - (unit + form.bias), from_bits((moved & unit - 1) + (form.power_of_two(0) - gap))


def _split(x: Scalar) -> tuple[Scalar, Scalar]:
    """`_split_normal` of `|x|`, which may be subnormal."""
    form, bits = FORMATS[x.dtype], magnitude_bits(x)
    subnormal = bits < 1 << form.fraction
    enlarged = from_bits(bits | form.power_of_two(0)) - 1
    e, m = _split_normal(select(subnormal, enlarged, from_bits(bits)))
    return select(subnormal, e - (form.bias - 1), e), m


def _log(e: Scalar, m: Scalar, tail: Scalar | float = 0) -> Scalar:
    """`log(2^e m) + tail`. It leads with the exact `f = m - 1`, since `2 s = f - s f`."""
    f = m - 1
    s = f / (m + 1)
    z = s * s
    high, low = LN2_PIECES[m.dtype]
    rest = fma(s, fma(z, polynomial(z, LOG[m.dtype]), -f), fma(e, low, tail))
    return fma(e, high, f + rest)


def _where_defined(x: Scalar, logarithm: Scalar) -> Scalar:
    """`logarithm` where `x` is positive and finite, and the special values of `log` elsewhere."""
    defined = select(bits_of(x) < 0, math.nan, select(x < math.inf, logarithm, x))
    return select(magnitude_bits(x).eq(0), -math.inf, defined)


def log(x: Scalar) -> Scalar:
    return _where_defined(x, _log(*_split(x)))


def log1p(x: Scalar) -> Scalar:
    rounded = x + 1
    lost = x - (rounded - 1)
    return unless_tiny(x, _where_defined(rounded, _log(*_split_normal(rounded), lost / rounded)))


def _long_log(e: Scalar, m: Scalar) -> tuple[Scalar, Scalar]:
    """`log(2^e m)` to about 64 bits, as a float64 and its error.

    `pow` multiplies the relative error by as much as 709.
    """
    f = m - 1
    divisor, divisor_error = sum_and_error(number(2, "float64"), f)
    s = f / divisor
    back, back_error = product_and_error(s, divisor)
    s_error = (f - back - back_error - s * divisor_error) / divisor

    z, z_error = product_and_error(s, s)
    cube, cube_error = product_and_error(z, s)
    second, second_error = product_and_error(cube, number(2 / 3, "float64"))
    factor_error = float(Fraction(2, 3) - Fraction(2 / 3))
    second_error += fma(fma(z_error, s, cube_error), 2 / 3, cube * factor_error)

    high, low = LN2_PIECES["float64"]
    rest = fma(s_error, 2 / (1 - z), fma(e, low, second_error))
    total = e * high
    for term in (s + s, second, cube * z * polynomial(z, LOG_TAIL["float64"])):
        total, lost = sum_and_error(total, term)
        rest += lost
    return sum_and_error(total, rest)


def _power_of_magnitude(x: Scalar, y: Scalar) -> Scalar:
    """`|x| ** y` for a finite `x` other than zero."""
    e, m = (cast(part, "float64") for part in _split(x))
    y = cast(clamp(y, -(2.0**70), 2.0**70), "float64")  # beyond, only 1 has a power in range
    if x.dtype == "float32":
        return cast(exp_of_sum(y * _log(e, m)), "float32")
    logarithm, error = _long_log(e, m)
    product, lost = product_and_error(y, logarithm)
    return exp_of_sum(product, clamp(fma(y, error, lost), -(2.0**-30), 2.0**-30))


def power(x: Scalar, y: Scalar) -> Scalar:
    """C's `pow`."""
    zero, infinite = magnitude_bits(x).eq(0), apply("abs", x).eq(math.inf)
    limit = select(zero ^ (bits_of(y) < 0), number(0, x.dtype), math.inf)
    magnitude = select(zero | infinite, limit, _power_of_magnitude(x, y))

    whole = apply("round", y).eq(y) & (apply("abs", y) >= 1)
    odd = whole & apply("round", y * 0.5).ne(y * 0.5)
    negative = bits_of(x) < 0
    undefined = x.ne(x) | y.ne(y) | negative & ~(whole | zero | infinite)
    signed = select(undefined, math.nan, select(negative & odd, -magnitude, magnitude))
    return select(magnitude_bits(y).eq(0) | x.eq(1), 1, signed)
