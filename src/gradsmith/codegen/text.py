"""Writing one LLVM function as text, in nested scopes.

An instruction goes into the outermost scope that has its operands, and is written once there. That
is all the hoisting and sharing that kernels need, so LLVM can run with very few passes.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from gradsmith.ir.dims.polynomial import CACHE_SIZE

TYPES = {
    "float32": "float", "float64": "double", "float16": "i16", "bfloat16": "i16", "bool": "i1",
    "uint8": "i8", "int8": "i8", "int32": "i32", "int64": "i64",
}  # fmt: skip
_SUFFIXES = {"float": "f32", "double": "f64", "half": "f16", "ptr": "p0"}


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix(element: str, lanes: int) -> str:
    """How an intrinsic's name spells a type."""
    return ("" if lanes == 1 else f"v{lanes}") + _SUFFIXES.get(element, element)


class Value(NamedTuple):
    name: str
    element: str
    lanes: int = 1
    level: int = 0  # the depth of the scope that it was computed in

    @property
    def type(self) -> str:
        return vector_of(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.element if self.lanes == 1 else self.type} {self.name}"


def literal(value: Any, element: str) -> Value:
    if element in ("float", "double"):
        return Value(f"0x{struct.pack('>d', value).hex()}", element)
    return _integer(int(value), element)


@lru_cache(CACHE_SIZE)
def _integer(value: int, element: str) -> Value:
    bits = int(element[1:])
    wrapped = (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
    return Value(str(wrapped if bits > 1 else value), element)


def sequence(values: Any, element: str) -> Value:
    """A constant vector."""
    items = [str(literal(value, element)) for value in values]
    return Value(f"<{', '.join(items)}>", element, len(items))


@dataclass
class Scope:
    written: Set[Any] = frozenset()  # what changes inside, so that reads of it must stay inside
    conditional: bool = False  # it may not run, so no load may leave it
    lines: list[str] = field(default_factory=list)
    known: dict[Any, Value] = field(default_factory=dict)


class FunctionText:
    def __init__(self, declarations: dict[str, str]) -> None:
        self.declarations = declarations
        self.allocations: list[str] = []
        self.scopes = [Scope(conditional=True)]
        self.numbers = itertools.count()

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    def fresh(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self.numbers)}"

    def line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    def compute(
        self,
        text: str,
        element: str,
        lanes: int,
        *operands: Value,
        level: int = 0,
        version: int = 0,
    ) -> Value:
        """The result of a pure instruction. `version` tells apart reads with writes between."""
        for operand in operands:
            level = max(level, operand.level)
        scope = self.scopes[level]
        value = scope.known.get((text, version))
        if value is None:
            value = scope.known[text, version] = Value(f"%{self.fresh()}", element, lanes, level)
            scope.lines.append(f"{value.name} = {text}")
        return value

    def here(self, text: str, element: str, lanes: int = 1) -> Value:
        """The result of an instruction that must run at this very point."""
        value = Value(f"%{self.fresh()}", element, lanes, self.depth)
        self.line(f"{value.name} = {text}")
        return value

    def earliest_read(self, source: Any) -> int:
        """The outermost level at which `source` can be read for the current scope."""
        levels = range(self.depth, -1, -1)
        return next(
            n for n in levels if self.scopes[n].conditional or source in self.scopes[n].written
        )

    def allocate(self, type_: str) -> str:
        name = f"%{self.fresh('slot')}"
        self.allocations.append(f"{name} = alloca {type_}")
        return name

    @contextmanager
    def scope(self, written: Set[Any] = frozenset(), conditional: bool = False) -> Iterator[None]:
        self.scopes.append(Scope(written, conditional))
        yield
        lines = self.scopes.pop().lines
        self.scopes[-1].lines += lines

    @contextmanager
    def branch(self, condition: Value, rarely: bool = False) -> Iterator[None]:
        """What is written inside runs only if `condition` holds. If `rarely`, it lies aside."""
        weights = ', !prof !{!"branch_weights", i32 1, i32 100000}' if rarely else ""
        taken, after = self.fresh("then"), self.fresh("after")
        with self.scope(conditional=True):
            self.line(f"br {condition}, label %{taken}, label %{after}{weights}")
            self.line(f"{taken}:")
            yield
            self.line(f"br label %{after}")
            self.line(f"{after}:")

    def binary(self, opcode: str, a: Value, b: Value) -> Value:
        if a.lanes != b.lanes:
            a, b = self.together(a, b)
        element = "i1" if "cmp" in opcode else a.element
        return self.compute(f"{opcode} {a}, {b.name}", element, a.lanes, a, b)

    def convert(self, opcode: str, x: Value, element: str) -> Value:
        return self.compute(f"{opcode} {x} to {vector_of(element, x.lanes)}", element, x.lanes, x)

    def resize(self, x: Value, element: str, signed: bool = True) -> Value:
        """An integer in another width."""
        if x.element == element:
            return x
        before, after = int(x.element[1:]), int(element[1:])
        return self.convert("trunc" if after < before else "sext" if signed else "zext", x, element)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        lanes = max(condition.lanes, a.lanes, b.lanes)
        a, b = self.splat(a, lanes), self.splat(b, lanes)
        return self.compute(f"select {condition}, {a}, {b}", a.element, lanes, condition, a, b)

    def shuffle(self, a: Value, b: Value, picks: Any) -> Value:
        order = sequence(picks, "i32")
        return self.compute(f"shufflevector {a}, {b}, {order}", a.element, order.lanes, a, b)

    def extract(self, x: Value, lane: int) -> Value:
        return self.compute(f"extractelement {x}, i32 {lane}", x.element, 1, x)

    def splat(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        assert x.lanes == 1, "a vector cannot change its number of lanes"
        if not x.name.startswith("%"):
            return Value(f"splat ({x})", x.element, lanes)
        empty = Value("poison", x.element, lanes)
        first = self.compute(f"insertelement {empty}, {x}, i32 0", x.element, lanes, x)
        return self.shuffle(first, empty, [0] * lanes)

    def opaque_mask(self, mask: Value) -> Value:
        """The same mask, of which LLVM knows nothing."""
        bits = f"i{mask.lanes}"
        word = self.resize(self.compute(f"bitcast {mask} to {bits}", bits, 1, mask), "i64", False)
        word = self.resize(self.compute(f'call i64 asm "", "=r,0"({word})', "i64", 1, word), bits)
        return self.compute(f"bitcast {word} to {mask.type}", "i1", mask.lanes, word)

    def together(self, *values: Value) -> list[Value]:
        lanes = max(value.lanes for value in values)
        return [self.splat(value, lanes) for value in values]

    def call_text(self, name: str, result: str, *args: Value) -> str:
        """A call of an intrinsic, which this declares."""
        self.declarations[name] = f"declare {result} @{name}({', '.join(a.type for a in args)})"
        return f"call {result} @{name}({', '.join(map(str, args))})"

    def intrinsic(self, name: str, *args: Value) -> Value:
        """A pure intrinsic whose operands and result are of one type."""
        first, *_ = together = self.together(*args)
        full = f"llvm.{name}.{suffix(first.element, first.lanes)}"
        text = self.call_text(full, first.type, *together)
        return self.compute(text, first.element, first.lanes, *together)

    def finish(self) -> str:
        return "\n".join(["start:", *self.allocations, *self.scopes[0].lines])
