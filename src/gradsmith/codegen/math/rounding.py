"""Rounding to integers and to the half-precision formats, where there is no instruction for it."""

from gradsmith.codegen.math.floats import FORMATS, bits_of, from_bits, magnitude_bits, with_sign_of
from gradsmith.loops.scalars import Apply, Scalar, apply, select

_SINGLE = FORMATS["float32"]
_REBIAS = _SINGLE.power_of_two(-15)  # from the exponent field of float16 to that of float32
_LEAST_NORMAL_FLOAT16 = _SINGLE.power_of_two(-14)


def round_to_even(x: Scalar) -> Scalar:
    size, all_whole = apply("abs", x), 2.0 ** FORMATS[x.dtype].fraction
    return select(size < all_whole, with_sign_of(x, size + all_whole - all_whole), x)


def floor(x: Scalar) -> Scalar:
    nearest = round_to_even(x)
    return select(nearest > x, nearest - 1, nearest)


def ceil(x: Scalar) -> Scalar:
    return -floor(-x)


def _carried(bits: Scalar, dropped: int) -> Scalar:
    """`bits` plus what makes cutting off the last `dropped` round to the nearest, ties to even."""
    return bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)


def from_bfloat16(bits: Scalar) -> Scalar:
    return from_bits(bits << 16)


def to_bfloat16(x: Scalar) -> Scalar:
    bits = bits_of(x)
    return apply("shr", select(x.ne(x), bits | 1 << 22, _carried(bits, 16)), 16)


def round_bfloat16(x: Scalar) -> Scalar:
    return from_bfloat16(to_bfloat16(x))


def dot_bfloat16(a: Scalar, b: Scalar, total: Scalar) -> Scalar:
    total = apply("fma", *(from_bits(bits_of(x) & -1 << 16) for x in (a, b)), total)
    return apply("fma", *(from_bfloat16(bits_of(x)) for x in (a, b)), total)


def from_float16(bits: Scalar) -> Scalar:
    size = (bits & 0x7FFF) << 13
    subnormal = bits_of(from_bits(size + _LEAST_NORMAL_FLOAT16) - 2.0**-14)
    finite = select(size < 1 << 23, subnormal, size + _REBIAS)
    magnitude = select(size < 0x7C00 << 13, finite, size | _SINGLE.infinity)
    return from_bits(magnitude | (bits & 0x8000) << 16)


def to_float16(x: Scalar) -> Scalar:
    size = magnitude_bits(x)
    # The last place of 0.5 is worth the least subnormal float16.
    subnormal = bits_of(from_bits(size) + 0.5) - _SINGLE.power_of_two(-1)
    normal = apply("min", _carried(size - _REBIAS, 13) >> 13, 0x7C00)
    magnitude = select(x.ne(x), 0x7E00, select(size < _LEAST_NORMAL_FLOAT16, subnormal, normal))
    return magnitude | bits_of(x) >> 16 & 0x8000


def round_float16(x: Scalar) -> Scalar:
    return Apply("from_float16", "float32", (Apply("to_float16", "int32", (x,)),))
