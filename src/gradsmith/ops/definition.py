"""What every op has: a name, a signature of operands and attributes, and a way to be called."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Generic,
    NamedTuple,
    ParamSpec,
    Self,
    TypeAlias,
    get_args,
    get_origin,
)

import numpy as np

from gradsmith.errors import Error, InvalidTypeError, InvalidValueError
from gradsmith.ir import Call, Constant, Expr, Poly, TupleType, Type, const, hooks
from gradsmith.ir.attrs import Attrs
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.graph import field
from gradsmith.ir.nodes import ABSENT, Arity, copied
from gradsmith.ops.attributes import Converter, Operand, Operands, hashable

if TYPE_CHECKING:  # the default makes a bare `Op` any op; `typing` has it from Python 3.13
    import typing_extensions

    P = typing_extensions.ParamSpec("P", default=...)
else:
    P = ParamSpec("P")

# `rule(call, grad)` gives a gradient or None for each of `call.args`. A gradient may have the
# broadcast shape and another floating dtype: the Gradient pass sums and converts it.
GradientRule: TypeAlias = Callable[[Call, Expr], Sequence[Expr | None]]


class Kind(enum.Enum):
    """How an op's result depends on its operands. Passes ask for this, not for names."""

    ELEMENTWISE = "elementwise"  # one element from the same place in each broadcast operand
    REINDEX = "reindex"  # an element moved from elsewhere, or made from its own index
    REDUCE = "reduce"
    CONTRACT = "contract"
    GATHER = "gather"
    DECODE = "decode"  # an element of a tensor that is stored in a smaller form
    SCATTER = "scatter"
    SCAN = "scan"
    SERIAL = "serial"  # a sequential algorithm, for each item of a batch
    CHECK = "check"  # passes its operand on, or fails the call
    OPAQUE = "opaque"  # brings its own kernel
    COMPOSITE = "composite"


class Parameter(NamedTuple):
    name: str
    role: str  # "tensor", "optional" (a tensor or None), "list" (of tensors) or "attribute"
    convert: Converter | None = None


def parameter(name: str, annotation: Any) -> Parameter:
    """Read a parameter's role from its annotation."""
    if get_origin(annotation) is Annotated:
        return Parameter(name, "attribute", get_args(annotation)[1])
    if annotation in (Expr, Operand, Operands):
        return Parameter(name, "list" if annotation == Operands else "tensor")
    if Expr in get_args(annotation):
        return Parameter(name, "optional" if type(None) in get_args(annotation) else "list")
    return Parameter(name, "attribute")


_registry: dict[str, Op] = {}
# Calls of these kinds follow from their attributes and their operands' types alone.
_REPEATABLE = (Kind.ELEMENTWISE, Kind.REINDEX, Kind.REDUCE, Kind.CONTRACT, Kind.GATHER)
_BY_VALUE = {int, bool, str, type(None), Poly}
_UNUSUAL = object()  # the form of any other argument
_KEPT_CALLS = 1024


class _Usual(NamedTuple):
    """What a call of one form gives. An operand is an argument's position, or a constant."""

    operands: tuple[int | Constant, ...]
    arity: Arity
    attrs: Attrs
    type: Type


_usual_calls: dict[Any, _Usual] = {}


def registered_ops() -> Mapping[str, Op]:
    return _registry


def public_ops() -> dict[str, Op]:
    """The built-in ops that users may call. Only the compiler makes those named "internal.*"."""
    named = _registry.items()
    return {name: op for name, op in named if op.builtin and not name.startswith("internal.")}


def has_replaced_rules() -> bool:
    """Whether the user has given any built-in op another gradient."""
    rules = (op.gradient_rule for op in _registry.values() if op.builtin and op.gradient_rule)
    return not all(map(_is_ours, rules))


def _is_ours(definition: Any) -> bool:
    return str(getattr(definition, "__module__", None)).startswith("gradsmith.")


