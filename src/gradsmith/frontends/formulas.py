"""What the converters of PyTorch and ONNX both need and we have no op for, in our ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from gradsmith.errors import UnsupportedError
from gradsmith.ir import Dim, Expr, const
from gradsmith.ir.dtypes import is_float
from gradsmith.ops import op
from gradsmith.ops.tensor.slicing import Span, cut


def span(x: Expr, axis: int, start: Dim, count: Dim, step: int = 1) -> Expr:
    """`count` elements of `x` along `axis`, from `start`."""
    return cut(x, {axis % x.ndim: Span(start, count, step)})


def with_axis(x: Expr) -> Expr:
    """To PyTorch, a scalar has an axis 0."""
    return x if x.ndim else op.reshape(x, (1,))


def _odd(function: Callable[[Expr], Any]) -> Callable[[Expr], Any]:
    """`function`, which is accurate from 0 upward, extended by `f(-x) = -f(x)`."""

    def extended(x: Expr) -> Any:
        sign = op.where(x < 0, const(-1, x.dtype), 1)
        return function(x * sign) * sign

    return extended


def _half_exp(x: Expr) -> Any:
    """`exp(x) / 2`, finite wherever that is."""
    root = op.exp(x * 0.5)
    return root * 0.5 * root


_sinh = _odd(lambda x: -_half_exp(x) * op.expm1(x * -2))


def _cosh(x: Expr) -> Any:
    """Not the mean of two exponentials, whose derivatives cancel near 0."""
    half = _sinh(x * 0.5)
    return 1 + 2 * half * half


_LARGE = 1e9  # from here on, 1 + x * x is x * x in any precision


def _log_of_double(near: Callable[[Expr], Any]) -> Callable[[Expr], Any]:
    """A function that tends to `log(2 x)`, and that `near` computes while `x * x` is finite."""

    def function(x: Expr) -> Any:
        far = x > _LARGE
        tail = op.log(op.where(far, x, 1)) + math.log(2)
        return op.where(far, tail, near(op.where(far, 2, x)))

    return function


REAL_FUNCTIONS: dict[str, Callable[[Expr], Any]] = {
    "reciprocal": lambda x: 1 / x,
    "tan": lambda x: op.sin(x) / op.cos(x),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _odd(_log_of_double(lambda x: op.log1p(x + x * x / (1 + op.sqrt(1 + x * x))))),
    "acosh": _log_of_double(lambda x: op.log1p(x - 1 + op.sqrt(x - 1) * op.sqrt(x + 1))),
    "atanh": lambda x: (op.log1p(x) - op.log1p(-x)) * 0.5,
    "atan": lambda x: op.atan2(x, 1),
    "asin": lambda x: op.atan2(x, op.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: op.atan2(op.sqrt(1 - x), op.sqrt(1 + x)) * 2,
}


def truncated_remainder(x: Expr, y: Expr) -> Any:
    """C's `fmod`: the remainder that has the sign of `x`."""
    if not is_float(x.dtype):
        return x - x / y * y
    rest = op.where(x < 0, -x, x) % op.abs(y)
    return op.where(x < 0, -rest, rest)


def root(x: Expr, degree: float) -> Expr:
    """`x ** (1 / degree)`, with the gradient 0 at 0."""
    zero = op.equal(x, 0)
    safe = op.where(zero, 1, x)
    return op.where(zero, 0, op.sqrt(safe) if degree == 2 else safe ** (1 / degree))


def norm(x: Expr, p: float, axes: Any, keepdims: bool) -> Expr:
    """The p-norm for a positive `p`. An element that is zero has a zero gradient."""
    terms = x * x if p == 2 else op.abs(x)
    if p not in (1, 2):
        terms = terms ** float(p) if p > 1 else root(terms, 1 / p)
    total: Expr = op.sum(terms, axes, keepdims)
    return total if p == 1 else root(total, p)


def convolved(
    x: Expr,
    weight: Expr,
    strides: Sequence[int],
    padding: Sequence[Dim],
    dilations: Sequence[int],
    groups: int,
) -> Any:
    """A convolution with channels first. `padding` is before each axis, then after each."""
    rank, options = weight.ndim - 2, (strides, padding, dilations, groups)
    if rank > 3:
        raise UnsupportedError(f"on {rank} axes")
    return (op.nn.conv1d, op.nn.conv2d, op.nn.conv3d)[rank - 1](x, weight, *options)
