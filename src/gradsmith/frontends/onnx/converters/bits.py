"""Bitwise ops."""

from typing import Any

from gradsmith.frontends.onnx.node import Node, converts, converts_each
from gradsmith.ir import Expr
from gradsmith.ops import op


@converts_each({f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")})
def bit_by_bit(name: str, node: Node, a: Expr, b: Expr) -> Any:
    return getattr(op, name)(*node.sizes.broadcastable(a, b))


@converts("BitwiseNot")
def bitwise_not(node: Node, x: Expr) -> Any:
    return op.bitwise_not(x)


@converts("BitShift")
def bit_shift(node: Node, x: Expr, amount: Expr) -> Any:
    left = node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    return (op.left_shift if left else op.right_shift)(*node.sizes.broadcastable(x, amount))
