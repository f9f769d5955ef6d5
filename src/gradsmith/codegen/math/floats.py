"""The bits of floats, and the arithmetic that every function here is built from.

Whatever uses `fma` must hold when it is a product and a sum, each rounded. Whatever must tell a
subnormal from zero reads bits, because a step may run with subnormals flushed.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from gradsmith.loops.scalars import Scalar, apply, bitcast, number, select


class Format(NamedTuple):
    integer: str  # the dtype of the same width
    width: int
    fraction: int  # the stored bits of the significand
    bias: int

    @property
    def sign(self) -> int:
        return -1 << self.width - 1

    @property
    def infinity(self) -> int:
        return self.power_of_two(self.bias + 1)

    def power_of_two(self, exponent: int) -> int:
        """The bits of `2 ** exponent`."""
        return exponent + self.bias << self.fraction


FORMATS = {"float32": Format("int32", 32, 23, 127), "float64": Format("int64", 64, 52, 1023)}


def bits_of(x: Scalar) -> Scalar:
    return bitcast(x, FORMATS[x.dtype].integer)


def from_bits(bits: Scalar) -> Scalar:
    return bitcast(bits, "float32" if bits.dtype == "int32" else "float64")


def magnitude_bits(x: Scalar) -> Scalar:
    """The bits of `|x|`, which are ordered as magnitudes are, with NaN above infinity."""
    return bits_of(x) & ~FORMATS[x.dtype].sign


def with_sign_of(x: Scalar, magnitude: Scalar) -> Scalar:
    """`magnitude`, whose sign bit is clear, with the sign of `x`."""
    return from_bits(bits_of(magnitude) | bits_of(x) & FORMATS[x.dtype].sign)


def unless_tiny(x: Scalar, value: Scalar) -> Scalar:
    """`value`, of a function that is `x` near zero: there `x` itself, whatever its sign or size."""
    return select(apply("abs", x) < 2.0 ** -(FORMATS[x.dtype].fraction + 2), x, value)


def clamp(x: Scalar, low: float, high: float) -> Scalar:
    """`x` within bounds, or NaN if it is."""
    return apply("min", apply("max", x, low), high)


def fma(a: Scalar | float, b: Scalar | float, c: Scalar | float) -> Scalar:
    return apply("fma", a, b, c)


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Horner's rule, given the constant term first."""
    total: Scalar = number(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def nearest_integer(x: Scalar, factor: float = 1, offset: int = 0) -> tuple[Scalar, Scalar]:
    """The integer `n` nearest to a small `x * factor`, and bits that end in those of `n + offset`.

    Adding a number whose last place is worth 1 does the rounding.
    """
    shifter = 1.5 * 2 ** FORMATS[x.dtype].fraction + offset
    shifted = x + shifter if factor == 1 else fma(x, factor, shifter)
    return shifted - shifter, bits_of(shifted)


def pieces(constant: Fraction, bits: int, count: int) -> list[float]:
    """Floats that sum to `constant`. All but the last have `bits` bits, to multiply exactly."""
    if count == 1:
        return [float(constant)]
    unit = Fraction(2) ** (math.frexp(constant)[1] - bits)
    head = constant // unit * unit
    return [float(head), *pieces(constant - head, bits, count - 1)]


def minus_multiple(x: Scalar, n: Scalar, constant: Sequence[float]) -> Scalar:
    """`x - n * constant`, for a constant in `pieces`."""
    for piece in constant:
        x = fma(n, -piece, x)
    return x


def sum_and_error(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """`a + b` and what rounding it lost, where `a` is zero or the greater in magnitude."""
    total = a + b
    return total, b - (total - a)


def product_and_error(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """`a * b` and what rounding it lost, from the products of their halves (Dekker)."""
    upper = -1 << FORMATS[a.dtype].fraction // 2 + 1
    a_high, b_high = (from_bits(bits_of(each) & upper) for each in (a, b))
    a_low, b_low = a - a_high, b - b_high
    product = a * b
    error = fma(a_high, b_high, -product)
    return product, fma(a_low, b_low, fma(a_low, b_high, fma(a_high, b_low, error)))
