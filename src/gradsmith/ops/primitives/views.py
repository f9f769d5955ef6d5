"""Primitives that rearrange axes. Each is only a map of indices, and costs nothing once fused."""

from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np

from gradsmith.errors import ShapeError
from gradsmith.ir import Array, Call, Dim, Expr, Requirement, Shape, TensorType
from gradsmith.ir.dims import exact_quotient, product, provably_equal
from gradsmith.ir.types import broadcast_shapes, same_shape
from gradsmith.loops.indexing import delinearize, linearize
from gradsmith.loops.scalars import Index, Scalar, cast, index_value
from gradsmith.ops.attributes import DType, Operand, Size, Sizes, axis_list
from gradsmith.ops.primitive import Gradients, Primitive, Reader, Reindexing, broadcast_index


class ViewRules(Reindexing):
    x: Operand


def sizes_are_nonnegative(shape: Shape) -> Iterable[Requirement]:
    return (Requirement(size, f"the size {size} is negative: {{}}", (size,)) for size in shape)


def inverse(permutation: Iterable[int]) -> tuple[int, ...]:
    return tuple(int(axis) for axis in np.argsort(list(permutation)))


def _permutation(value: Any, x: Expr) -> tuple[int, ...]:
    axes = tuple(range(x.ndim))[::-1] if value is None else axis_list(value, x)
    if len(axes) != x.ndim:
        raise ShapeError(f"{value} must name each axis of {x.type} once")
    return axes


class PermuteDims(ViewRules):
    """Reorder axes: axis `i` of the result is axis `axes[i]` of `x`. By default, reverse them."""

    axes: Annotated[Any, _permutation] = None

    def infer(self) -> TensorType:
        return TensorType([self.x.shape[axis] for axis in self.axes], self.x.dtype)

    def reference(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return (permute_dims(dy, inverse(self.axes)),)

    def lower(self, at: Index, x: Reader) -> Scalar:
        return x(tuple(at[self.axes.index(axis)] for axis in range(len(at))))

    def simplified(self) -> Expr | None:
        if isinstance(self.x, Call) and self.x.op is permute_dims:
            return permute_dims(self.x.args[0], [self.x.attrs.axes[axis] for axis in self.axes])
        return self.x if list(self.axes) == sorted(self.axes) else None


permute_dims = Primitive("permute_dims", PermuteDims)


class Reshape(ViewRules):
    """The same elements in row-major order, in another shape. One size may be -1."""

    shape: Sizes

    def infer(self) -> TensorType:
        size, wanted = self.x.tensor_type.size, self.shape
        if wanted.count(-1) == 1:
            known = product(dim for dim in wanted if dim != -1)
            missing = exact_quotient(size, known)
            if missing is None and known != 0:
                missing = size // known
            self.shape = tuple(
                missing if dim == -1 and missing is not None else dim for dim in wanted
            )
        fixed = isinstance(size - product(self.shape), int)
        if -1 in self.shape or (fixed and size != product(self.shape)):
            raise ShapeError(f"cannot reshape {self.x.type} to {wanted}")
        return TensorType(self.shape, self.x.dtype)

    def requirements(self) -> Iterable[Requirement]:
        before, after = self.x.tensor_type.size, product(self.shape)
        yield from sizes_are_nonnegative(self.shape)
        if not provably_equal(before, after):
            message = f"cannot reshape {self.x.type} to {self.shape}: {{}} elements against {{}}"
            yield Requirement(before - after, message, (before, after))
            yield Requirement(after - before, message, (before, after))

    def reference(self, x: Array) -> Array:
        return x.reshape(tuple(map(int, self.shape)))

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return (reshape(dy, self.x.shape),)

    def lower(self, at: Index, x: Reader) -> Scalar:
        # Runs of axes with equal products map to each other alone, which keeps indices simple.
        source, target = self.x.shape, self.shape
        index: list[Dim] = []
        start = 0
        for stop in range(1, len(target) + 1):
            size = product(target[start:stop])
            ends = range(len(index), len(source) + 1)
            end = next((e for e in ends if product(source[len(index) : e]) == size), None)
            if end is not None:
                flat = linearize(at[start:stop], target[start:stop])
                index += delinearize(flat, source[len(index) : end])
                start = stop
        return x(
            (*index, *delinearize(linearize(at[start:], target[start:]), source[len(index) :]))
        )

    def simplified(self) -> Expr | None:
        if isinstance(self.x, Call) and self.x.op is reshape:
            return reshape(self.x.args[0], self.shape)
        return self.x if self.x.shape == self.shape else None


reshape = Primitive("reshape", Reshape)


class BroadcastTo(ViewRules):
    """`x` stretched to `shape`."""

    shape: Sizes

    def infer(self) -> TensorType:
        if not same_shape(broadcast_shapes(self.shape, self.x.shape), self.shape):
            raise ShapeError(f"cannot broadcast {self.x.type} to {self.shape}")
        return TensorType(self.shape, self.x.dtype)

    def requirements(self) -> Iterable[Requirement]:
        return sizes_are_nonnegative(self.shape)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, tuple(map(int, self.shape)))

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return (dy,)

    def lower(self, at: Index, x: Reader) -> Scalar:
        return x(broadcast_index(at, self.x.shape))

    def simplified(self) -> Expr | None:
        if isinstance(self.x, Call) and self.x.op is broadcast_to:
            return broadcast_to(self.x.args[0], self.shape)
        return self.x if self.x.shape == self.shape else None


broadcast_to = Primitive("broadcast_to", BroadcastTo)


def unstretched(x: Expr) -> Expr:
    """What `x` is a broadcast of, or else `x`."""
    return x.args[0] if isinstance(x, Call) and x.op is broadcast_to else x


class Iota(Reindexing):
    """The int64 vector `0, 1, ..., size - 1`."""

    size: Size

    def infer(self) -> TensorType:
        return TensorType((self.size,), "int64")

    def requirements(self) -> Iterable[Requirement]:
        return sizes_are_nonnegative((self.size,))

    def reference(self) -> Array:
        return np.arange(int(self.size))

    def lower(self, at: Index) -> Scalar:
        return index_value(at[0])


iota = Primitive("iota", Iota)


class DimValue(Reindexing):
    """A dimension as a scalar tensor."""

    dim: Size
    dtype: DType = "int64"

    def infer(self) -> TensorType:
        return TensorType((), self.dtype)

    def reference(self) -> Array:
        return np.array(self.dim)

    def lower(self, at: Index) -> Scalar:
        return cast(index_value(self.dim), self.dtype)


dim_value = Primitive("dim_value", DimValue)
