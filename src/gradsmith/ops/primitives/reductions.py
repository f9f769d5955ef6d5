"""Reductions and the scan."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from gradsmith.errors import ShapeError
from gradsmith.ir import Array, Expr, Requirement, Shape, TensorType
from gradsmith.ir.dims import provably_equal
from gradsmith.ir.dtypes import DTYPES
from gradsmith.ir.graph import is_call
from gradsmith.loops.scalars import Index, Scalar
from gradsmith.ops.attributes import Axes, Axis, Flag, Operand
from gradsmith.ops.definition import Kind
from gradsmith.ops.primitive import (
    NUMBERS,
    Gradients,
    Primitive,
    Reader,
    ReduceRules,
    Rules,
    common_dtype,
)
from gradsmith.ops.primitives.arithmetic import equal, negative, where
from gradsmith.ops.primitives.views import broadcast_to, reshape


class Reduction(ReduceRules):
    accepts: ClassVar[Sequence[str]] = NUMBERS
    combine: ClassVar[tuple[str, np.ufunc]]

    x: Operand
    axis: Axes = None
    keepdims: Flag = False

    def reducer(self) -> str:
        return self.combine[0]

    def reduced(self) -> Shape:
        return tuple(self.x.shape[axis] for axis in self.axis)

    def shape(self, keepdims: bool) -> Shape:
        axes = enumerate(self.x.shape)
        return tuple(1 if a in self.axis else n for a, n in axes if keepdims or a not in self.axis)

    def infer(self) -> TensorType:
        return TensorType(self.shape(self.keepdims), common_dtype(self.args, self.accepts))

    def reference(self, x: Array) -> Any:
        exact = x.astype(np.float64) if x.dtype.kind == "f" else x
        return self.combine[1].reduce(exact, self.axis, keepdims=self.keepdims)

    def lower(self, at: Index, over: Index, x: Reader) -> Scalar:
        kept = iter(i for axis, i in enumerate(at) if not (self.keepdims and axis in self.axis))
        terms = iter(over)
        return x(tuple(next(terms if axis in self.axis else kept) for axis in range(self.x.ndim)))

    def aligned(self, y: Expr) -> Expr:
        """A value of the result's shape, ready to broadcast against `x`."""
        return y if self.keepdims else reshape(y, self.shape(keepdims=True))

    def simplified(self) -> Expr | None:
        return reshape(self.x, self.shape(self.keepdims)) if set(self.reduced()) <= {1} else None


class ReduceSum(Reduction):
    """The sum over `axis`, by default all axes."""

    combine = ("add", np.add)

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return (broadcast_to(self.aligned(dy), self.x.shape),)

    def simplified(self) -> Expr | None:
        # One sum then serves both signs. Two could round apart, and so fail to cancel.
        if is_call(self.x, negative):
            return 0 - reduce_sum(self.x.args[0], self.axis, self.keepdims)
        return super().simplified()


reduce_sum = Primitive("sum", ReduceSum)


def product_of_others(
    x: Expr, product: Callable[[Expr], Expr], sum_of_others: Callable[[Expr], Expr]
) -> Expr:
    """For each element, the product of the rest of its group, without dividing by zero.

    A lone zero among the rest enters as a factor, which keeps the second derivative right.
    """
    is_zero = equal(x, 0)
    nonzero, zeros = where(is_zero, 1, x), sum_of_others(is_zero.astype("int32"))
    others = product(nonzero) / nonzero
    lone = others * sum_of_others(where(is_zero, x, 0))
    return where(equal(zeros, 0), others, where(equal(zeros, 1), lone, 0))


class ReduceProd(Reduction):
    """The product over `axis`, by default all axes."""

    combine = ("mul", np.multiply)

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        slope = product_of_others(
            self.x,
            lambda x: reduce_prod(x, self.axis, True),
            lambda x: reduce_sum(x, self.axis, True) - x,
        )
        return (self.aligned(dy) * slope,)


reduce_prod = Primitive("prod", ReduceProd)


class Extreme(Reduction):
    accepts = DTYPES

    def requirements(self) -> Iterable[Requirement]:
        message = f"an empty axis of {self.x.type} has no {self.reducer()}imum"
        return (Requirement(size - 1, message) for size in self.reduced())

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        hits = equal(self.x, self.aligned(y))
        count = reduce_sum(hits.astype("int32"), self.axis, True).astype(dy.dtype)
        return (hits.astype(dy.dtype) * (self.aligned(dy) / count),)


class ReduceMax(Extreme):
    """The maximum over `axis`, by default all axes. Ties share the gradient."""

    combine = ("max", np.maximum)


reduce_max = Primitive("max", ReduceMax)


class ReduceMin(Extreme):
    """The minimum over `axis`, by default all axes. Ties share the gradient."""

    combine = ("min", np.minimum)


reduce_min = Primitive("min", ReduceMin)


class RunningSum(Rules):
    """The inclusive running sum along `axis`, from its end if `reverse`."""

    kind = Kind.SCAN
    x: Operand
    axis: Axis
    reverse: Flag = False

    def infer(self) -> TensorType:
        return TensorType(self.x.shape, common_dtype(self.args, NUMBERS))

    def reference(self, x: Array) -> Array:
        flipped = (self.axis,) if self.reverse else ()
        exact = x.astype(np.float64) if x.dtype.kind == "f" else x
        return np.flip(np.cumsum(np.flip(exact, flipped), self.axis), flipped)

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return (running_sum(dy, self.axis, not self.reverse),)


running_sum = Primitive("running_sum", RunningSum)


def sum_to(x: Expr, shape: Shape) -> Expr:
    """Undo a broadcast from `shape`, by summing. It adds no node where the shapes agree."""
    extra = x.ndim - len(shape)
    pairs = list(enumerate(zip(x.shape[max(extra, 0) :], shape, strict=False), extra))
    if extra < 0 or not all(want == 1 or provably_equal(have, want) for _, (have, want) in pairs):
        raise ShapeError(f"cannot sum {x.type} down to {shape}")
    axes = [*range(extra), *(axis for axis, (have, want) in pairs if want == 1 and have != 1)]
    total = reduce_sum(x, axes) if axes else x
    return total if total.shape == shape else reshape(total, shape)
