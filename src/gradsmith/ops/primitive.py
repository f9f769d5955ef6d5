"""Primitives: the ops that the back end knows. One class holds all of an op's rules."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, Self, TypeAlias, dataclass_transform, get_origin, get_type_hints

from gradsmith.errors import InvalidTypeError, ShapeError
from gradsmith.ir import Call, Expr, Requirement, Shape, TensorType, Type
from gradsmith.ir.attrs import Attrs
from gradsmith.ir.dims import provably_nonnegative
from gradsmith.ir.dims.polynomial import CACHE_SIZE
from gradsmith.ir.dtypes import DTYPES, FLOATS, INTEGERS
from gradsmith.ir.types import broadcast_shapes
from gradsmith.loops.scalars import Index, Scalar, cast
from gradsmith.ops.definition import Kind, Op, P, flat_operands, parameter

Reader: TypeAlias = Callable[[Index], Scalar]  # an operand's element at an index
Gradients: TypeAlias = Sequence[Expr | None]
NUMBERS = (*FLOATS, *INTEGERS)


@dataclass_transform(eq_default=False)  # gives type checkers the fields as a signature
class Rules(ABC):
    """The definition of a primitive. Its annotated fields are the op's parameters, in order.

    An instance stands for one call, so `self.x` is that call's operand and `self.axis` its
    attribute. Each kind of op has a subclass that adds what the back end asks of that kind: those
    below, and `Contract`, `Scatter`, `RunningSum` and `Check` in `primitives`. A method declared
    with `*args, **kwargs` is defined with one parameter for each operand.
    """

    kind: ClassVar[Kind]
    cost: ClassVar[int] = 0  # for one element, in additions; decides what is worth storing
    args: ClassVar[tuple[Expr, ...]]  # every operand, flat; set on instances

    def __init__(self, args: Iterable[Expr], fields: Mapping[str, Any]) -> None:
        vars(self).update(fields, args=tuple(args))

    @classmethod
    def of(cls, call: Call) -> Self:
        """The rules of a call that is known to be of this class."""
        rules = rules_of(call)
        assert isinstance(rules, cls), call.op
        return rules

    @abstractmethod
    def infer(self) -> Type:
        """Check the call and return its type. It may assign attributes their canonical values."""

    @abstractmethod
    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """The NumPy value, from the operands' arrays and the attributes alone."""

    def requirements(self) -> Iterable[Requirement]:
        """What must hold of the sizes; whatever cannot be decided now is checked at entry."""
        return ()

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        """One gradient or None for each operand, given `dy`, the gradient of the result `y`."""
        raise NotImplementedError

    def simplified(self) -> Expr | None:
        """A cheaper expression with the same type and value, if there is one."""
        return None


class Primitive(Op[P]):
    """`Primitive(name, rules)` registers the op that a subclass of `Rules` defines."""

    def __init__(self, name: str, rules: Callable[P, Rules]) -> None:
        assert isinstance(rules, type) and issubclass(rules, Rules)
        assert not inspect.isabstract(rules), f"{name} lacks {set(rules.__abstractmethods__)}"
        hints = get_type_hints(rules, include_extras=True)
        fields = {name: hint for name, hint in hints.items() if get_origin(hint) is not ClassVar}
        either, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        signature = inspect.Signature(
            [inspect.Parameter(f, either, default=getattr(rules, f, empty)) for f in fields]
        )
        super().__init__(name, signature, [parameter(*item) for item in fields.items()], rules)
        self.rules: type[Rules] = rules
        self.kind = rules.kind
        if rules.gradient is not Rules.gradient:
            self.gradient_rule = lambda call, dy: rules_of(call).gradient(dy, call)

    def resolve(self, operands: dict[str, Any], attributes: dict[str, Any]) -> tuple[Attrs, Type]:
        rules = self.rules(flat_operands(operands.values()), operands | attributes)
        type_ = rules.infer()
        for requirement in rules.requirements():
            if provably_nonnegative(-requirement.margin - 1):
                raise ShapeError(requirement.explain(requirement.values))
        return Attrs({name: getattr(rules, name) for name in attributes}), type_


def rules_of(call: Call, attrs: Mapping[str, Any] | None = None) -> Rules:
    """The `Rules` of a primitive's call."""
    assert isinstance(call.op, Primitive), call.op
    fields = call.operands()
    fields.update((call.attrs if attrs is None else attrs).items())
    return call.op.rules(call.args, fields)


def requirements_of(node: Expr) -> Iterable[Requirement]:
    """What must hold of the sizes at `node`. Few primitives ask anything."""
    if not isinstance(node, Call) or not isinstance(node.op, Primitive):
        return ()
    return () if node.op.rules.requirements is Rules.requirements else rules_of(node).requirements()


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


class Pointwise(Rules):
    """An op whose elements need no loop each, so that it can be fused into what reads it."""

    @abstractmethod
    def lower(self, at: Index, *args: Any, **kwargs: Any) -> Scalar:
        """Element `at` of the result, from a `Reader` for each operand."""


class Reindexing(Pointwise):
    kind = Kind.REINDEX


class ReduceRules(Rules):
    kind = Kind.REDUCE

    @abstractmethod
    def reducer(self) -> str:
        """The scalar opcode that combines terms."""

    @abstractmethod
    def reduced(self) -> Shape:
        """The extents of the terms."""

    @abstractmethod
    def lower(self, at: Index, over: Index, x: Reader) -> Scalar:
        """Term `over` of element `at`."""


class Elementwise(Pointwise):
    """Operands of one dtype, broadcast together."""

    kind = Kind.ELEMENTWISE
    cost = 1
    accepts: ClassVar[Sequence[str]] = NUMBERS

    @abstractmethod
    def compute(self, *args: Any, **kwargs: Any) -> Scalar:
        """An element of the result, from a `Scalar` of each operand."""

    def result_dtype(self) -> str:
        return common_dtype(self.args, self.accepts)

    def infer(self) -> TensorType:
        return TensorType(broadcast_shapes(*(arg.shape for arg in self.args)), self.result_dtype())

    def lower(self, at: Index, *operands: Reader) -> Scalar:
        pairs = zip(operands, self.args, strict=True)
        value = self.compute(*(read(broadcast_index(at, arg.shape)) for read, arg in pairs))
        # Half precision rounds after every op, so that a value is the same fused or stored.
        return cast(value, self.result_dtype())
