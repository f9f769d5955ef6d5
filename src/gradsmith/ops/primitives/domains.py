"""Checking that the arguments of an op lie where it is defined."""

from gradsmith.errors import Error, InvalidValueError
from gradsmith.ir import Array, TensorType
from gradsmith.loops.scalars import Scalar
from gradsmith.ops.attributes import Text
from gradsmith.ops.primitive import Primitive, common_dtype
from gradsmith.ops.primitives.markers import Check


class CheckDomain(Check):
    """`x`, a count of the values that break the rule in `message`, provided that it is 0."""

    message: Text

    def infer(self) -> TensorType:
        return TensorType(self.x.shape, common_dtype(self.args, ("int64",)))

    def failure(self, value: float, bound: int) -> Error:
        return InvalidValueError(self.message)

    def reference(self, x: Array) -> Array:
        if x.any():
            raise self.failure(0, 0)
        return x

    def passes(self, x: Scalar) -> Scalar:
        return x.eq(0)


check_domain = Primitive("internal.check_domain", CheckDomain)
