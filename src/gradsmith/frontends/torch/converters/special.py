"""The normal distribution's tails and quantiles, and the Bessel functions of the first kind.

They are computed in float64, in which the plain formulas keep every digit of a float32.
"""

import math
from collections.abc import Callable

import numpy as np

from gradsmith.frontends.torch.converters.registry import converts, op
from gradsmith.ir import Expr, const
from gradsmith.ops.tensor.special import polynomial

_TAIL, _FRACTIONS = 3, 24  # from there on, this many terms of Laplace's fraction give 15 digits
_WINITZKI = 0.147  # his approximation of erf is then off by at most 2e-3
_NEWTON_STEPS = 3
_LARGE, _NODES, _TERMS = 30, 32, 12  # where Bessel's integral gives way to its asymptotic series


def _tail(x: Expr) -> Expr:
    """`erfc(x) * exp(x * x)`, for `x` of at least `_TAIL`."""
    x = op.where(x < _TAIL, _TAIL, x)
    fraction = x
    for term in range(_FRACTIONS, 0, -1):
        fraction = x + term / 2 / fraction
    return 1 / math.sqrt(math.pi) / fraction


def _erfc(x: Expr) -> Expr:
    return op.where(x < _TAIL, 1 - op.erf(x), _tail(x) * op.exp(-x * x))


def _scaled_erfc(x: Expr) -> Expr:
    near = op.where(x < _TAIL, x, 0)
    return op.where(x < _TAIL, (1 - op.erf(near)) * op.exp(near * near), _tail(x))


def _log_erfc(x: Expr) -> Expr:
    near = op.where(x < _TAIL, x, 0)
    return op.where(x < _TAIL, op.log1p(-op.erf(near)), op.log(_tail(x)) - x * x)


def _log_normal_cdf(x: Expr) -> Expr:
    z = x / math.sqrt(2)
    above = op.log1p(-_erfc(op.where(x < 0, 0, z)) / 2)
    return op.where(x < 0, _log_erfc(-z) - math.log(2), above)


def _inverse_log_erfc(target: Expr) -> Expr:
    """The `x >= 0` whose `_log_erfc` is `target`, by Newton's method."""
    is_end = op.equal(target, -math.inf)
    target = op.where(is_end, -1, target)
    spread = op.stop_gradient(target + op.log1p(-op.expm1(target)))  # log(1 - erf(x) ** 2)
    middle = 2 / math.pi / _WINITZKI + spread / 2
    x = op.sqrt(op.maximum(op.sqrt(middle * middle - spread / _WINITZKI) - middle, 0))
    for _ in range(_NEWTON_STEPS):
        value = _log_erfc(x)
        x = x + (value - target) * op.exp(value + x * x) * (math.sqrt(math.pi) / 2)
    return op.where(is_end, math.inf, x)


def _signs(is_negative: Expr) -> Expr:
    return op.where(is_negative, const(-1, "float64"), 1)


def _inverse_erf(y: Expr) -> Expr:
    sign = _signs(y < 0)
    return sign * _inverse_log_erfc(op.log1p(-y * sign))


def _normal_quantile(p: Expr) -> Expr:
    tail = op.where(p < 0.5, p, 1 - p)
    return _signs(p < 0.5) * math.sqrt(2) * _inverse_log_erfc(op.log(2 * tail))


def _scaled_bessel(order: int, x: Expr) -> Expr:
    """`I(order, x) * exp(-|x|)`, for the orders 0 and 1."""
    angles, is_near = (np.arange(_NODES) + 0.5) * (math.pi / _NODES), op.abs(x) < _LARGE
    near, far = op.where(is_near, x, 0), op.where(is_near, _LARGE, op.abs(x))
    # Less 1, so that the terms of order 1 do not cancel near 0.
    terms = op.expm1(op.expand_dims(near, -1) * const(np.cos(angles), "float64"))
    integral = op.mean(terms * const(np.cos(order * angles), "float64"), -1) + (1 - order)
    ratios = [((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, _TERMS)]
    series = polynomial(1 / far, list(np.cumprod([1, *ratios]))) / op.sqrt(far * (2 * math.pi))
    series = series * op.sign(x) if order else series
    return op.where(is_near, integral * op.exp(-op.abs(near)), series)


_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "erfc special_erfc": _erfc,
    "special_erfcx": _scaled_erfc,
    "erfinv special_erfinv": _inverse_erf,
    "special_log_ndtr": _log_normal_cdf,
    "special_ndtri": _normal_quantile,
    "special_i0e": lambda x: _scaled_bessel(0, x),
    "special_i1e": lambda x: _scaled_bessel(1, x),
    "i0 special_i0 special_modified_bessel_i0": lambda x: _scaled_bessel(0, x) * op.exp(op.abs(x)),
    "special_i1 special_modified_bessel_i1": lambda x: _scaled_bessel(1, x) * op.exp(op.abs(x)),
}


def _register(names: str, function: Callable[[Expr], Expr]) -> None:
    converts(*names.split())(lambda site, x: function(site.operand(x, "float64")))


for _names, _function in _FUNCTIONS.items():
    _register(_names, _function)
