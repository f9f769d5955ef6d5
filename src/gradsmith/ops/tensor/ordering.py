"""Making one value wait for another."""

from typing import Any

from gradsmith.errors import ShapeError
from gradsmith.ir import Array, Expr
from gradsmith.loops.scalars import Scalar
from gradsmith.ops.attributes import Operand
from gradsmith.ops.primitive import Elementwise, Gradients, Primitive


class After(Elementwise):
    """`x`, once `scalar` has been computed and every check behind it has passed."""

    # `scalar` is an edge alone. It keeps its checks in the graph, and no kernel reads it.
    cost = 0
    x: Operand
    scalar: Operand

    def result_dtype(self) -> str:
        if self.scalar.ndim:
            raise ShapeError(f"can only wait for a scalar, not {self.scalar.type}")
        return self.x.dtype

    def reference(self, x: Array, scalar: Array) -> Any:
        return x

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return dy, None

    def compute(self, x: Scalar, scalar: Scalar) -> Scalar:
        return x


after = Primitive("grad.after", After)
