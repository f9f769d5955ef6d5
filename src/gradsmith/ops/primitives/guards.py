"""Primitives that the compiler inserts to keep NaN and infinity out of the state."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.errors import DecisionError, Error, NonFiniteError
from gradsmith.ir import Array, Expr, TensorType
from gradsmith.loops.scalars import Scalar, apply
from gradsmith.ops.attributes import Int, Text
from gradsmith.ops.primitive import Elementwise, Primitive, common_dtype
from gradsmith.ops.primitives.indexed import Scatter
from gradsmith.ops.primitives.markers import Check


class Report(Elementwise):
    """`ok`. If it is false where `matters`, the call runs to its end and fails, naming `name`."""

    ok: Expr
    matters: Expr
    name: Text

    accepts = ("bool",)

    def reference(self, ok: Array, matters: Array) -> Array:
        return ok

    def compute(self, ok: Scalar, matters: Scalar) -> Scalar:
        raise AssertionError("a report needs a flag to set, which only `StageBuilder` has")


report = Primitive("internal.report", Report)


class MultiplyAdd(Elementwise):
    """`a * b + c`, rounded once where the processor can."""

    a: Expr
    b: Expr
    c: Expr

    accepts = ("float32", "float64")

    def reference(self, a: Array, b: Array, c: Array) -> Any:
        return a * b + c

    def compute(self, a: Scalar, b: Scalar, c: Scalar) -> Scalar:
        return apply("fma", a, b, c)


multiply_add = Primitive("internal.multiply_add", MultiplyAdd)


class FiniteScatter(Scatter):
    """A scatter that skips each update whose result would not be finite, and reports `name`."""

    name: Text = ""


finite_scatter = Primitive("internal.finite_scatter", FiniteScatter)


class CheckDecision(Check):
    """`x`, provided that it is true: decision `number` of a trace holds in this call too.

    `message` and the user's `line` are for a caller that cannot trace again.
    """

    number: Int
    message: Text = "a branch on a tensor goes another way than when it was traced"
    line: Text = ""

    def failure(self, value: float, bound: int) -> Error:
        error = DecisionError(self.message, where=self.line or None)
        error.number = self.number
        return error

    def reference(self, x: Array) -> Array:
        if not x.all():
            raise self.failure(0, 0)
        return x

    def passes(self, x: Scalar) -> Scalar:
        return x


check_decision = Primitive("internal.check_decision", CheckDecision)


class CheckGradients(Check):
    """`x`, provided that it is 0. Otherwise it counts from one to a gradient that is not finite."""

    names: Sequence[str]

    def infer(self) -> TensorType:
        return TensorType(self.x.shape, common_dtype(self.args, ("int64",)))

    def culprits(self) -> Sequence[str]:
        return self.names

    def failure(self, value: float, bound: int) -> Error:
        return NonFiniteError(
            f"the gradient norm is not finite, because of the gradient of "
            f"{self.names[int(value) - 1]}; nothing was updated"
        )

    def reference(self, x: Array) -> Any:
        for value in np.extract(x, x):
            raise self.failure(value, 0)
        return x

    def passes(self, x: Scalar) -> Scalar:
        return x.eq(0)


check_gradients = Primitive("internal.check_gradients", CheckGradients)
