"""Bitwise ops, in terms of arithmetic that wraps around."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradsmith.frontends.onnx.converters.axes import with_axis
from gradsmith.frontends.onnx.node import CONVERTERS, Node, converts
from gradsmith.ir import Expr, const
from gradsmith.ir.dtypes import itemsize
from gradsmith.ops import op


def _powers(dtype: str) -> Expr:
    """The value of each bit of `dtype`, as int64. The 64th is negative."""
    return const(np.int64(1) << np.arange(8 * itemsize(dtype)))


def _shifted_right(x: Expr, power: Expr) -> Any:
    return op.where(power > 0, x // op.abs(power), op.where(x < 0, const(-1, "int64"), 0))


def _bit_by_bit(combine: Callable[[Expr, Expr], Expr]) -> Callable[..., Any]:
    def convert(node: Node, a: Expr, b: Expr) -> Any:
        powers = _powers(a.dtype)
        wide = (with_axis(x.astype("int64"), x.ndim) for x in node.sizes.broadcastable(a, b))
        bits = (op.equal(_shifted_right(x, powers) % 2, 1) for x in wide)
        return op.sum(op.where(combine(*bits), powers, 0), -1).astype(a.dtype)

    return convert


CONVERTERS.update(
    BitwiseAnd=_bit_by_bit(op.logical_and),
    BitwiseOr=_bit_by_bit(op.logical_or),
    BitwiseXor=_bit_by_bit(op.logical_xor),
)


@converts("BitwiseNot")
def bitwise_not(node: Node, x: Expr) -> Any:
    return (-1 - x.astype("int64")).astype(x.dtype)


@converts("BitShift")
def bit_shift(node: Node, x: Expr, amount: Expr) -> Any:
    powers = _powers(x.dtype)
    wide, amount = (each.astype("int64") for each in node.sizes.broadcastable(x, amount))
    power = op.where((amount >= 0) & (amount < powers.shape[0]), op.gather(powers, [amount]), 0)
    left = node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    return (wide * power if left else _shifted_right(wide, power)).astype(x.dtype)
