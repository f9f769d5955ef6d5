"""Primitives that pass a tensor on unchanged, and mean something to a pass or to the runtime."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradsmith.errors import Error, NonFiniteError, OutOfRangeError
from gradsmith.ir import Array, Dim, Expr, Requirement, TensorType
from gradsmith.ir.dtypes import FLOATS, INTEGERS
from gradsmith.loops.scalars import Index, Scalar, apply, cast, index_value, select
from gradsmith.ops.attributes import Flag, Int, Operand, Size, Sizes, Text
from gradsmith.ops.definition import Kind
from gradsmith.ops.primitive import Gradients, Primitive, Reader, Reindexing, common_dtype


class Identity(Reindexing):
    x: Operand

    def infer(self) -> TensorType:
        return self.x.tensor_type

    def reference(self, x: Array) -> Any:
        return x

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return (dy,)

    def lower(self, at: Index, x: Reader) -> Scalar:
        return x(at)

    def simplified(self) -> Expr | None:
        return self.x


class StopGradient(Identity):
    """`x`, as a constant to differentiation."""

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return (None,)


stop_gradient = Primitive("stop_gradient", StopGradient)


class StartCheckpoint(Identity):
    """`x`. What is computed from it, up to an `end_checkpoint`, is recomputed and not kept."""


start_checkpoint = Primitive("grad.start_checkpoint", StartCheckpoint)


class EndCheckpoint(Identity):
    """`x`, which is kept for the backward pass. See `start_checkpoint`."""


end_checkpoint = Primitive("grad.end_checkpoint", EndCheckpoint)


class Recompute(Identity):
    """`x`. What is computed from it is computed afresh, not shared with equal work on `x`.

    Calls with one `tag` do share their work.
    """

    tag: Int = 0

    def simplified(self) -> Expr | None:
        return None


recompute = Primitive("grad.recompute", Recompute)


class Required(Identity):
    """`x`, provided that the dimension `margin` is at least 0. `values` fill `{}` in `message`."""

    margin: Size
    message: Text
    values: Sizes = ()

    def requirements(self) -> Iterable[Requirement]:
        return (Requirement(self.margin, self.message, self.values),)


require = Primitive("require", Required)


class Check(Identity):
    """Fails the whole call, before any state changes, if `passes` is false of an element."""

    kind = Kind.CHECK

    @abstractmethod
    def passes(self, x: Scalar) -> Scalar: ...

    @abstractmethod
    def failure(self, value: float, bound: int) -> Error:
        """The error, for the first element that fails and the run-time value of `bound()`."""

    def bound(self) -> Dim:
        return 0

    def culprits(self) -> Sequence[str]:
        """The names that a failing value counts into, from one, if it is such a number."""
        return ()

    def simplified(self) -> Expr | None:
        return None


class CheckIndex(Check):
    """`x` as int64 indices into an axis of `size`. With `wrap`, -size..-1 count from the end."""

    size: Size
    wrap: Flag = False
    what: Text = "index"

    def infer(self) -> TensorType:
        common_dtype(self.args, INTEGERS)
        return TensorType(self.x.shape, "int64")

    def bound(self) -> Dim:
        return self.size

    def failure(self, value: float, bound: int) -> Error:
        allowed = f"{-bound if self.wrap else 0} to {bound - 1}" if bound else "none"
        return OutOfRangeError(
            f"{self.what} {int(value)} is out of range for size {bound} (allowed: {allowed})"
        )

    def reference(self, x: Array) -> Array:
        x, size = x.astype(np.int64), int(self.size)
        for value in x[(x < (-size if self.wrap else 0)) | (x >= size)]:
            raise self.failure(value, size)
        return np.where(x < 0, x + size, x)

    def passes(self, x: Scalar) -> Scalar:
        x = cast(x, "int64")
        return (x >= index_value(-self.size if self.wrap else 0)) & (x < index_value(self.size))

    def lower(self, at: Index, x: Reader) -> Scalar:
        index = cast(x(at), "int64")
        return select(index < 0, index + index_value(self.size), index) if self.wrap else index


check_index = Primitive("check_index", CheckIndex)


class CheckFinite(Check):
    """`x`, provided that it holds no NaN or infinity."""

    what: Text = "a value"

    def infer(self) -> TensorType:
        return TensorType(self.x.shape, common_dtype(self.args, FLOATS))

    def failure(self, value: float, bound: int) -> Error:
        return NonFiniteError(f"{self.what} is {value}")

    def reference(self, x: Array) -> Array:
        for value in x[~np.isfinite(x)]:
            raise self.failure(float(value), 0)
        return x

    def passes(self, x: Scalar) -> Scalar:
        return apply("abs", x) < np.inf


check_finite = Primitive("check_finite", CheckFinite)
