"""Branches."""

from typing import Any

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.onnx.node import Node, converts
from gradsmith.ir import Expr, Type
from gradsmith.ir.types import same_type
from gradsmith.ops import op


@converts("If")
def if_(node: Node, condition: Expr) -> Any:
    known = node.weights.resolve(condition)
    if known is not None:
        return tuple(node.run(node["then_branch" if known.item() else "else_branch"], []))
    types: dict[int, Type] = {}

    def branch(name: str) -> tuple[Expr, ...]:
        results = node.run(node[name], [], closed=True)
        for index, y in enumerate(results):
            if not isinstance(y, Expr) or not same_type(y.type, types.setdefault(index, y.type)):
                raise UnsupportedError(
                    "whose branches differ in shape and are chosen as the model runs"
                )
        return tuple(results)

    return op.cond(condition, lambda: branch("then_branch"), lambda: branch("else_branch"))
