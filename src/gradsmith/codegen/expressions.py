"""Indices, scalars and memory accesses as LLVM values, one lane or many."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gradsmith.codegen import math
from gradsmith.codegen.instructions import instruction
from gradsmith.codegen.text import TYPES, FunctionText, Value, literal, sequence, suffix, vector_of
from gradsmith.ir.dims import (
    Atom,
    Bounded,
    Counter,
    Dim,
    Extremum,
    Quotient,
    Symbol,
    split_linear,
    variables_of,
)
from gradsmith.ir.dims.polynomial import terms_of
from gradsmith.ir.dtypes import HALVES, is_subnormal, itemsize
from gradsmith.loops.scalars import (
    Apply,
    Buffer,
    Computed,
    Const,
    IndexValue,
    Load,
    Local,
    Scalar,
)
from gradsmith.target import Target

_SIZES = (Symbol, Bounded, Extremum, Quotient)  # atoms that change only by being named again
_WINS = {"max": "sgt", "min": "slt"}


class Emitted(Scalar):
    """`Emitted(value, dtype)`: a value already computed, for expansions to build on."""

    __slots__ = ("value",)
    value: Value

    def _fill(self, *fields: Any) -> None:
        self.value, dtype = fields
        self._over(dtype)


def _is_size(index: Dim) -> bool:
    return all(isinstance(x, _SIZES) for x in variables_of(index))


def stored_type(buffer: Buffer) -> str:
    return "i8" if buffer.dtype == "bool" else TYPES[buffer.dtype]


class Expressions:
    def __init__(self, text: FunctionText, target: Target, routines: dict[str, str]) -> None:
        self.text, self.target, self.routines = text, target, routines
        self.index_type = f"i{target.pointer_bits}"
        self.names: dict[Atom | Buffer, Value] = {}
        # Every launch of a step needs the same few.
        self.sizes: dict[Atom | tuple[Any, ...], Value] = {}
        self.lane: Counter | None = None
        self.mask: Value | None = None
        self.slots: dict[Local, str] = {}
        self.versions: defaultdict[Buffer | Local, int] = defaultdict(int)
        self.memo: dict[Scalar, Value] = {}
        self.has_subnormal = False  # among the constants
        self.is_cold = False  # whether the function is left unoptimized

    def name(self, atom: Atom, value: Value) -> None:
        if atom in self.names:
            self.sizes.clear()
        self.names[atom] = value

    def changed(self, *sources: Buffer | Local) -> None:
        """Note that reads from here on cannot reuse earlier ones."""
        for source in sources:
            self.versions[source] += 1
        self.memo = {}

    # Indices

    def _terms(self, index: Dim, type_: str) -> list[Value]:
        """The terms of `index`, those of outer scopes first so that partial sums hoist."""
        values = []
        for monomial, count in terms_of(index):
            atoms = (self.text.resize(self._atom(atom), type_) for atom in monomial)
            factors = sorted(atoms, key=lambda v: (v.lanes, v.level))
            if count != 1 or not factors:
                factors.insert(0, literal(count, type_))
            value = factors[0]
            for factor in factors[1:]:
                value = self.text.binary("mul", factor, value)
            values.append(value)
        return sorted(values, key=lambda v: (v.lanes, not v.name.startswith("%"), v.level))

    def index(self, index: Dim, type_: str = "") -> Value:
        type_ = type_ or self.index_type
        if (total := self.sizes.get((index, type_))) is not None:
            return total
        total, *rest = self._terms(index, type_) or [literal(0, type_)]
        for term in rest:
            total = self.text.binary("add", total, term)
        if total.level == 0 and _is_size(index):
            self.sizes[index, type_] = total
        return total

    def _atom(self, atom: Atom) -> Value:
        if atom in self.names:
            return self.names[atom]
        if atom in self.sizes:
            return self.sizes[atom]
        value = self._computed_atom(atom)
        if value.level == 0 and all(isinstance(x, _SIZES) for x in (atom, *atom.leaves)):
            self.sizes[atom] = value
        return value

    def _computed_atom(self, atom: Atom) -> Value:
        text = self.text
        if isinstance(atom, Computed):
            return text.resize(self.scalar(atom.value), self.index_type)
        if isinstance(atom, Extremum):
            a, b = self.index(atom.a), self.index(atom.b)
            if self.is_cold:  # LLVM's quick selector lacks the intrinsic, and falls back at a cost
                return text.select(text.binary(f"icmp {_WINS[atom.which]}", a, b), a, b)
            return text.intrinsic(f"s{atom.which}", a, b)
        assert isinstance(atom, Quotient), f"{atom.key} is not defined"
        top, bottom = self.index(atom.numerator), self.index(atom.divisor)
        if not isinstance(atom.divisor, int):  # this may be hoisted out of an empty loop
            bottom = text.intrinsic("smax", bottom, literal(1, self.index_type))
        if atom.nonnegative:
            return text.binary("udiv", top, bottom)
        sign = text.binary("ashr", top, literal(self.target.pointer_bits - 1, self.index_type))
        return text.binary("xor", text.binary("udiv", text.binary("xor", top, sign), bottom), sign)

    def _by_lane(self, index: Dim) -> tuple[Dim, Dim] | None:
        """The stride of `index` from lane to lane and its value in the first, if it is linear."""
        if self.lane is None or self.lane not in variables_of(index):
            return 0, index
        return split_linear(index, self.lane)

    def lanes_below(self, count: Dim, lanes: int) -> Value:
        """The mask of the lanes below `count`, compared in 32 bits."""
        if isinstance(count, int):
            return sequence((lane < count for lane in range(lanes)), "i1")
        bound = self.text.intrinsic("smin", self.index(count), literal(lanes, self.index_type))
        bound = self.text.intrinsic("smax", bound, literal(0, self.index_type))
        order = sequence(range(lanes), "i32")
        return self.text.binary("icmp slt", order, self.text.resize(bound, "i32"))

    def _nonnegative(self, index: Dim) -> Value:
        match self._by_lane(index):
            # A bound that falls between two vectors is the same for every lane, and needs no mask.
            case ((1 | -1) as step, first) if (
                self.lane and (first + (step < 0)) % self.lane.extent == 0
            ):
                index = first
            case (-1, first) if self.lane:
                return self.lanes_below(first + 1, int(self.lane.extent))
            case (1, first) if self.lane:
                below = self.lanes_below(-first, int(self.lane.extent))
                return self.text.binary("xor", below, literal(1, "i1"))
        return self.text.binary("icmp sge", self.index(index), literal(0, self.index_type))

    # Memory

    def address(self, buffer: Buffer, index: Dim) -> Value:
        pointer = self.names[buffer]
        if (known := self.sizes.get(key := (index, pointer, buffer.dtype))) is not None:
            return known
        terms = self._terms(index, self.index_type)
        while terms:
            offset = terms.pop(0)
            while terms and (terms[0].level, terms[0].lanes) == (offset.level, offset.lanes):
                offset = self.text.binary("add", offset, terms.pop(0))
            step = f"getelementptr {stored_type(buffer)}, {pointer}, {offset}"
            lanes = max(pointer.lanes, offset.lanes)
            pointer = self.text.compute(step, "ptr", lanes, pointer, offset)
        if pointer.level == 0 and _is_size(index):
            self.sizes[key] = pointer
        return pointer

    def _access(self, buffer: Buffer, index: Dim) -> tuple[Value, int]:
        """A pointer, or one for each lane unless they are contiguous, and the number of lanes."""
        match self._by_lane(index):
            case (1, first) if self.lane:
                return self.address(buffer, first), int(self.lane.extent)
        pointer = self.address(buffer, index)
        return pointer, pointer.lanes

    def _masked(self, verb: str, pointer: Value, element: str, lanes: int) -> tuple[str, Value]:
        verb = verb if pointer.lanes == 1 else {"load": "gather", "store": "scatter"}[verb]
        name = f"llvm.masked.{verb}.{suffix(element, lanes)}.{suffix('ptr', pointer.lanes)}"
        return name, self.mask or self.text.splat(literal(1, "i1"), lanes)

    def _load(self, node: Load) -> Value:
        text, buffer, element = self.text, node.buffer, stored_type(node.buffer)
        pointer, lanes = self._access(buffer, node.index)
        type_, align, used = vector_of(element, lanes), itemsize(buffer.dtype), [pointer]
        if lanes == 1 or (pointer.lanes == 1 and self.mask is None):
            line = f"load {type_}, {pointer}, align {align}"
        else:
            name, mask = self._masked("load", pointer, element, lanes)
            zero = Value("zeroinitializer", element, lanes)
            line = text.call_text(name, type_, pointer, literal(align, "i32"), mask, zero)
            used.append(mask)
        level, version = text.earliest_read(buffer), self.versions[buffer]
        value = text.compute(line, element, lanes, *used, level=level, version=version)
        if buffer.dtype in HALVES:
            bits = Emitted(text.resize(value, "i32", signed=False), "int32")
            return self.scalar(Apply(f"from_{buffer.dtype}", "float32", (bits,)))
        return text.binary("icmp ne", value, literal(0, "i8")) if buffer.dtype == "bool" else value

    def store(self, buffer: Buffer, index: Dim, scalar: Scalar) -> None:
        text, element = self.text, stored_type(buffer)
        if buffer.dtype in HALVES:
            scalar = Apply(f"to_{buffer.dtype}", "int32", (scalar,))
        value = self.scalar(scalar)
        if value.element != element:
            value = text.resize(value, element, signed=False)
        pointer, lanes = self._access(buffer, index)
        value, align = text.splat(value, lanes), itemsize(buffer.dtype)
        if lanes == 1 or (pointer.lanes == 1 and self.mask is None):
            text.line(f"store {value}, {pointer}, align {align}")
        else:
            name, mask = self._masked("store", pointer, element, lanes)
            if self.target.has_avx512 and pointer.lanes == 1 and element.startswith("i"):
                # LLVM 22 joins a truncation to a masked store and, where it can tell that one lane
                # is on, writes that lane at its old width, over its neighbours.
                mask = text.opaque_mask(mask)
            text.line(text.call_text(name, "void", value, pointer, literal(align, "i32"), mask))
        self.changed(buffer)

    def _slot(self, local: Local) -> str:
        if local not in self.slots:
            self.slots[local] = self.text.allocate(vector_of(TYPES[local.dtype], local.lanes))
        return self.slots[local]

    def assign(self, local: Local, value: Value) -> None:
        self.text.line(f"store {self.text.splat(value, local.lanes)}, ptr {self._slot(local)}")
        self.changed(local)

    # Scalars

    def scalar(self, node: Scalar) -> Value:
        value = self.memo.get(node)
        if value is None:
            value = self._scalar(node)
            self.memo[node] = value
        return value

    def _scalar(self, node: Scalar) -> Value:
        text = self.text
        if isinstance(node, Const):
            self.has_subnormal |= is_subnormal(node.value, node.dtype)
            return literal(node.value, TYPES[node.dtype])
        if isinstance(node, Emitted):
            return node.value
        if isinstance(node, Load):
            return self._load(node)
        if isinstance(node, IndexValue):
            return self.index(node.index, "i64")  # users' int64 arithmetic may outgrow an address
        if isinstance(node, Local):
            element = TYPES[node.dtype]
            line = f"load {vector_of(element, node.lanes)}, ptr {self._slot(node)}"
            level, version = text.earliest_read(node), self.versions[node]
            return text.compute(line, element, node.lanes, level=level, version=version)
        assert isinstance(node, Apply), node
        if node.op == "nonnegative" and isinstance(node.args[0], IndexValue):
            return self._nonnegative(node.args[0].index)
        if node.op == "guarded":
            return self._guarded(node)
        if node.op == "report":
            return self._report(*node.args)
        args = [self.scalar(arg) for arg in node.args]
        if node.op in math.ROUTINES:
            return self._routine(node, args)
        expansion = math.expand(node, self.target)
        if expansion is not None:
            return self.scalar(expansion)
        if node.op == "cast" and self.target.has_helium and args[0].lanes > 1:
            return self._fenced_cast(node, args[0])
        return instruction(text, node.op, node.args[-1].dtype, node.dtype, args)

    def _fenced_cast(self, node: Apply, x: Value) -> Value:
        """LLVM 22 joins a cast to a product by a power of two, and aborts on Helium's result."""

        def fenced(x: Value) -> Value:
            return self.text.intrinsic("arithmetic.fence", x) if x.element == "float" else x

        return fenced(instruction(self.text, "cast", node.args[0].dtype, node.dtype, [fenced(x)]))

    def _routine(self, node: Apply, args: list[Value]) -> Value:
        """Call a scalar routine for each lane."""
        text, element = self.text, TYPES[node.dtype]
        self.routines[node.op] = math.ROUTINES[node.op]
        args = text.together(*args)
        result = Value("poison", element, args[0].lanes)
        for lane in range(result.lanes):
            each = [text.extract(arg, lane) for arg in args] if result.lanes > 1 else args
            one = text.here(f"call {element} @{node.op}({', '.join(map(str, each))})", element)
            if result.lanes == 1:
                return one
            result = text.here(f"insertelement {result}, {one}, i32 {lane}", element, result.lanes)
        return result

    @contextmanager
    def _only_where(self, condition: Value, rarely: bool = False) -> Iterator[None]:
        text, outer, memo = self.text, self.mask, self.memo
        self.memo = dict(memo)
        if condition.lanes > 1:
            self.mask = text.binary("and", condition, outer) if outer else condition
            bits = f"i{condition.lanes}"
            packed = text.compute(f"bitcast {self.mask} to {bits}", bits, 1, self.mask)
            condition = text.binary("icmp ne", packed, literal(0, bits))
        with text.branch(condition, rarely=rarely):
            yield
        self.mask, self.memo = outer, memo

    def _report(self, ok: Scalar, matters: Scalar, flag: Scalar) -> Value:
        assert isinstance(flag, Load)
        text, value = self.text, self.scalar(ok)
        with (
            self._only_where(text.binary("xor", value, literal(1, "i1")), rarely=True),
            self._only_where(self.scalar(matters)),
        ):
            # Several threads may store at once, and all of them store the same.
            text.line(f"store volatile i8 1, {self.address(flag.buffer, flag.index)}")
        return value

    def _guarded(self, node: Apply) -> Value:
        text = self.text
        condition = self.scalar(node.args[0])
        sides = []
        for side, wanted in zip(node.args[1:], (True, False), strict=True):
            if isinstance(side, Const) or side in self.memo:
                sides.append(self.scalar(side))
                continue
            taken = condition if wanted else text.binary("xor", condition, literal(1, "i1"))
            with self._only_where(taken):
                value = self.scalar(side)
                slot = text.allocate(value.type)
                text.line(f"store {value}, ptr {slot}")
            # Where the side was skipped this is undefined, and the select does not take it.
            sides.append(text.here(f"load {value.type}, ptr {slot}", value.element, value.lanes))
        return text.select(condition, *sides)
