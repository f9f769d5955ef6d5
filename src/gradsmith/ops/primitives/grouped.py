"""Products over groups of rows, as for the experts of a mixture: a pair that holds its gradients.

Group `g` is the rows from `ends[g - 1]` short of `ends[g]`. Kernels clamp those to the rows that
exist; `grouped_matmul` makes bad ones an error.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from gradsmith.errors import ShapeError
from gradsmith.ir import Array, Dim, Expr, Requirement, TensorType
from gradsmith.ir.dims import provably_equal
from gradsmith.ir.dtypes import FLOATS
from gradsmith.ops.attributes import Operand
from gradsmith.ops.primitive import Gradients, Primitive, common_dtype
from gradsmith.ops.primitives.contraction import Product
from gradsmith.ops.primitives.views import permute_dims

TRANSPOSED = (0, 2, 1)


class Grouped(Product):
    ends: Operand

    def checked_dtype(self, rank: int, axis: int, other_axis: int) -> str:
        """The result's dtype, given the rank of `x2` and the axes that must agree."""
        x1, x2, ends = self.args
        if (x1.ndim, x2.ndim, ends.ndim) != (2, rank, 1) or not provably_equal(
            x1.shape[axis], x2.shape[other_axis]
        ):
            raise ShapeError(f"cannot multiply {x1.type} by {x2.type} in the groups {ends.type}")
        common_dtype([ends], ("int64",))
        return common_dtype([x1, x2], FLOATS)

    def requirements(self) -> Iterable[Requirement]:
        return (Requirement(self.ends.shape[0] - 1, "there must be at least one group"),)

    def multiplications(self) -> Dim:
        return self.x1.tensor_type.size * self.x2.shape[-1]

    def groups(self, ends: Array) -> Iterator[slice]:
        return (slice(*pair) for pair in pairwise([0, *np.maximum(ends, 0)]))


class GroupedProduct(Grouped):
    """Each group of the rows of `x1` (m, k) times its matrix in `x2` (g, k, n). Others give 0."""

    def infer(self) -> TensorType:
        dtype = self.checked_dtype(3, 1, 1)
        if not provably_equal(self.ends.shape[0], self.x2.shape[0]):
            raise ShapeError(f"{self.ends.type} must have an end for each of {self.x2.type}")
        return TensorType((self.x1.shape[0], self.x2.shape[2]), dtype)

    def reference(self, x: Array, matrices: Array, ends: Array) -> Array:
        result = np.zeros((len(x), matrices.shape[2]))
        for rows, matrix in zip(self.groups(ends), matrices, strict=True):
            result[rows] = x[rows].astype(np.float64) @ matrix
        return result

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        dx = grouped_product(dy, permute_dims(self.x2, TRANSPOSED), self.ends)
        return dx, grouped_outer(self.x1, dy, self.ends), None


grouped_product = Primitive("internal.grouped_product", GroupedProduct)


class GroupedOuter(Grouped):
    """`x1[rows].T @ x2[rows]` for the rows of each group, from (m, k) and (m, n) to (g, k, n)."""

    def infer(self) -> TensorType:
        dtype = self.checked_dtype(2, 0, 0)
        return TensorType((self.ends.shape[0], self.x1.shape[1], self.x2.shape[1]), dtype)

    def reference(self, x: Array, y: Array, ends: Array) -> Array:
        return np.stack([x[rows].T.astype(np.float64) @ y[rows] for rows in self.groups(ends)])

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        first = grouped_product(self.x2, permute_dims(dy, TRANSPOSED), self.ends)
        return first, grouped_product(self.x1, dy, self.ends), None


grouped_outer = Primitive("internal.grouped_outer", GroupedOuter)
