"""Arithmetic, comparisons and activations, with PyTorch's promotion of dtypes."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from gradsmith.frontends.formulas import REAL_FUNCTIONS, truncated_remainder
from gradsmith.frontends.torch.converters.registry import Site, converts, nn, op
from gradsmith.frontends.torch.tensors import dtype_of
from gradsmith.ir import Expr, Poly
from gradsmith.ir.dtypes import is_float
from gradsmith.ops.tensor.special import has_sign_bit

_FORMULAS: dict[str, Callable[..., Expr]] = {
    **REAL_FUNCTIONS,
    "neg negative": lambda x: -x,
    "abs absolute": lambda x: op.abs(x),
    "sign sgn": lambda x: op.where(op.equal(x, x), op.sign(x), 0),
    "square": lambda x: x * x,
    "sqrt": lambda x: op.sqrt(x),
    "rsqrt": lambda x: op.rsqrt(x),
    "exp": lambda x: op.exp(x),
    "exp2": lambda x: 2**x,
    "expm1": lambda x: op.expm1(x),
    "log": lambda x: op.log(x),
    "log2": lambda x: op.log(x) / math.log(2),
    "log10": lambda x: op.log(x) / math.log(10),
    "log1p": lambda x: op.log1p(x),
    "sin": lambda x: op.sin(x),
    "cos": lambda x: op.cos(x),
    "sinc": lambda x: _sinc(x),
    "tanh": lambda x: op.tanh(x),
    "erf": lambda x: op.erf(x),
    "lgamma special_gammaln": lambda x: op.lgamma(x),
    "digamma special_digamma special_psi": lambda x: op.digamma(x),
    "atan2 arctan2": lambda y, x: op.atan2(y, x),
    "hypot": lambda x, y: _hypotenuse(x, y),
    "copysign": lambda x, y: op.where(has_sign_bit(x) ^ has_sign_bit(y), -x, x),
    "ldexp": lambda x, y: x * 2**y,
    "angle": lambda x: op.where(
        op.isnan(x), op.stop_gradient(x), (x < 0).astype(x.dtype) * math.pi
    ),
    "bitwise_left_shift __lshift__ __ilshift__": lambda x, y: op.left_shift(x, y),
    "bitwise_right_shift __rshift__ __irshift__": lambda x, y: op.right_shift(x, y),
    "sigmoid": lambda x: op.sigmoid(x),
    "log_sigmoid": lambda x: nn.log_sigmoid(x),
    "floor": lambda x: op.floor(x) if is_float(x.dtype) else x,
    "ceil": lambda x: op.ceil(x) if is_float(x.dtype) else x,
    "round.default": lambda x: op.round(x) if is_float(x.dtype) else x,
    "trunc": lambda x: _truncated(x) if is_float(x.dtype) else x,
    "relu": lambda x: nn.relu(x, slope_at_zero=0) if is_float(x.dtype) else op.maximum(x, 0),
    "relu6": lambda x: nn.relu6(x),
    "selu": lambda x: nn.selu(x),
    "silu": lambda x: nn.silu(x),
    "hardswish": lambda x: nn.hardswish(x),
    "hardsigmoid": lambda x: nn.hardsigmoid(x),
    "mul multiply": lambda x, y: x & y if x.dtype == "bool" else x * y,
    "true_divide": lambda x, y: x / y,
    "floor_divide": lambda x, y: x // y,
    "remainder": lambda x, y: x % y,
    "fmod": truncated_remainder,
    "maximum max.other": lambda x, y: x | y if x.dtype == "bool" else op.maximum(x, y),
    "minimum min.other": lambda x, y: x & y if x.dtype == "bool" else op.minimum(x, y),
    "fmax": lambda x, y: _ignoring_nan(x, y, "fmax"),
    "fmin": lambda x, y: _ignoring_nan(x, y, "fmin"),
    "xlogy": lambda x, y: x * op.log(op.where(_vanishes(x, y), 1, y)),
    "special_xlog1py": lambda x, y: x * op.log1p(op.where(_vanishes(x, y + 1), 0, y)),
    "lerp": lambda x, y, weight: _interpolated(x, y, weight),
    "hardtanh": lambda x, low, high: _clamped_open(x, low, high),
}
_COMPARISONS = {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
}  # fmt: skip


def _truncated(x: Expr) -> Expr:
    return op.where(x < 0, op.ceil(x), op.floor(x))


def _sinc(x: Expr) -> Expr:
    zero = op.equal(x, 0)
    angle = op.where(zero, 1, x) * math.pi
    return op.where(zero, 1, op.sin(angle) / angle)


def _hypotenuse(x: Expr, y: Expr) -> Expr:
    scale = op.stop_gradient(op.maximum(op.abs(x), op.abs(y)))  # or the squares may overflow
    scale = op.where((scale > 0) & op.isfinite(scale), scale, 1)
    length = op.sqrt(op.square(x / scale) + op.square(y / scale)) * scale
    return op.where(op.isinf(x) | op.isinf(y), math.inf, length)


def _vanishes(x: Expr, y: Expr) -> Expr:
    """Where `x * log(y)` is 0 although the logarithm is not finite."""
    return op.equal(x, 0) & ((y <= 0) | op.isinf(y))


def _interpolated(x: Expr, y: Expr, weight: Expr) -> Expr:
    """From the nearer end, so that a weight of 1 gives `y` however large `x` is."""
    near = op.abs(weight) < 0.5
    return op.where(near, x, y) + op.where(near, weight, weight - 1) * (y - x)


@cache
def slope_at_tie(name: str, tensor_bound: bool) -> float:
    """The slope in `x` of `torch.<name>(x, bound)` where they are equal. Versions differ."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros(1, dtype=torch.float32, device="cpu", requires_grad=True)
        y = getattr(torch, name)(x, x.detach() if tensor_bound else 0)
        return float(torch.autograd.grad(y, x)[0])


