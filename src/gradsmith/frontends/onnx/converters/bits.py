"""Bitwise ops, in terms of arithmetic that wraps around."""

from typing import Any

import numpy as np

from gradsmith.frontends.onnx.node import Node, converts, converts_each
from gradsmith.ir import Expr, const
from gradsmith.ir.dtypes import itemsize
from gradsmith.ops import op


def _powers(dtype: str) -> Expr:
    """The value of each bit of `dtype`, as int64. The 64th is negative."""
    return const(np.int64(1) << np.arange(8 * itemsize(dtype)))


def _shifted_right(x: Expr, power: Expr) -> Any:
    return op.where(power > 0, x // op.abs(power), op.where(x < 0, const(-1, "int64"), 0))


@converts_each({f"Bitwise{name}": f"logical_{name.lower()}" for name in ("And", "Or", "Xor")})
def bit_by_bit(name: str, node: Node, a: Expr, b: Expr) -> Any:
    powers = _powers(a.dtype)
    wide = (op.expand_dims(x.astype("int64"), -1) for x in node.sizes.broadcastable(a, b))
    bits = (op.equal(_shifted_right(x, powers) % 2, 1) for x in wide)
    return op.sum(op.where(getattr(op, name)(*bits), powers, 0), -1).astype(a.dtype)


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
