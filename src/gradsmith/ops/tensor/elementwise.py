"""Elementwise composites."""

from gradsmith.ir import Expr
from gradsmith.ir.dtypes import FLOATS
from gradsmith.ops.attributes import Operand
from gradsmith.ops.composite import composite
from gradsmith.ops.primitive import Gradients, common_dtype
from gradsmith.ops.primitives.arithmetic import absolute, maximum, minimum, where
from gradsmith.ops.primitives.functions import exp, sqrt


@composite
def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Expr:
    """`x` limited to `[min, max]`. On a bound, the whole gradient goes to `x`."""
    raised = x if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


@clip.gradient
def _clip_gradient(dy: Expr, y: Expr, x: Expr, min: Expr | None, max: Expr | None) -> Gradients:
    to_min = to_max = None
    if max is not None:
        over = x > max if min is None else (x > max) | (min > max)
        dy, to_max = where(over, 0, dy), where(over, dy, 0)
    if min is not None:
        dy, to_min = where(x < min, 0, dy), where(x < min, dy, 0)
    return dy, to_min, to_max


@composite
def square(x: Operand) -> Expr:
    """`x * x`."""
    return x * x


@composite(widen=True)
def rsqrt(x: Operand) -> Expr:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


@rsqrt.gradient
def _rsqrt_gradient(dy: Expr, y: Expr, x: Expr) -> Gradients:
    return (dy * -0.5 * y * y * y,)


@composite(widen=True)
def sigmoid(x: Operand) -> Expr:
    """`1 / (1 + exp(-x))`."""
    common_dtype([x], FLOATS)
    return 1 / (1 + exp(-x))


@sigmoid.gradient
def _sigmoid_gradient(dy: Expr, y: Expr, x: Expr) -> Gradients:
    # The body's own gradient is inf / inf once exp overflows.
    return (dy * (y * (1 - y)),)


@composite
def isfinite(x: Operand) -> Expr:
    """Whether `x` is neither infinite nor NaN."""
    common_dtype([x], FLOATS)
    return absolute(x) < float("inf")