def _bounded(x: Expr, bound: Expr, below: bool, slope: float) -> Expr:
    """`x`, or `bound` where `x` is beyond it. At a tie `x` gets the share `slope` of a gradient."""
    if slope == 0.5:
        return (op.maximum if below else op.minimum)(x, bound)
    small, large = (x, bound) if below else (bound, x)
    return op.where(small < large if slope else small <= large, bound, x)


def _ignoring_nan(x: Expr, y: Expr, name: str) -> Expr:
    if not is_float(x.dtype):
        return _bounded(x, y, name == "fmax", 1)
    chosen = _bounded(x, y, name == "fmax", slope_at_tie(name, True))
    return op.where(op.isnan(y), x, op.where(op.isnan(x), y, chosen))


def _clamped_open(x: Expr, low: Any, high: Any) -> Expr:
    """A clamp with no slope at its bounds, like PyTorch's activations."""
    return op.where(x <= low, low, op.where(x >= high, high, x))


def promoted(*values: Any) -> str:
    """The dtype in which PyTorch would combine two tensors or numbers."""

    def stand_in(value: Any) -> Any:
        if isinstance(value, Expr):
            return torch.empty((0,) if value.ndim else (), dtype=getattr(torch, value.dtype))
        return 0 if isinstance(value, Poly) else value

    return dtype_of(torch.result_type(*map(stand_in, values)))


def _register_formula(names: str, formula: Callable[..., Expr]) -> None:
    converts(*names.split())(lambda site, *args: formula(*map(site.widened, args)))


def _register_comparison(name: str, ours: str) -> None:
    @converts(name)
    def compare(site: Site, x: Any, y: Any) -> Expr:
        dtype = promoted(x, y)
        result: Expr = getattr(op, ours)(site.operand(x, dtype), site.operand(y, dtype))
        return result


def _register_logic(word: str) -> None:
    @converts(f"logical_{word}")
    def logic(site: Site, *args: Any) -> Any:
        return getattr(op, f"logical_{word}")(*(site.operand(x, "bool") for x in args))

    @converts(f"bitwise_{word}", f"__{word}__", f"__i{word}__")
    def bitwise(site: Site, *args: Any) -> Any:
        if site.dtype == "bool":
            return logic(site, *args)
        return getattr(op, f"bitwise_{word}")(*map(site.operand, args))


for _names, _formula in _FORMULAS.items():
    _register_formula(_names, _formula)
for _name, _ours in _COMPARISONS.items():
    _register_comparison(_name, _ours)
for _word in ("and", "or", "xor", "not"):
    _register_logic(_word)


def _scaled(x: Expr, factor: Any, site: Site) -> Expr:
    return (
        x if isinstance(factor, int | float) and factor == 1 else x * site.operand(factor, x.dtype)
    )


@converts("add")
def add(site: Site, x: Any, y: Any, alpha: Any = 1) -> Expr:
    x, y = site.widened(x), site.widened(y)
    return op.logical_or(x, y) if site.dtype == "bool" else op.add(x, _scaled(y, alpha, site))


@converts("sub", "subtract")
def subtract(site: Site, x: Any, y: Any, alpha: Any = 1) -> Expr:
    return site.widened(x) - _scaled(site.widened(y), alpha, site)