def find_op(op_or_name: Op | str) -> Op:
    """The op of that name, which may start with "relax." as it does in Relax."""
    if isinstance(op_or_name, Op):
        return op_or_name
    found = _registry.get(str(op_or_name).removeprefix("relax."))
    if found is None:
        raise InvalidValueError(f"there is no op named {op_or_name!r}")
    return found


class Op(Generic[P]):
    """An operation on tensors. Calling it checks the arguments and gives a typed `Call`."""

    kind: Kind

    def __init__(
        self,
        name: str,
        signature: inspect.Signature,
        parameters: Sequence[Parameter],
        definition: Any,
    ) -> None:
        self.builtin = _is_ours(definition)
        # An op named "nn" would hide `op.nn.relu` from the compiler too.
        if any(op.builtin and f"{key}.".startswith(f"{name}.") for key, op in _registry.items()):
            raise InvalidValueError(f"the name {name!r} belongs to a built-in op; choose another")
        self.name = self.__name__ = name
        self.__doc__ = definition.__doc__
        self.__signature__ = signature
        self.parameters = tuple(parameters)
        self.operand_names = tuple(p.name for p in parameters if p.role != "attribute")
        self.defaults = {
            p.name: p.default for p in signature.parameters.values() if p.default is not p.empty
        }
        self.gradient_rule: GradientRule | None = None
        self._takes_only_tensors = all(each.role == "tensor" for each in parameters)
        _registry[name] = self

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if _registry[self.name] is not self:
            raise InvalidValueError(
                f"the op {self.name} cannot be pickled, because a later op has taken its name",
                hint="build the model again, or give each op a name of its own",
            )
        return find_op, (self.name,)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Expr:
        # A composite's attribute may be a fresh name.
        is_plain = self.kind is Kind.COMPOSITE and self._takes_only_tensors
        if not (self.builtin and (is_plain or self.kind in _REPEATABLE)):
            return self._called(args, kwargs)
        given: tuple[Any, ...] = (*args, *kwargs.values())
        form = self, *kwargs, *map(_form_of, given)
        if (known := _usual_calls.get(form)) is not None:  # most calls repeat an earlier one
            operands = [given[x] if type(x) is int else copied(x) for x in known.operands]  # type: ignore[arg-type]
            return Call(self, tuple(operands), *known[1:])
        call = self._called(args, kwargs)
        if _UNUSUAL not in form and (sources := _sources(call.args, given)) is not None:
            if len(_usual_calls) >= _KEPT_CALLS:
                _usual_calls.clear()
            _usual_calls[form] = _Usual(sources, call.arity, call.attrs, call.type)
        return call

    def _called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        given = self._bind(args, kwargs)
        try:
            operands = self._operands(given)
            first = next(iter(flat_operands(operands.values())), None)
            attributes = {
                name: _converted(name, convert, given[name], first)
                for name, role, convert in self.parameters
                if role == "attribute"
            }
            attrs, type_ = self.resolve(operands, attributes)
        except Error as error:
            if not error.message.startswith(f"{self.name}: "):
                error.message = f"{self.name}: {error.message}"
            raise
        arity: Arity = tuple(
            ABSENT if value is None else len(value) if isinstance(value, tuple) else None
            for value in operands.values()
        )
        return Call(self, tuple(flat_operands(operands.values())), arity, attrs, type_)

    def resolve(self, operands: dict[str, Any], attributes: dict[str, Any]) -> tuple[Attrs, Type]:
        """The canonical attributes and the type of a call."""
        raise NotImplementedError

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if len(args) == len(self.parameters) and not kwargs:  # the common case, and far faster
            return {each.name: arg for each, arg in zip(self.parameters, args, strict=True)}
        try:
            return self.defaults | self.__signature__.bind(*args, **kwargs).arguments
        except TypeError as error:
            names = ", ".join(each.name for each in self.parameters)
            raise InvalidTypeError(f"{self.name}({names}): {error}") from None

    def _operands(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The operands as expressions. Plain numbers take the dtype of the tensors beside them."""
        found: dict[str, Any] = {}
        for name, role, _ in self.parameters:
            value = given[name]
            if role == "list":
                if isinstance(value, Expr) and isinstance(value.type, TupleType):
                    value = [field(value, index) for index in range(len(value.type.fields))]
                if not isinstance(value, tuple | list):
                    raise InvalidTypeError(f"{name} must be a list of tensors, not {value!r}")
                found[name] = tuple(_tensor(name, each) for each in value)
            elif role != "attribute":
                found[name] = None if value is None and role == "optional" else _tensor(name, value)
        values = flat_operands(found.values())
        if all(isinstance(value, Expr) for value in values):
            return found
        typed = partial(_typed, dtype=_dtype_for_numbers(values))
        return {name: map_operand(value, typed) for name, value in found.items()}


def _form_of(value: Any) -> Any:
    """All of an argument that a repeatable call depends on."""
    if isinstance(value, Expr):
        return value.type
    if (kind := type(value)) in _BY_VALUE:
        return kind, value
    if kind is float:
        return kind, value.hex()
    if kind in (tuple, list) and all(type(each) in (int, Poly) for each in value):
        return tuple, *value
    return _UNUSUAL


def _sources(operands: Sequence[Expr], given: Sequence[Any]) -> tuple[int | Constant, ...] | None:
    """Where each operand came from, if the tensors `given` are distinct operands, all of them."""
    tensors = {x: position for position, x in enumerate(given) if isinstance(x, Expr)}
    if sum(isinstance(x, Expr) for x in given) != len(tensors) or tensors.keys() - operands:
        return None
    numbers = {x: x for x in operands if isinstance(x, Constant)}
    found = tuple((numbers | tensors).get(x) for x in operands)
    return None if any(each is None for each in found) else found  # type: ignore[return-value]


def map_operand(operand: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(operand, tuple):
        return tuple(map(function, operand))
    return None if operand is None else function(operand)


def flat_operands(values: Any) -> list[Any]:
    groups = (value if isinstance(value, tuple) else (value,) for value in values)
    return [each for group in groups for each in group if each is not None]


def _converted(name: str, convert: Converter | None, value: Any, first: Expr | None) -> Any:
    try:
        return convert(value, first) if convert else hashable(value)
    except Error as error:
        error.message = f"{name}: {error.message}"
        raise


def _tensor(name: str, value: Any) -> Any:
    if isinstance(value, Expr) or type(value) in (bool, int, float, Poly):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value.item() if isinstance(value, np.float64) else const(value)
    raise InvalidTypeError(f"{name} must be a tensor or a number, not {value!r:.80}")


def _dtype_for_numbers(values: Sequence[Any]) -> str:
    dtypes = [value.dtype for value in values if isinstance(value, Expr)]
    numbers = [value for value in values if not isinstance(value, Expr)]
    for suits in (is_float, lambda dtype: dtype != "bool"):
        if (dtype := next(filter(suits, dtypes), None)) is not None:
            return dtype
    if all(isinstance(value, bool) for value in numbers):
        return "bool"
    return "float32" if any(isinstance(value, float) for value in numbers) else "int64"


def _typed(value: Any, dtype: str) -> Any:
    if isinstance(value, Poly):
        return _registry["dim_value"](value, dtype)
    return value if isinstance(value, Expr) else const(value, dtype)


def op_of(call: Call) -> Op:
    assert isinstance(call.op, Op)
    return call.op


def kind_of(node: Expr) -> Kind | None:
    return node.op.kind if isinstance(node, Call) and isinstance(node.op, Op) else None


def register_gradient(op_or_name: Op | str) -> Callable[[GradientRule], GradientRule]:
    """Decorate `rule(call, grad)` to make it the gradient of an op.

    The rule may read `call.args`, `call.attrs` and `call.result`, and returns one gradient or None
    for each argument.
    """
    op = find_op(op_or_name)

    def register(rule: GradientRule) -> GradientRule:
        op.gradient_rule = rule
        return rule

    return register


hooks.call_op = lambda name, *args: _registry[name](*args)
