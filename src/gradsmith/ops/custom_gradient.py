"""Values with a gradient rule of their own, which is written out in the graph beside them."""

from collections.abc import Sequence
from typing import Any

from gradsmith.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from gradsmith.ir import Array, Expr, Tuple, TupleType, rewrite
from gradsmith.ir.graph import fields, is_call
from gradsmith.ir.types import same_type
from gradsmith.ops.attributes import Operands, Text
from gradsmith.ops.definition import Kind
from gradsmith.ops.primitive import Gradients, Primitive, Rules
from gradsmith.ops.primitives.markers import Identity


class Placeholder(Identity):
    """`x`, as a node of its own that stands for something else in the rule of a `grad.custom`."""


placeholder = Primitive("grad.placeholder", Placeholder)


class CustomGradient(Rules):
    """`outputs`, whose backward pass gives `gradients` to `inputs`, and nothing to other values.

    `outputs` and `seeds` are each a `grad.placeholder`. In `gradients` they stand for the results
    of this call, and for the gradients of those. Without `gradients` there is no backward pass.
    """

    kind = Kind.OPAQUE
    outputs: Operands
    inputs: Operands
    seeds: Operands = ()
    gradients: Operands = ()
    name: Text = "grad.custom"

    def infer(self) -> TupleType:
        if self.gradients:
            _require_alike("output", self.outputs, "seed", self.seeds)
            _require_alike("input", self.inputs, "gradient", self.gradients)
        return TupleType(value.type for value in self.outputs)

    def reference(self, *operands: Array) -> Any:
        return operands[: len(self.outputs)]

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        if not self.gradients:
            if self.inputs:
                raise UnsupportedError(f"{self.name} has no gradient")
            return [None] * len(self.args)
        bound = [*self.outputs, *self.seeds]
        if len(set(bound)) < len(bound) or not all(is_call(x, placeholder) for x in bound):
            raise InvalidValueError(
                f"each output and seed of {self.name} must be a grad.placeholder of its own"
            )
        # The walk need not go back through all that came before the call.
        images = {x: x for x in (*self.inputs, *(output.args[0] for output in self.outputs))}
        images.update(zip(bound, [*fields(y), *fields(dy)], strict=True))
        found = rewrite(Tuple(self.gradients), replace=images).args
        return [*[None] * len(self.outputs), *found, *[None] * (len(self.seeds) + len(found))]

    def simplified(self) -> Expr:
        return Tuple(x.args[0] if is_call(x, placeholder) else x for x in self.outputs)


custom = Primitive("grad.custom", CustomGradient)


def _require_alike(noun: str, values: Sequence[Expr], other: str, given: Sequence[Expr]) -> None:
    if len(values) != len(given):
        raise InvalidValueError(f"{len(values)} {noun}s have {len(given)} {other}s")
    for value, each in zip(values, given, strict=True):
        if not same_type(value.type, each.type):
            raise InvalidTypeError(
                f"the {noun} {value!r} is {value.type}, but its {other} is {each.type}"
            )
