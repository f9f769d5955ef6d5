"""Arithmetic, logic, conversions and activations."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from gradsmith.frontends.formulas import REAL_FUNCTIONS, truncated_remainder
from gradsmith.frontends.onnx.converters.axes import widened
from gradsmith.frontends.onnx.node import Node, add_converters, converts, converts_each
from gradsmith.frontends.onnx.protos import dtype_of
from gradsmith.ir import Expr, const
from gradsmith.ir.dtypes import compute_dtype, is_float
from gradsmith.ops import op
from gradsmith.ops.primitives.arithmetic import as_dtype_of

_SAME_MEANING = {
    "Abs": "abs", "Add": "add", "And": "logical_and", "Ceil": "ceil", "Cos": "cos",
    "Div": "divide", "Equal": "equal", "Erf": "erf", "Exp": "exp", "Expm1": "expm1",
    "Floor": "floor", "Greater": "greater", "GreaterOrEqual": "greater_equal", "IsNaN": "isnan",
    "Less": "less", "LessOrEqual": "less_equal", "Log": "log", "Log1p": "log1p",
    "Mul": "multiply", "Neg": "negative", "Not": "logical_not", "Or": "logical_or",
    "Round": "round", "Sigmoid": "sigmoid", "Sign": "sign", "Sin": "sin", "Sqrt": "sqrt",
    "Sub": "subtract", "Tanh": "tanh", "Where": "where", "Xor": "logical_xor",
}  # fmt: skip


@converts_each(_SAME_MEANING)
def direct(name: str, node: Node, *inputs: Expr) -> Any:
    return getattr(op, name)(*node.sizes.broadcastable(*inputs))


@converts_each({"Sum": op.add, "Max": op.maximum, "Min": op.minimum})
def variadic(combine: Callable[[Expr, Expr], Expr], node: Node, *inputs: Expr) -> Any:
    return reduce(combine, node.sizes.broadcastable(*inputs))


add_converters(
    Mean=lambda node, *inputs: variadic(op.add, node, *inputs) / len(inputs),
    Cast=lambda node, x: as_dtype_of(x, dtype_of(node["to"])),
    CastLike=lambda node, x, like: as_dtype_of(x, like.dtype),
    Selu=lambda node, x: widened(lambda x: op.nn.elu(x, node["alpha"]) * node["gamma"], x),
)


@converts("Pow")
def power(node: Node, base: Expr, exponent: Expr) -> Any:
    dtype = base.dtype
    if exponent.dtype != dtype:  # the base's dtype may not hold the exponent
        widest = "float64" if is_float(exponent.dtype) else "int64"
        dtype = compute_dtype(dtype) if is_float(dtype) else widest
    x, y = node.sizes.broadcastable(as_dtype_of(base, dtype), as_dtype_of(exponent, dtype))
    return as_dtype_of(x ** node.weights.folder.simplified(y), base.dtype)


@converts("Mod")
def mod(node: Node, x: Expr, y: Expr) -> Any:
    x, y = node.sizes.broadcastable(x, y)
    return truncated_remainder(x, y) if node.choice("fmod", 0, 1) else x % y


@converts("IsInf")
def is_inf(node: Node, x: Expr) -> Any:
    high = op.equal(x, math.inf) & const(bool(node["detect_positive"]))
    return high | (op.equal(x, -math.inf) & const(bool(node["detect_negative"])))


@converts("Clip")
def clip(node: Node, x: Expr, low: Expr | None = None, high: Expr | None = None) -> Any:
    bounds = (
        op.reshape(each, ()) if each is not None and each.ndim else each for each in (low, high)
    )
    return op.clip(x, *bounds)


@converts("PRelu")
def prelu(node: Node, x: Expr, slope: Expr) -> Any:
    x, slope = node.sizes.broadcastable(x, slope)
    return op.where(x > 0, x, x * slope)


@converts("Gelu")
def gelu(node: Node, x: Expr) -> Any:
    exact = node.choice("approximate", "none", "tanh") == "none"
    return op.nn.gelu(x) if exact else op.nn.gelu_tanh(x)


def _hard_sigmoid(x: Expr, alpha: float, beta: float) -> Any:
    y = x * alpha + beta
    return op.where(y <= 0, 0, op.where(y >= 1, 1, y))


# `activation(x, alpha, beta)`. Recurrent layers choose among these by name.
ACTIVATIONS: dict[str, Callable[[Expr, Any, Any], Any]] = {
    "Relu": lambda x, a, b: op.nn.relu(x, slope_at_zero=0),
    "LeakyRelu": lambda x, a, b: op.nn.leaky_relu(x, a),
    "ThresholdedRelu": lambda x, a, b: op.where(x > a, x, 0),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x, a, b: op.nn.hardswish(x),
    "Elu": lambda x, a, b: op.nn.elu(x, a),
    "Celu": lambda x, a, b: op.nn.elu(x / a) * a,
    "Softsign": lambda x, a, b: x / (op.abs(x) + 1),
    "Softplus": lambda x, a, b: op.nn.softplus(x),
    "Mish": lambda x, a, b: x * op.tanh(op.nn.softplus(x)),
    "Swish": lambda x, a, b: op.nn.silu(x) if a == 1 else x * op.sigmoid(x * a),
}


@converts_each(ACTIVATIONS)
def activation(function: Callable[[Expr, Any, Any], Any], node: Node, x: Expr) -> Any:
    return widened(lambda x: function(x, node.get("alpha"), node.get("beta")), x)


@converts_each({name.title(): function for name, function in REAL_FUNCTIONS.items()})
def formula(function: Callable[[Expr], Any], node: Node, x: Expr) -> Any:
    return widened(function, x)
