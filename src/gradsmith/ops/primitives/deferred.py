"""A check in parts, for code that cannot stop where a value is bad and is judged afterwards."""

from typing import Any

import numpy as np

from gradsmith.errors import Error
from gradsmith.ir import Array, Call, Expr, TensorType
from gradsmith.loops.scalars import Index, Scalar
from gradsmith.ops.attributes import Text
from gradsmith.ops.definition import find_op
from gradsmith.ops.primitive import Primitive, Reader
from gradsmith.ops.primitives.markers import Check, Identity


class _PartOfCheck(Identity):
    cost = 2
    check: Text
    settings: tuple[Any, ...]  # its attributes, as pairs

    def rules(self) -> Check:
        definition = find_op(self.check)
        assert isinstance(definition, Primitive)
        rules = definition.rules(self.args, {"x": self.x, **dict(self.settings)})
        assert isinstance(rules, Check)
        return rules

    def verdicts(self, x: Array) -> Array:
        found = np.ones(x.shape, bool)
        for at in np.ndindex(x.shape):
            try:
                self.rules().reference(np.array([x[at]]))
            except Error:
                found[at] = False
        return found

    def simplified(self) -> Expr | None:
        return None


class PassesCheck(_PartOfCheck):
    """Whether each element of `x` would pass the op named `check`."""

    def infer(self) -> TensorType:
        return TensorType(self.x.shape, "bool")

    def reference(self, x: Array) -> Array:
        return self.verdicts(x)

    def lower(self, at: Index, x: Reader) -> Scalar:
        return self.rules().passes(x(at))


passes_check = Primitive("internal.passes_check", PassesCheck)


class Unchecked(_PartOfCheck):
    """The result of the op named `check`, which is arbitrary where that would fail."""

    def infer(self) -> TensorType:
        return self.rules().infer()

    def reference(self, x: Array) -> Any:
        return self.rules().reference(np.where(self.verdicts(x), x, harmless(x.dtype.name)))

    def lower(self, at: Index, x: Reader) -> Scalar:
        return self.rules().lower(at, x)


unchecked = Primitive("internal.unchecked", Unchecked)


def harmless(dtype: str) -> bool | int:
    """The value that every check lets through."""
    return True if dtype == "bool" else 0


def part_of(check: Call, part: Primitive, x: Expr) -> Expr:
    """`passes_check` or `unchecked`, with the attributes of `check`, on `x`."""
    return part(x, check.op.name, tuple(check.attrs.items()))


class OnceChecked(Identity):
    """`x`, as a view that keeps the checks behind `scalar` in the graph. Nothing reads `scalar`."""

    scalar: Expr

    def reference(self, x: Array, *scalar: Array) -> Array:
        return x

    def lower(self, at: Index, x: Reader, *scalar: Reader) -> Scalar:
        return x(at)

    def simplified(self) -> Expr | None:
        return None


once_checked = Primitive("internal.once_checked", OnceChecked)
