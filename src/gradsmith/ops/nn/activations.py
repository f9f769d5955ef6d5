"""Activations. The costly ones rebuild their slope from `x`, so that nothing else is kept."""

import math

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Expr
from gradsmith.ir.dims import provably_equal
from gradsmith.ops.attributes import Axis, Int, Operand, Real
from gradsmith.ops.composite import composite
from gradsmith.ops.nn.common import along, floating
from gradsmith.ops.primitive import Gradients
from gradsmith.ops.primitives.arithmetic import absolute, maximum, minimum, where
from gradsmith.ops.primitives.functions import erf, exp, expm1, log, log1p
from gradsmith.ops.primitives.markers import recompute
from gradsmith.ops.primitives.reductions import reduce_max, reduce_sum
from gradsmith.ops.tensor.elementwise import sigmoid

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715
_GELU_FLAT = 30.0  # beyond this the slope is exactly 0 or 1, even in float64


@composite("nn.relu")
def relu(data: Operand, slope_at_zero: Int = 1) -> Expr:
    """`max(data, 0)`. Slope 1 at 0 lets layers that start at zero learn; PyTorch's is 0."""
    if slope_at_zero not in (0, 1):
        raise InvalidValueError(f"slope_at_zero is 0 or 1, not {slope_at_zero}")
    return where(data < 0, 0, data)


@relu.gradient
def _relu_gradient(dy: Expr, y: Expr, data: Expr, slope_at_zero: int) -> Gradients:
    return (where(data < 0 if slope_at_zero else y <= 0, 0, dy),)


@composite("nn.relu6")
def relu6(data: Operand) -> Expr:
    """`min(max(data, 0), 6)`, with slope 0 at both corners."""
    return where(data <= 0, 0, where(data >= 6, 6, data))


@composite("nn.leaky_relu", widen=True)
def leaky_relu(data: Operand, alpha: Real = 0.01) -> Expr:
    """`data` where it is positive, and `alpha * data` elsewhere."""
    floating(data)
    return where(data > 0, data, data * alpha)


@composite("nn.leakyrelu")
def leakyrelu(data: Operand, alpha: Real = 0.01) -> Expr:
    """Relax's spelling of `nn.leaky_relu`."""
    return leaky_relu(data, alpha)


@composite("nn.prelu", widen=True)
def prelu(data: Operand, alpha: Operand, axis: Axis = 1) -> Expr:
    """`nn.leaky_relu` with a learned slope: one in all, or one for each position on `axis`."""
    floating(data, alpha)
    if alpha.ndim != 1 or not (
        alpha.shape == (1,) or provably_equal(alpha.shape[0], data.shape[axis])
    ):
        raise ShapeError(f"alpha is {alpha.type}, which does not fit axis {axis} of {data.type}")
    return where(data > 0, data, data * along(alpha, axis, data.ndim))


@composite("nn.elu", widen=True)
def elu(data: Operand, alpha: Real = 1.0) -> Expr:
    """`data` where it is positive, and `alpha * (exp(data) - 1)` elsewhere."""
    floating(data)
    positive = data > 0
    return where(positive, data, expm1(where(positive, 0, data)) * alpha)


@composite("nn.selu", widen=True)
def selu(data: Operand) -> Expr:
    """`nn.elu` with the constants that keep the mean 0 and the variance 1."""
    return elu(data, 1.6732632423543772) * 1.0507009873554805


def _normal_cdf(x: Expr) -> Expr:
    return erf(x * math.sqrt(0.5)) * 0.5 + 0.5


@composite("nn.gelu", widen=True)
def gelu(data: Operand) -> Expr:
    """`data` times the standard normal distribution function of it."""
    floating(data)
    return data * _normal_cdf(data)


@gelu.gradient
def _gelu_gradient(dy: Expr, y: Expr, data: Expr) -> Gradients:
    x = recompute(data)
    return (dy * (_normal_cdf(x) + x * exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))),)


