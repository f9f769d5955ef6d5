"""Scalar expressions: what a kernel computes for one element.

They are interned, so equal expressions are one object and common subexpressions are shared for
free. Indices are the polynomials of `ir.dims`. No scalar has a half-precision dtype: a load widens
and a store rounds.
"""

from __future__ import annotations

import itertools
import operator
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from gradsmith.ir.dims import (
    Atom,
    Counter,
    Dim,
    Poly,
    provably_nonnegative,
    substitute,
    variables_of,
)
from gradsmith.ir.dims.polynomial import CACHE_SIZE, Interned
from gradsmith.ir.dtypes import compute_dtype, is_float
from gradsmith.loops.opcodes import OPCODES

Index: TypeAlias = tuple[Dim, ...]

_COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
_POLYNOMIAL = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_serials = itertools.count()


class Buffer(Interned):
    """`Buffer(name, dtype)`: a pointer to elements, known within a kernel by its name."""

    __slots__ = ("dtype", "name")
    name: str
    dtype: str

    def _fill(self, *fields: Any) -> None:
        self.name, self.dtype = fields

    def __getitem__(self, offset: Dim) -> Load:
        return Load(self, offset)

    def __repr__(self) -> str:
        return self.name


def _binary(op: str, reflected: bool = False) -> Callable[[Scalar, Scalar | float], Scalar]:
    def method(self: Scalar, other: Scalar | float) -> Scalar:
        return apply(op, other, self) if reflected else apply(op, self, other)

    return method


class Scalar(Interned):
    """Operators build expressions; a Python number takes the dtype of the other operand."""

    __slots__ = ("args", "children", "dtype", "height", "variables")
    args: tuple[Scalar, ...]
    children: tuple[Scalar, ...]  # its `args`, or the scalars inside its index
    dtype: str
    height: int  # the longest line of operations under it, which is how deep its readers recurse
    variables: frozenset[Atom]  # every atom that the value depends on

    def _over(self, dtype: str, args: tuple[Scalar, ...] = (), index: Dim = 0) -> None:
        self.dtype, self.args = dtype, args
        variables, height = variables_of(index), 0
        self.children = _computed_in(index) if variables else args
        for arg in args:  # sharing a set where one will do, since these are most of the memory
            if not arg.variables <= variables:
                covers = arg.variables >= variables
                variables = arg.variables if covers else variables | arg.variables
        for child in self.children:
            height = max(height, child.height)
        self.variables, self.height = variables, height + 1

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("sar")
    __lt__, __gt__ = _binary("lt"), _binary("lt", reflected=True)
    __le__, __ge__ = _binary("le"), _binary("le", reflected=True)
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __invert__(self) -> Scalar:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a scalar expression has no truth value; use select")


class Const(Scalar):
    """Make one with `number`."""

    __slots__ = ("value",)
    value: Any

    def _fill(self, *fields: Any) -> None:
        spelled, dtype = fields  # floats by their hex text, which keeps -0.0 and NaN apart
        self.value = float.fromhex(spelled) if isinstance(spelled, str) else spelled
        self._over(dtype)


class IndexValue(Scalar):
    """`IndexValue(index)`: an index as an int64."""

    __slots__ = ("index",)
    index: Dim

    def _fill(self, *fields: Any) -> None:
        (self.index,) = fields
        self._over("int64", index=self.index)


class Load(Scalar):
    """`Load(buffer, index)`: the element at a flat offset."""

    __slots__ = ("buffer", "index")
    buffer: Buffer
    index: Dim

    def _fill(self, *fields: Any) -> None:
        self.buffer, self.index = fields
        self._over(compute_dtype(self.buffer.dtype), index=self.index)


class Local(Scalar):
    """`Local(name, dtype, lanes)`: an assignable register, with a value for each lane."""

    __slots__ = ("lanes", "name")
    name: str
    lanes: int

    def _fill(self, *fields: Any) -> None:
        self.name, dtype, self.lanes = fields
        # An index computed from a register must not look the same in every lane.
        self._over(dtype, index=lane_counter(self.lanes).dim if self.lanes > 1 else 0)


def lane_counter(lanes: int) -> Counter:
    return Counter("lane", lanes)


class Apply(Scalar):
    """`Apply(op, dtype, args)`. Make one with `apply`, `select`, `cast` or `guarded`."""

    __slots__ = ("op",)
    op: str  # a key of `OPCODES`

    def _fill(self, *fields: Any) -> None:
        self.op, dtype, args = fields
        assert len(args) == OPCODES[self.op].arity, self.op
        self._over(dtype, args)


class Computed(Atom):
    """`Computed(value)`: an int64 scalar, at least zero, used as an index. See `as_index`."""

    __slots__ = ("value",)
    value: Scalar

    def _fill(self, *fields: Any) -> None:
        (self.value,) = fields
        self.leaves, self.nonnegative = self.value.variables, True
        longest = max((len(atom.key) for atom in self.leaves), default=0)
        self.key = f"@{next(_serials):0{longest + 12}}"

    def rebuild(self, values: Mapping[Atom, Dim]) -> Dim:
        return as_index(Rewriter(values)(self.value))


@lru_cache(CACHE_SIZE)
def _computed_in(index: Dim) -> tuple[Scalar, ...]:
    computed = [atom for atom in variables_of(index) if isinstance(atom, Computed)]
    return tuple(atom.value for atom in sorted(computed, key=lambda atom: atom.key))


