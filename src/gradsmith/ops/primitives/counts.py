"""The primitives that give a size its value at run time, and that test such a size."""

from typing import Any

import numpy as np

from gradsmith.errors import Error, ShapeError
from gradsmith.ir import Array, Dim, Expr, Requirement, TensorType
from gradsmith.ir.dims import Bounded
from gradsmith.loops.scalars import Scalar, nonnegative
from gradsmith.ops.attributes import Operand, Size, Text
from gradsmith.ops.definition import Kind
from gradsmith.ops.primitive import Primitive, Rules, common_dtype
from gradsmith.ops.primitives.markers import Check
from gradsmith.ops.primitives.views import dim_value


class DefineCount(Rules):
    """The scalar `x` clamped to `0..bound`, which is then the value of the count `defines`."""

    kind = Kind.OPAQUE
    x: Operand
    bound: Size
    defines: Text

    @property
    def count(self) -> Bounded:
        return Bounded(self.defines, self.bound)

    def infer(self) -> TensorType:
        if self.x.ndim:
            raise ShapeError(f"a count is one number, not {self.x.type}")
        return TensorType((), common_dtype(self.args, ("int64",)))

    def reference(self, x: Array) -> Any:
        return np.clip(x, 0, int(self.bound))


define_count = Primitive("internal.define_count", DefineCount)


class CheckSize(Check):
    """`x`, provided that `margin` is at least 0. `x` and `other` fill the `{}` in `message`."""

    margin: Size
    message: Text
    other: Size

    def bound(self) -> Dim:
        return self.other

    def failure(self, value: float, bound: int) -> Error:
        shown = (int(value), bound)[: self.message.count("{}")]
        return ShapeError(Requirement(0, self.message).explain(shown))

    def reference(self, x: Array) -> Array:
        if int(self.margin) < 0:
            raise self.failure(x.item(), int(self.other))
        return x

    def passes(self, x: Scalar) -> Scalar:
        return nonnegative(self.margin)


check_size = Primitive("internal.check_size", CheckSize)


def as_check(requirement: Requirement) -> Expr:
    """A requirement on counts, which the entry of a call is too early to test."""
    # A failure has room for two numbers. Those before them are shown as formulas.
    shown: list[Dim] = [*requirement.values, *[0] * (2 - len(requirement.values))]
    *earlier, first, second = shown
    message = requirement._replace(values=()).explain(earlier)
    return check_size(dim_value(first), requirement.margin, message, second)


def defined_twice(name: str) -> str:
    return (
        f"the size {name} is defined twice, with different values or bounds; "
        "give each selection a name of its own with `defines`"
    )
