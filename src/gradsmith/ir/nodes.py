"""Expressions. They are immutable, typed when they are made, and hashed by identity.

Calls nest freely, so an expression is a graph. A `Function` holds one in A-normal form.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from numbers import Number
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gradsmith.errors import InvalidTypeError, InvalidValueError, OutOfRangeError
from gradsmith.ir import hooks
from gradsmith.ir.attrs import Attrs
from gradsmith.ir.dims import Atom, Dim, Poly
from gradsmith.ir.dtypes import as_dtype, is_float, numpy_dtype
from gradsmith.ir.origin import NOWHERE, Origin, current_origin
from gradsmith.ir.types import Shape, TensorType, TupleType, Type, as_type, substitute_type

Array: TypeAlias = NDArray[Any]

_recorded: ContextVar[set[Expr] | None] = ContextVar("recorded", default=None)


@contextmanager
def recording_calls(made: set[Expr]) -> Iterator[None]:
    """Add to `made` the calls that are made inside. That tells a loop's body from what it reads."""
    token = _recorded.set(made)
    try:
        yield
    finally:
        _recorded.reset(token)


_KEPT_NUMBERS = 256


def _operator(name: str, reflected: bool = False) -> Any:
    def method(self: Expr, other: Any) -> Any:
        if isinstance(other, bool):  # `x * (y is not z)` would silently be `x * 1`
            raise InvalidTypeError(
                f"{name} of {self!r} and the Python value {other}",
                hint="for a mask, compare tensors with == or !=, and join masks with &, | and ~",
            )
        return hooks.call_op(name, other, self) if reflected else hooks.call_op(name, self, other)

    return method


class _Binary(Protocol):
    def __call__(self, other: Any, /) -> Expr: ...


