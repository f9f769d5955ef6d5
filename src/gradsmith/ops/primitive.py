"""Primitives: the ops that the back end knows. One class holds all of an op's rules."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, TypeAlias, get_origin, get_type_hints

from gradsmith.errors import InvalidTypeError, ShapeError
from gradsmith.ir import Call, Expr, Shape, TensorType, Type
from gradsmith.ir.dims import provably_nonnegative
from gradsmith.ir.dims.polynomial import CACHE_SIZE
from gradsmith.ir.dtypes import DTYPES, FLOATS, INTEGERS
from gradsmith.ir.nodes import Attrs
from gradsmith.ir.types import broadcast_shapes
from gradsmith.loops.scalars import Index, Scalar, cast
from gradsmith.ops.definition import Kind, Op, Requirement, flat_operands, parameter

Reader: TypeAlias = Callable[[Index], Scalar]  # an operand's element at an index
Gradients: TypeAlias = Sequence[Expr | None]
NUMBERS = (*FLOATS, *INTEGERS)


class Rules:
    """The definition of a primitive. Its annotated fields are the op's parameters, in order.

    An instance stands for one call, so `self.x` is that call's operand and `self.axis` its
    attribute. Besides the methods here, a subclass defines `reference(*arrays)`, the NumPy value,
    which reads only its arguments and the attributes; and, unless it has a kernel of its own,
    `lower(at, *readers)`, the scalar at index `at` of the result.
    """

    kind: ClassVar[Kind]
    cost: ClassVar[int] = 0  # for one element, in additions; decides what is worth storing
    reference: Callable[..., Any]
    lower: Callable[..., Scalar]
    args: ClassVar[tuple[Expr, ...]]  # every operand, flat; set on instances

    def __init__(self, args: Iterable[Expr], fields: Mapping[str, Any]) -> None:
        vars(self).update(fields, args=tuple(args))

    def infer(self) -> Type:
        """Check the call and return its type. It may assign attributes their canonical values."""
        raise NotImplementedError

    def requirements(self) -> Iterable[Requirement]:
        """What must hold of the sizes; whatever cannot be decided now is checked at entry."""
        return ()

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        """One gradient or None for each operand, given `dy`, the gradient of the result `y`."""
        raise NotImplementedError

    def simplified(self) -> Expr | None:
        """A cheaper expression with the same type and value, if there is one."""
        return None


class Primitive(Op):
    """`Primitive(name, rules)` registers the op that a subclass of `Rules` defines."""

    def __init__(self, name: str, rules: type[Rules]) -> None:
        hints = get_type_hints(rules, include_extras=True)
        fields = {
            field: hint
            for field, hint in hints.items()
            if get_origin(hint) not in (ClassVar, Callable)
        }
        either, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        signature = inspect.Signature(
            [inspect.Parameter(f, either, default=getattr(rules, f, empty)) for f in fields]
        )
        super().__init__(name, signature, [parameter(*item) for item in fields.items()], rules)
        self.rules, self.kind = rules, rules.kind
        if rules.gradient is not Rules.gradient:
            self.gradient_rule = lambda call, dy: rules_of(call).gradient(dy, call)

    def resolve(self, operands: dict[str, Any], attributes: dict[str, Any]) -> tuple[Attrs, Type]:
        rules = self.rules(flat_operands(operands.values()), operands | attributes)
        type_ = rules.infer()
        for requirement in rules.requirements():
            if provably_nonnegative(-requirement.margin - 1):
                raise ShapeError(requirement.explain(requirement.values))
        return Attrs({name: getattr(rules, name) for name in attributes}), type_


def rules_of(call: Call, attrs: Mapping[str, Any] | None = None) -> Any:
    """The `Rules` of a primitive's call."""
    assert isinstance(call.op, Primitive), call.op
    fields = call.operands()
    fields.update((call.attrs if attrs is None else attrs).items())
    return call.op.rules(call.args, fields)


def common_dtype(operands: Sequence[Expr], accepted: Sequence[str] = DTYPES) -> str:
    """The one dtype of `operands`, which must be among those accepted."""
    dtypes = list(dict.fromkeys(operand.dtype for operand in operands))
    if len(dtypes) != 1:
        listed = " and ".join(str(operand.type) for operand in operands)
        raise InvalidTypeError(f"the dtypes of {listed} differ", hint="convert one with astype")
    if dtypes[0] not in accepted:
        raise InvalidTypeError(
            f"takes {', '.join(accepted)}, but got {operands[0].type}",
            hint="convert it with astype",
        )
    return dtypes[0]


@lru_cache(CACHE_SIZE)
def broadcast_index(at: Index, shape: Shape) -> Index:
    """Where an operand of `shape` is read for index `at` of a broadcast result."""
    trailing = at[len(at) - len(shape) :]
    return tuple(0 if size == 1 else index for index, size in zip(trailing, shape, strict=True))


class Elementwise(Rules):
    """Operands of one dtype, broadcast together. A subclass defines `compute(*scalars)`."""

    kind = Kind.ELEMENTWISE
    cost = 1
    accepts: ClassVar[Sequence[str]] = NUMBERS
    compute: Callable[..., Scalar]

    def result_dtype(self) -> str:
        return common_dtype(self.args, self.accepts)

    def infer(self) -> TensorType:
        return TensorType(broadcast_shapes(*(arg.shape for arg in self.args)), self.result_dtype())

    def lower(self, at: Index, *operands: Reader) -> Scalar:
        pairs = zip(operands, self.args, strict=True)
        value = self.compute(*(read(broadcast_index(at, arg.shape)) for read, arg in pairs))
        # Half precision rounds after every op, so that a value is the same fused or stored.
        return cast(value, self.result_dtype())