@converts("addcmul")
def add_product(site: Site, x: Expr, a: Expr, b: Expr, *, value: Any) -> Expr:
    return site.widened(x) + _scaled(site.widened(a), value, site) * site.widened(b)


@converts("addcdiv")
def add_quotient(site: Site, x: Expr, a: Expr, b: Expr, *, value: Any) -> Expr:
    return site.widened(x) + _scaled(site.widened(a) / site.widened(b), value, site)


@converts("rsub")
def subtract_from(site: Site, x: Any, y: Any, alpha: Any = 1) -> Expr:
    return subtract(site, y, x, alpha)


@converts("div", "divide")
def divide(site: Site, x: Any, y: Any, rounding_mode: str | None = None) -> Expr:
    a, b = site.widened(x), site.widened(y)
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return a // b
    if is_float(site.dtype):
        return _truncated(a / b)
    return op.sign(a) * op.sign(b) * (op.abs(a) // op.abs(b))


@converts("pow")
def power(site: Site, x: Any, exponent: Any) -> Expr:
    base = site.widened(x)
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return math.prod([base] * (int(exponent) - 1), start=base)
    return base ** site.widened(exponent)


def _clamped(site: Site, x: Expr, bound: Any, name: str, below: bool) -> Expr:
    x = site.operand(x)
    if bound is None:
        return x
    limit, is_tensor = site.operand(bound), isinstance(bound, Expr)
    if not is_float(x.dtype):
        return _bounded(x, limit, below, 1)
    y = _bounded(x, limit, below, slope_at_tie(name, is_tensor))
    return op.where(op.isnan(limit), limit, y) if is_tensor else y


@converts("clamp", "clip")
def clamp(site: Site, x: Expr, low: Any = None, high: Any = None) -> Expr:
    return _clamped(site, _clamped(site, x, low, "clamp", True), high, "clamp", False)


@converts("clamp_min")
def clamp_below(site: Site, x: Expr, low: Any) -> Expr:
    return _clamped(site, x, low, "clamp_min", True)


@converts("clamp_max")
def clamp_above(site: Site, x: Expr, high: Any) -> Expr:
    return _clamped(site, x, high, "clamp_max", False)


@converts("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def where(site: Site, condition: Expr, x: Any, y: Any) -> Expr:
    return op.where(site.operand(condition, "bool"), site.operand(x), site.operand(y))


@converts("masked_fill")
def masked_fill(site: Site, x: Expr, mask: Expr, value: Any) -> Expr:
    return where(site, mask, value, x)


@converts("isnan")
def isnan(site: Site, x: Expr) -> Expr:
    return op.isnan(x) if is_float(x.dtype) else site.filled(False)


@converts("isinf")
def isinf(site: Site, x: Expr) -> Expr:
    return op.isinf(x) if is_float(x.dtype) else site.filled(False)


@converts("polygamma.default", "special_polygamma")
def polygamma(site: Site, order: int, x: Expr) -> Expr:
    return op.polygamma(site.widened(x), order)


@converts("signbit")
def is_negative(site: Site, x: Expr) -> Expr:
    return has_sign_bit(x) if is_float(x.dtype) else site.operand(x, "int64") < 0


@converts("round.decimals")
def rounded(site: Site, x: Expr, *, decimals: int) -> Expr:
    x, scale = site.widened(x), 10.0 ** abs(decimals)
    return op.round(x * scale) / scale if decimals >= 0 else op.round(x / scale) * scale


@converts("gelu")
def gelu(site: Site, x: Expr, *, approximate: str) -> Expr:
    return nn.gelu_tanh(x) if approximate == "tanh" else nn.gelu(x)


@converts("leaky_relu")
def leaky_relu(site: Site, x: Expr, slope: float) -> Expr:
    return nn.leaky_relu(x, slope)


@converts("softplus")
def softplus(site: Site, x: Expr, beta: float, threshold: float) -> Expr:
    return nn.softplus(x, beta, threshold)


@converts("elu")
def elu(site: Site, x: Expr, alpha: float, scale: float, input_scale: float) -> Expr:
    x = site.widened(x)
    below = op.expm1(_scaled(op.where(x > 0, 0, x), input_scale, site)) * float(alpha)
    return _scaled(op.where(x > 0, x, below), scale, site)


@converts("celu")
def celu(site: Site, x: Expr, alpha: float) -> Expr:
    return elu(site, x, alpha, 1, 1 / alpha)


@converts("prelu")
def prelu(site: Site, x: Expr, slopes: Expr) -> Expr:
    shape = (-1, *[1] * (x.ndim - 2)) if x.ndim > 1 else ()
    return op.where(x > 0, x, x * op.reshape(slopes, shape))