def _gelu_gate(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which takes one exp and one division.
    return sigmoid(x * (x * x * _GELU_CUBIC + _GELU_LINEAR))


@composite("nn.gelu_tanh", widen=True)
def gelu_tanh(data: Operand) -> Expr:
    """`x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`, which is close to `nn.gelu`."""
    floating(data)
    return data * _gelu_gate(data)


@gelu_tanh.gradient
def _gelu_tanh_gradient(dy: Expr, y: Expr, data: Expr) -> Gradients:
    # Unclamped, the cube would overflow and meet a zero.
    x = minimum(maximum(recompute(data), -_GELU_FLAT), _GELU_FLAT)
    gate = _gelu_gate(x)
    return (dy * gate * (1 + (1 - gate) * x * (x * x * (3 * _GELU_CUBIC) + _GELU_LINEAR)),)


@composite("nn.silu", widen=True)
def silu(data: Operand) -> Expr:
    """`data * sigmoid(data)`."""
    floating(data)
    return data * sigmoid(data)


@silu.gradient
def _silu_gradient(dy: Expr, y: Expr, data: Expr) -> Gradients:
    x = recompute(data)
    gate = sigmoid(x)
    return (dy * gate * (1 + x * (1 - gate)),)


@composite("nn.log_sigmoid", widen=True)
def log_sigmoid(data: Operand) -> Expr:
    """`log(sigmoid(data))`, without overflow."""
    floating(data)
    return minimum(data, 0) - log1p(exp(-absolute(data)))


@log_sigmoid.gradient
def _log_sigmoid_gradient(dy: Expr, y: Expr, data: Expr) -> Gradients:
    return (dy * sigmoid(-data),)


@composite("nn.softplus", widen=True)
def softplus(data: Operand, beta: Real = 1.0, threshold: Real = 20.0) -> Expr:
    """`log(1 + exp(beta * data)) / beta`, or `data` where `beta * data` is above `threshold`."""
    floating(data)
    if beta == 0:
        raise InvalidValueError("beta cannot be 0")
    return where(data * beta > threshold, data, log_sigmoid(data * -beta) * (-1 / beta))


@composite("nn.hardsigmoid", widen=True)
def hardsigmoid(data: Operand) -> Expr:
    """`relu6(data + 3) / 6`."""
    floating(data)
    return where(data <= -3, 0, where(data >= 3, 1, data * (1 / 6) + 0.5))


@composite("nn.hardswish", widen=True)
def hardswish(data: Operand) -> Expr:
    """`data * hardsigmoid(data)`."""
    return data * hardsigmoid(data)


@hardswish.gradient
def _hardswish_gradient(dy: Expr, y: Expr, data: Expr) -> Gradients:
    return (where(data <= -3, 0, where(data >= 3, dy, dy * (data * (1 / 3) + 0.5))),)


@composite("nn.softmax", widen=True)
def softmax(data: Operand, axis: Axis = -1) -> Expr:
    """`exp(data)`, scaled to sum to 1 along `axis`."""
    floating(data)
    # Any shift cancels out; this one keeps exp from overflowing.
    powers = exp(data - reduce_max(data, axis, True))
    return powers * (1 / reduce_sum(powers, axis, True))


@softmax.gradient
def _softmax_gradient(dy: Expr, y: Expr, data: Expr, axis: int) -> Gradients:
    return (y * (dy - reduce_sum(dy * y, axis, True)),)


@composite("nn.log_softmax", widen=True)
def log_softmax(data: Operand, axis: Axis = -1) -> Expr:
    """`data - log(sum(exp(data)))`, summing along `axis`."""
    floating(data)
    shifted = data - reduce_max(data, axis, True)
    return shifted - log(reduce_sum(exp(shifted), axis, True))


@log_softmax.gradient
def _log_softmax_gradient(dy: Expr, y: Expr, data: Expr, axis: int) -> Gradients:
    return (dy - exp(y) * reduce_sum(dy, axis, True),)
