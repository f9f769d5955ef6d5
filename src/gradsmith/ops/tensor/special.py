"""The arctangent, and the logarithm of the gamma function with its derivatives."""

import math
from collections.abc import Sequence

import numpy as np

from gradsmith.errors import InvalidValueError
from gradsmith.ir import Expr, const
from gradsmith.ir.dtypes import FLOATS
from gradsmith.ops.attributes import Int, Operand
from gradsmith.ops.composite import composite
from gradsmith.ops.primitive import Gradients, common_dtype
from gradsmith.ops.primitives.arithmetic import (
    absolute,
    as_dtype_of,
    equal,
    isinf,
    maximum,
    minimum,
    round_to_even,
    where,
)
from gradsmith.ops.primitives.functions import cos, log, sin

_ATAN_TERMS = {"float32": 9, "float64": 20}  # of Taylor's series, to the last bit at tan(pi / 8)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
_SHIFT = 10  # from here on, Stirling's series with those is good to the last bit of a float64
_HIGHEST_ORDER = 32


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """`coefficients[0] + coefficients[1] * x + ...`, by Horner's rule."""
    total: Expr = const(float(coefficients[-1]), x.dtype)
    for each in reversed(coefficients[:-1]):
        total = total * x + float(each) if each else total * x
    return total


def has_sign_bit(x: Expr) -> Expr:
    return (x < 0) | (1 / x < 0)


@composite(widen=True)
def atan2(x1: Operand, x2: Operand) -> Expr:
    """The angle of the point (`x2`, `x1`), from -pi to pi. At the origin the gradient is 0."""
    dtype = common_dtype([x1, x2], FLOATS)
    rise, run = absolute(x1), absolute(x2)
    small, large = minimum(rise, run), maximum(rise, run)
    ratio = where(equal(large, 0), 0, where(isinf(small), 1, small / large))
    is_far = ratio > math.tan(math.pi / 8)
    t = where(is_far, (ratio - 1) / (ratio + 1), ratio)
    angle = t * polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(_ATAN_TERMS[dtype])])
    angle = where(is_far, angle + math.pi / 4, angle)
    angle = where(rise > run, math.pi / 2 - angle, angle)
    angle = where(has_sign_bit(x2), math.pi - angle, angle)
    return where(has_sign_bit(x1), -angle, angle)


@atan2.gradient
def _atan2_gradient(dy: Expr, y: Expr, x1: Expr, x2: Expr) -> Gradients:
    square = x1 * x1 + x2 * x2
    is_flat = equal(square, 0) | isinf(square)
    share = dy / where(is_flat, 1, square)
    return where(is_flat, 0, x2) * share, where(is_flat, 0, -x1) * share


def _stirling(inverse: Expr, order: int) -> Expr:
    """The terms with Bernoulli's numbers in the series of `polygamma`, over `inverse ** order`."""
    terms = enumerate(_BERNOULLI, 1)
    scaled = [b * math.factorial(2 * k + order - 1) / math.factorial(2 * k) for k, b in terms]
    return polynomial(inverse * inverse, scaled)


def _reflected(x: Expr) -> tuple[Expr, Expr, Expr]:
    """`x` in float64, where the sums do not cancel; `1 - x` if it is negative and else itself; and
    pi times its distance from an integer."""
    common_dtype([x], FLOATS)
    x = as_dtype_of(x, "float64")
    return x, where(x < 0, 1 - x, x), (x - round_to_even(x)) * math.pi


def _power(x: Expr, exponent: int) -> Expr:
    return math.prod([x] * (exponent - 1), start=x)


@composite(widen=True)
def lgamma(x: Operand) -> Expr:
    """The logarithm of the magnitude of the gamma function."""
    wide, positive, angle = _reflected(x)
    is_near = positive < _SHIFT
    z = where(is_near, positive + _SHIFT, positive)
    rising = math.prod((positive + step for step in range(1, _SHIFT)), start=positive)
    y = (z - 0.5) * (log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + _stirling(1 / z, -1) / z
    y = where(equal(wide, 1) | equal(wide, 2), 0, y - log(where(is_near, rising, 1)))
    y = where(wide < 0, math.log(math.pi) - log(absolute(sin(angle))) - y, y)
    return as_dtype_of(where(isinf(wide), math.inf, y), x.dtype)


@lgamma.gradient
def _lgamma_gradient(dy: Expr, y: Expr, x: Expr) -> Gradients:
    return (dy * digamma(x),)


@composite
def digamma(x: Operand) -> Expr:
    """The derivative of `lgamma`."""
    return polygamma(x, 0)


@composite(widen=True)
def polygamma(x: Operand, order: Int) -> Expr:
    """The derivative of `digamma` of the given `order`, up to 32."""
    if not 0 <= order <= _HIGHEST_ORDER:
        raise InvalidValueError(f"the order must be from 0 to {_HIGHEST_ORDER}, not {order}")
    wide, positive, angle = _reflected(x)
    inverse, scale = 1 / (positive + _SHIFT), float(math.factorial(order))
    tail = inverse * (scale / 2 + inverse * _stirling(inverse, order))
    y = (tail + scale / order) * _power(inverse, order) if order else tail + log(inverse)
    for step in reversed(range(_SHIFT)):
        y = y + scale * _power(1 / (positive + step if step else positive), order + 1)
    # Each derivative of the cotangent is a polynomial of it.
    slopes = np.polynomial.Polynomial([0, math.pi])
    for _ in range(order):
        slopes = slopes.deriv() * [-math.pi, 0, -math.pi]
    mirrored = -y - polynomial(cos(angle) / sin(angle), list(slopes.coef))
    mirrored = mirrored if order % 2 else where(equal(angle, 0), math.nan, mirrored)
    return as_dtype_of(where(wide < 0, mirrored, y if order % 2 else -y), x.dtype)


@polygamma.gradient
def _polygamma_gradient(dy: Expr, y: Expr, x: Expr, order: int) -> Gradients:
    return (dy * polygamma(x, order + 1),)