class Expr:
    """A value in a graph. `args` are the expressions that it is computed from."""

    __slots__ = ("args", "origin", "type")
    __array_ufunc__ = None  # so that `array * expr` comes to `__rmul__`
    args: tuple[Expr, ...]
    origin: Origin
    type: Type

    def with_args(self, args: Sequence[Expr]) -> Expr:
        """The same computation on other arguments."""
        return self

    @property
    def struct_info(self) -> Type:
        return self.type

    @property
    def tensor_type(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise InvalidTypeError(f"expected a tensor, but {self!r} is the tuple {self.type}")
        return self.type

    @property
    def shape(self) -> Shape:
        return (self.type if type(self.type) is TensorType else self.tensor_type).shape

    @property
    def dtype(self) -> str:
        return (self.type if type(self.type) is TensorType else self.tensor_type).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def astype(self, dtype: Any) -> Expr:
        converted: Expr = hooks.call_op("astype", self, dtype)
        return converted

    def __neg__(self) -> Expr:
        negated: Expr = hooks.call_op("negative", self)
        return negated

    def __invert__(self) -> Expr:
        inverted: Expr = hooks.call_op("logical_not", self)
        return inverted

    def __eq__(self, other: object) -> Any:
        return _Equal(self, other) if isinstance(other, Expr) else _mask("equal", self, other)

    def __ne__(self, other: object) -> Any:
        if isinstance(other, Expr):
            return _NotEqual(self, other)
        return _mask("not_equal", self, other)

    __hash__ = object.__hash__  # no two nodes hash alike, so sets and dicts never call `__eq__`

    def __getitem__(self, index: int) -> Expr:
        return TupleItem(self, index)

    def __iter__(self) -> Iterator[Expr]:
        if not isinstance(self.type, TupleType):
            raise InvalidTypeError(f"cannot unpack {self!r}, which is the tensor {self.type}")
        return (self[index] for index in range(len(self.type.fields)))

    def __bool__(self) -> bool:
        raise InvalidTypeError(
            f"{self!r} has no truth value until the graph runs", hint="choose with `where`"
        )

    __add__: _Binary = _operator("add")
    __radd__: _Binary = _operator("add", reflected=True)
    __sub__: _Binary = _operator("subtract")
    __rsub__: _Binary = _operator("subtract", reflected=True)
    __mul__: _Binary = _operator("multiply")
    __rmul__: _Binary = _operator("multiply", reflected=True)
    __truediv__: _Binary = _operator("divide")
    __rtruediv__: _Binary = _operator("divide", reflected=True)
    __floordiv__: _Binary = _operator("floor_divide")
    __rfloordiv__: _Binary = _operator("floor_divide", reflected=True)
    __mod__: _Binary = _operator("mod")
    __rmod__: _Binary = _operator("mod", reflected=True)
    __pow__: _Binary = _operator("power")
    __rpow__: _Binary = _operator("power", reflected=True)
    __matmul__: _Binary = _operator("matmul")
    __rmatmul__: _Binary = _operator("matmul", reflected=True)
    __lt__: _Binary = _operator("less")
    __le__: _Binary = _operator("less_equal")
    __gt__: _Binary = _operator("greater")
    __ge__: _Binary = _operator("greater_equal")
    __and__: _Binary = _operator("logical_and")
    __or__: _Binary = _operator("logical_or")
    __xor__: _Binary = _operator("logical_xor")


def _mask(name: str, x: Expr, other: object) -> Any:
    """The comparison `name` of elements, unless `other` holds no numbers, as None or text."""
    holds_numbers = isinstance(other, Number | Poly | list | tuple) or hasattr(other, "__array__")
    return hooks.call_op(name, x, other) if holds_numbers else NotImplemented


class Var(Expr):
    """A parameter, or the name of a binding. Two variables may share a name."""

    __slots__ = ("name_hint",)

    def __init__(self, name: str, type: Any) -> None:
        if not isinstance(name, str):
            raise InvalidTypeError(f"a variable's name is a string, not {name!r}")
        self.name_hint = name
        self.args, self.origin, self.type = (), NOWHERE, as_type(type)

    def __repr__(self) -> str:
        return self.name_hint


class Constant(Expr):
    __slots__ = ("data",)

    def __init__(self, data: Array) -> None:
        self.args, self.origin, self.type = (), NOWHERE, TensorType(data.shape, data.dtype)
        self.data = np.array(data, numpy_dtype(self.dtype), order="C")
        self.data.flags.writeable = False

    def __repr__(self) -> str:
        return f"const({self.data if self.data.ndim == 0 else self.type})"


def const(value: Any, dtype: Any = None) -> Constant:
    """A constant tensor. Python floats default to float32 and Python integers to int32."""
    if type(value) not in (bool, int, float) or not isinstance(dtype, str | None):
        return _new_constant(value, dtype)
    return copied(_number(value, repr(value), dtype))


def copied(known: Constant) -> Constant:
    """Another node with the same data."""
    node = object.__new__(Constant)
    node.args, node.origin, node.type, node.data = (), NOWHERE, known.type, known.data
    return node


@lru_cache(_KEPT_NUMBERS)
def _number(value: float, spelled: str, dtype: str | None) -> Constant:
    """Layers repeat their numbers. `spelled` tells 1 from 1.0, and 0.0 from -0.0."""
    return _new_constant(value, dtype)


def _new_constant(value: Any, dtype: Any) -> Constant:
    try:
        data = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidValueError(f"cannot make a constant of this value: {error}") from None
    if data.dtype.kind not in "biuf" and data.dtype.name != "bfloat16":
        raise InvalidTypeError(f"a constant holds numbers of at most 64 bits, not {value!r:.80}")
    if dtype is None and not hasattr(value, "dtype"):
        dtype = {"f": "float32", "i": "int32"}.get(data.dtype.kind)
    name = as_dtype(data.dtype if dtype is None else dtype)
    with np.errstate(all="ignore"):
        converted = data.astype(numpy_dtype(name))
    if not is_float(name) and not np.array_equal(converted, data):
        raise InvalidValueError(f"{name} cannot hold {value!r:.80}")
    return Constant(converted)


class Tuple(Expr):
    __slots__ = ()

    def __init__(self, fields: Iterable[Any]) -> None:
        self.args = tuple(as_expr(field) for field in fields)
        self.origin, self.type = current_origin(), TupleType(arg.type for arg in self.args)

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return Tuple(args)

    def __repr__(self) -> str:
        return f"a tuple of {len(self.args)}"


class TupleItem(Expr):
    __slots__ = ("index",)

    def __init__(self, source: Expr, index: int) -> None:
        if not isinstance(source.type, TupleType) or not isinstance(index, int | np.integer):
            raise InvalidTypeError(
                f"cannot index {source!r}, of type {source.type}, with {index!r}",
                hint="only tuples are indexed, by integers; for tensors use take or strided_slice",
            )
        fields = source.type.fields
        if not -len(fields) <= index < len(fields):
            raise OutOfRangeError(f"{source!r} has {len(fields)} fields, so no field {index}")
        self.index = int(index) % len(fields)
        self.args, self.origin, self.type = (source,), current_origin(), fields[index]

    def with_args(self, args: Sequence[Expr]) -> Expr:
        (source,) = args
        return source.args[self.index] if isinstance(source, Tuple) else source[self.index]

    def __repr__(self) -> str:
        return f"field {self.index} of a tuple"


class Invoke(Expr):
    """A call of the function named `callee` in the same module."""

    __slots__ = ("callee",)

    def __init__(self, callee: str, args: Sequence[Expr], type: Type) -> None:
        self.callee = callee
        self.args, self.origin, self.type = tuple(args), current_origin(), type

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return Invoke(self.callee, args, self.type)

    def __repr__(self) -> str:
        return f"{self.callee}(...)"


# How a call's flat `args` fill the op's operand parameters, one entry for each parameter:
# None for one tensor, else the length of a list. An optional operand left out has ABSENT.
Arity: TypeAlias = tuple[int | None, ...]
ABSENT = -1


class Operator(Protocol):
    """What the IR needs of an op. The `ops` package defines the rest."""

    name: str
    operand_names: tuple[str, ...]

    def __call__(self, *args: Any, **kwargs: Any) -> Expr: ...


class Call(Expr):
    """An op applied to tensors. Make one by calling the op."""

    __slots__ = ("arity", "attrs", "op")
    __match_args__ = ("op", "args")

    def __init__(
        self, op: Operator, args: tuple[Expr, ...], arity: Arity, attrs: Attrs, type: Type
    ) -> None:
        self.op, self.arity, self.attrs = op, arity, attrs
        self.args, self.origin, self.type = args, current_origin(), type
        if (made := _recorded.get()) is not None:
            made.add(self)

    @property
    def result(self) -> Expr:
        """The call's value, for gradient rules."""
        return self

    def operands(self, args: Sequence[Any] | None = None) -> dict[str, Any]:
        """`args` (by default the call's own) by the names of the op's parameters."""
        flat = iter(self.args if args is None else args)
        if self.arity.count(None) == len(self.arity):
            return dict(zip(self.op.operand_names, flat, strict=False))
        named: dict[str, Any] = {}
        for name, count in zip(self.op.operand_names, self.arity, strict=True):
            if count is None:
                named[name] = next(flat)
            else:
                named[name] = None if count == ABSENT else tuple(next(flat) for _ in range(count))
        return named

    def with_args(self, args: Sequence[Expr]) -> Expr:
        if [arg.type for arg in args] == [arg.type for arg in self.args]:
            return Call(self.op, tuple(args), self.arity, self.attrs, self.type)
        return self.op(**self.operands(args), **self.attrs)

    def __repr__(self) -> str:
        return f"{self.op.name}(...)"


class _Comparison(Call):
    """`a == b` or `a != b` of two nodes, which becomes a plain call once it is used as a tensor.

    Until then its truth value compares the nodes themselves. Lists and tuples ask for that when
    they are searched or compared, and for nodes of any two types.
    """

    __slots__ = ()
    op_name: ClassVar[str]

    def __init__(self, a: Expr, b: Expr) -> None:
        self.args = (a, b)
        if (made := _recorded.get()) is not None:
            made.add(self)

    def __getattr__(self, name: str) -> Any:
        fields = (*Expr.__slots__, *Call.__slots__)
        if name not in fields:
            raise AttributeError(f"a comparison has no attribute {name!r}")
        call = hooks.call_op(self.op_name, *self.args)
        for field in fields:
            setattr(self, field, getattr(call, field))
        self.__class__ = type(call)
        return getattr(call, name)


class _Equal(_Comparison):
    __slots__ = ()
    op_name = "equal"

    def __bool__(self) -> bool:
        return self.args[0] is self.args[1]


class _NotEqual(_Comparison):
    __slots__ = ()
    op_name = "not_equal"

    def __bool__(self) -> bool:
        return self.args[0] is not self.args[1]


def resize(node: Expr, args: Sequence[Expr], sizes: Mapping[Atom, Dim]) -> Expr:
    """`node` on other arguments, with `sizes` in place of its symbolic dimensions."""
    if isinstance(node, Call):
        return node.op(**node.operands(args), **node.attrs.substitute(sizes))
    if isinstance(node, Invoke):
        return Invoke(node.callee, args, substitute_type(node.type, sizes))
    return node.with_args(args)


def as_expr(value: Any) -> Expr:
    """`value` as an expression: a sequence is a tuple, and an array or a number a constant."""
    if isinstance(value, Expr):
        return value
    return Tuple(value) if isinstance(value, tuple | list) else const(value)
