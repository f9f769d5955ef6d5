"""Rounding to a grid of integers while staying in floats, for quantization-aware training."""

from gradsmith.errors import InvalidValueError
from gradsmith.ir import Expr
from gradsmith.ops.attributes import Int, Operand
from gradsmith.ops.composite import composite
from gradsmith.ops.nn.common import floating
from gradsmith.ops.primitive import Gradients
from gradsmith.ops.primitives.arithmetic import equal, round_to_even, where
from gradsmith.ops.tensor.elementwise import clip


@composite("nn.fake_quantize", widen=True)
def fake_quantize(
    x: Operand, scale: Operand, zero_point: Operand, quant_min: Int, quant_max: Int
) -> Expr:
    """`(clip(round(x / scale) + zero_point, quant_min, quant_max) - zero_point) * scale`. Gradients
    pass straight through the rounding, as in LSQ (Esser et al., 2020)."""
    floating(x, scale, zero_point)
    if quant_min > quant_max:
        raise InvalidValueError(f"quant_min {quant_min} is above quant_max {quant_max}")
    level = round_to_even(x * (1 / scale)) + zero_point
    return (clip(level, quant_min, quant_max) - zero_point) * scale


@fake_quantize.gradient
def _fake_quantize_gradient(
    dy: Expr, y: Expr, x: Expr, scale: Expr, zero_point: Expr, quant_min: int, quant_max: int
) -> Gradients:
    level = round_to_even(x * (1 / scale)) + zero_point
    inside = equal(level, clip(level, quant_min, quant_max))
    dscale = dy * where(inside, y - x, y) / scale
    return where(inside, dy, 0), dscale, where(inside, 0, -dy * scale)
