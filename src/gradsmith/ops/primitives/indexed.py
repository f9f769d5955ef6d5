"""Reading and writing at indices that are data.

Both primitives clamp their indices, so that no value reaches outside an array. The ops that users
call put `check_index` in front, which makes a bad index an error.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import numpy as np

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Array, Dim, Expr, Requirement, Shape, TensorType, const
from gradsmith.ir.dims import dim_min, product, provably_at_most
from gradsmith.ir.types import broadcast_shapes, same_shape
from gradsmith.loops.scalars import (
    TRUE,
    Index,
    Scalar,
    apply,
    as_index,
    cast,
    index_value,
    known_index,
    within,
)
from gradsmith.ops.attributes import Operand, Operands, one_of
from gradsmith.ops.definition import Kind
from gradsmith.ops.primitive import (
    NUMBERS,
    Gradients,
    Pointwise,
    Primitive,
    Reader,
    Rules,
    broadcast_index,
    common_dtype,
)
from gradsmith.ops.primitives.arithmetic import equal, where
from gradsmith.ops.primitives.reductions import product_of_others
from gradsmith.ops.primitives.views import broadcast_to

_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def clamped(value: Scalar, size: Dim) -> Dim:
    known = known_index(value)
    if known is not None and within(known, size) is TRUE:
        return known
    return as_index(apply("max", apply("min", cast(value, "int64"), index_value(size - 1)), 0))


class Indexed(Rules):
    """`indices` broadcast together and address the leading axes of `x`."""

    x: Operand
    indices: Operands

    def selection(self) -> Shape:
        """The shape of `x[*indices]`."""
        if not 0 < len(self.indices) <= self.x.ndim:
            raise ShapeError(f"cannot index {self.x.type} with {len(self.indices)} tensors")
        for each in self.indices:
            common_dtype([each], ("int32", "int64"))
        leading = broadcast_shapes(*(each.shape for each in self.indices))
        return (*leading, *self.x.shape[len(self.indices) :])

    def requirements(self) -> Iterable[Requirement]:
        selection, indexed = self.selection(), self.x.shape[: len(self.indices)]
        needed = dim_min(product(selection), 1)
        places = product(selection[: len(selection) - (self.x.ndim - len(indexed))])
        message = f"cannot index an empty axis of {self.x.type}"
        doubtful = (size for size in indexed if not provably_at_most(places, size))
        return (Requirement(size - needed, message) for size in doubtful)

    def place(self, at: Index, indices: Sequence[Reader]) -> Index:
        """The index in `x` of element `at` of the selection."""
        split = len(at) - (self.x.ndim - len(indices))
        axes = zip(indices, self.indices, self.x.shape, strict=False)
        found = (clamped(read(broadcast_index(at[:split], i.shape)), n) for read, i, n in axes)
        return (*found, *at[split:])

    def clamped_arrays(self, x: Array, indices: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(np.clip(i, 0, max(n - 1, 0)) for i, n in zip(indices, x.shape, strict=False))


class Gather(Indexed, Pointwise):
    """`x[*indices]`, with indices clamped to their axes."""

    kind = Kind.GATHER
    cost = 2

    def infer(self) -> TensorType:
        return TensorType(self.selection(), self.x.dtype)

    def reference(self, x: Array, *indices: Array) -> Any:
        if x.size == 0:
            leading = np.broadcast_shapes(*(each.shape for each in indices))
            return np.zeros(leading + x.shape[len(indices) :])
        return x[self.clamped_arrays(x, indices)]

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        zeros = broadcast_to(const(0, dy.dtype), self.x.shape)
        return scatter(zeros, self.indices, dy), *[None] * len(self.indices)

    def lower(self, at: Index, x: Reader, *indices: Reader) -> Scalar:
        return x(self.place(at, indices))


gather = Primitive("gather", Gather)


class Scatter(Indexed):
    """`x` with `updates` combined into `x[*indices]`, repeats included, with indices clamped."""

    kind = Kind.SCATTER
    updates: Operand
    reduction: Annotated[str, one_of(*_UFUNCS)] = "add"

    def infer(self) -> TensorType:
        if not same_shape(self.updates.shape, self.selection()):
            raise InvalidValueError(
                f"the updates must have the shape {self.selection()}, but are {self.updates.type}"
            )
        return TensorType(self.x.shape, common_dtype([self.x, self.updates], NUMBERS))

    def reference(self, x: Array, *rest: Array) -> Array:
        result = x.copy()
        if x.size:
            _UFUNCS[self.reduction].at(result, self.clamped_arrays(x, rest[:-1]), rest[-1])
        return result

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        none = [None] * len(self.indices)
        if self.reduction == "add":
            return dy, *none, gather(dy, self.indices)
        if self.reduction == "mul":
            whole, others = self._products()
            return dy * whole, *none, gather(dy * self.x, self.indices) * others
        kept, won = equal(self.x, y), equal(self.updates, gather(y, self.indices))
        share = dy / scatter(kept.astype(dy.dtype), self.indices, won.astype(dy.dtype))
        return where(kept, share, 0), *none, where(won, gather(share, self.indices), 0)

    def _products(self) -> tuple[Expr, Expr]:
        """The product of the updates of each place, and for each update that of its fellows."""

        def combined(terms: Expr, reduction: str) -> Expr:
            start = broadcast_to(const(int(reduction == "mul"), terms.dtype), self.x.shape)
            return scatter(start, self.indices, terms, reduction)

        def pooled(terms: Expr, reduction: str) -> Expr:
            return gather(combined(terms, reduction), self.indices)

        def fellows(terms: Expr) -> Expr:
            return pooled(terms, "add") - terms

        others = product_of_others(self.updates, lambda x: pooled(x, "mul"), fellows)
        return combined(self.updates, "mul"), others


scatter = Primitive("scatter", Scatter)