def number(value: Any, dtype: str) -> Const:
    dtype = compute_dtype(dtype)
    if not is_float(dtype):
        return Const(bool(value) if dtype == "bool" else int(value), dtype)
    value = float(value)
    if dtype == "float32":
        try:
            (value,) = struct.unpack("f", struct.pack("f", value))
        except OverflowError:
            value *= float("inf")
    return Const(value.hex(), dtype)


TRUE, FALSE = number(True, "bool"), number(False, "bool")


def index_value(index: Dim) -> Scalar:
    return IndexValue(index) if isinstance(index, Poly) else number(index, "int64")


def known_index(value: Scalar) -> Dim | None:
    """An integer scalar as a polynomial, if it depends on no data."""
    if isinstance(value, Const):
        return int(value.value)
    return value.index if isinstance(value, IndexValue) else None


def as_index(value: Scalar) -> Dim:
    """An int64 scalar that is at least zero, as an index."""
    known = known_index(value)
    return Computed(value).dim if known is None else known


def _alike(operands: Iterable[Scalar | float]) -> tuple[Scalar, ...]:
    operands = tuple(operands)
    dtype = next(each.dtype for each in operands if isinstance(each, Scalar))
    args = tuple(each if isinstance(each, Scalar) else number(each, dtype) for each in operands)
    assert all(arg.dtype == dtype for arg in args), [arg.dtype for arg in args]
    return args


def apply(op: str, *operands: Scalar | float) -> Scalar:
    """`op` on operands of one dtype."""
    args = _alike(operands)
    if op == "and" and args[0].dtype == "bool":
        for fixed, other in (args, args[::-1]):
            if isinstance(fixed, Const):
                return other if fixed.value else fixed
    if op in _POLYNOMIAL and args[0].dtype == "int64":
        a, b = map(known_index, args)
        if isinstance(a, Poly | int) and isinstance(b, Poly | int) and Poly in (type(a), type(b)):
            return index_value(_POLYNOMIAL[op](a, b))  # stays open to stride analysis
    return Apply(op, "bool" if op in _COMPARISONS else args[0].dtype, args)


def select(condition: Scalar, a: Scalar | float, b: Scalar | float, op: str = "select") -> Scalar:
    a, b = _alike((a, b))
    if isinstance(condition, Const) or a is b:
        return b if condition is FALSE else a
    return Apply(op, a.dtype, (condition, a, b))


def guarded(condition: Scalar, a: Scalar | float, b: Scalar | float) -> Scalar:
    """`select`, except that the loads of the side not taken do not happen."""
    return select(condition, a, b, "guarded")


def reported(ok: Scalar, matters: Scalar, flag: Buffer) -> Scalar:
    """`ok`. Only where it is false is `matters` evaluated, and where that holds `flag` is set."""
    return Apply("report", "bool", (ok, matters, flag[0]))


def cast(x: Scalar, dtype: str) -> Scalar:
    """`x` as a `dtype`. Floats become integers as in `ir.dtypes.truncated`."""
    wide = compute_dtype(dtype)
    converted = x if x.dtype == wide else Apply("cast", wide, (x,))
    return converted if wide == dtype else apply(f"round_{dtype}", converted)


def bitcast(x: Scalar, dtype: str) -> Scalar:
    return Apply("bitcast", dtype, (x,))


def nonnegative(index: Dim) -> Scalar:
    """The condition `index >= 0`, as a constant where ranges decide it."""
    if provably_nonnegative(index):
        return TRUE
    if provably_nonnegative(-index - 1):
        return FALSE
    return Apply("nonnegative", "bool", (IndexValue(index),))


def within(index: Dim, extent: Dim) -> Scalar:
    return nonnegative(index) & nonnegative(extent - 1 - index)


def walk(roots: Iterable[Scalar]) -> Iterator[Scalar]:
    """Every distinct node under `roots`, in an order that depends only on their structure."""
    seen: set[Scalar] = set()
    pending = list(roots)[::-1]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending += node.children[::-1]


@lru_cache(256)
def loads_of(*roots: Scalar) -> tuple[Load, ...]:
    return tuple(node for node in walk(roots) if isinstance(node, Load))


class Rewriter:
    """Substitutes `values` for atoms in scalars, then passes every load through `on_load`."""

    def __init__(
        self,
        values: Mapping[Atom, Dim] | None = None,
        on_load: Callable[[Load], Scalar] | None = None,
    ) -> None:
        self.values = dict(values or {})
        self.on_load = on_load
        self.images: dict[Scalar, Scalar] = {}

    def index(self, index: Dim) -> Dim:
        if self.on_load and _computed_in(index):
            for atom in variables_of(index):
                if isinstance(atom, Computed) and atom not in self.values:
                    self.values[atom] = as_index(self(atom.value))
        return substitute(index, self.values)

    def __call__(self, node: Scalar) -> Scalar:
        if not self.on_load and node.variables.isdisjoint(self.values):
            return node
        image = self.images.get(node)
        if image is None:
            image = self.images[node] = self._rebuild(node)
        return image

    def _rebuild(self, node: Scalar) -> Scalar:
        if isinstance(node, Load):
            load = Load(node.buffer, self.index(node.index))
            return self.on_load(load) if self.on_load else load
        if isinstance(node, IndexValue):
            return index_value(self.index(node.index))
        if not isinstance(node, Apply):
            return node
        if node.op == "nonnegative" and isinstance(node.args[0], IndexValue):
            return nonnegative(self.index(node.args[0].index))
        args = tuple(map(self, node.args))
        if args == node.args:
            return node
        if node.op in ("select", "guarded"):
            return select(args[0], args[1], args[2], node.op)
        return apply("and", *args) if node.op == "and" else Apply(node.op, node.dtype, args)
