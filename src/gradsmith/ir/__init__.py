"""The graph IR: dimensions, types, nodes, functions and modules."""

from gradsmith.ir import pickling  # noqa: F401 - registers how nodes are pickled
from gradsmith.ir.dims import Dim, Poly, symbol
from gradsmith.ir.graph import Graph, postorder, rewrite
from gradsmith.ir.module.function import Binding, Block, Function
from gradsmith.ir.module.module import IRModule, Weight, apply_graph
from gradsmith.ir.nodes import Array, Call, Constant, Expr, Invoke, Tuple, TupleItem, Var, const
from gradsmith.ir.origin import Origin, located
from gradsmith.ir.types import Requirement, Shape, TensorType, TupleType, Type

__all__ = [
    "Array", "Binding", "Block", "Call", "Constant", "Dim", "Expr", "Function", "Graph",
    "IRModule", "Invoke", "Origin", "Poly", "Requirement", "Shape", "TensorType", "Tuple",
    "TupleItem", "TupleType", "Type", "Var", "Weight", "apply_graph", "const", "located",
    "postorder", "rewrite", "symbol",
]  # fmt: skip
