"""The loop IR as text that reads like Python: for dumps, and for loop functions in scripts."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from gradsmith.ir.dims import Atom, Dim, Extremum, Quotient
from gradsmith.ir.dims.polynomial import render, terms_of
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.identifiers import Identifiers
from gradsmith.loops import statements as loops
from gradsmith.loops.opcodes import OPCODES
from gradsmith.loops.scalars import (
    Apply,
    Buffer,
    Computed,
    Const,
    IndexValue,
    Load,
    Local,
    Scalar,
    number,
    walk,
)
from gradsmith.loops.statements import Body, LoopFunction, Pointer, Statement

RESERVED = ("I", "R", "T", "Module", "cls", "float", "min", "max", "range")

# How tightly each form binds, as in Python.
_CONDITIONAL, _COMPARISON, _UNARY, _ATOM = 0, 1, 8, 9
_TIGHTNESS = {"|": 2, "^": 3, "&": 4, "<<": 5, ">>": 5, "+": 6, "-": 6, "*": 7, "/": 7}


def indented(lines: Iterable[str]) -> list[str]:
    return [line and f"    {line}" for line in lines]


def to_text(*functions: LoopFunction) -> str:
    """`functions`, and after them every function that they call or launch."""
    titles = Identifiers()
    names = {function: titles.fresh(function.name) for function in dict.fromkeys(functions)}
    pending, texts = collections.deque(names), []
    while pending:
        function = pending.popleft()
        for each in loops.nested(function.body):
            if isinstance(each, loops.CallFunction | loops.Launch) and each.function not in names:
                names[each.function] = titles.fresh(each.function.name)
                pending.append(each.function)
        printer = _DumpPrinter(names)
        params = ", ".join(
            printer.name(each) + (f": {each.dtype}[]" if isinstance(each, Buffer) else "")
            for each in function.params
        )
        lines = [f"def {names[function]}({params}):", *printer.suite(function.body)]
        texts.append("\n".join(lines) + "\n")
    return "\n".join(texts)


class LoopPrinter:
    """Prints loops, conditions, stores and assignments, giving each thing an identifier."""

    def __init__(self) -> None:
        self.identifiers = Identifiers(RESERVED)
        self.names: dict[Hashable, str] = {}

    def fresh(self, thing: Atom | Buffer | Local) -> str:
        return self.identifiers.fresh(getattr(thing, "name", "index"))

    def name(self, thing: Atom | Buffer | Local) -> str:
        if thing not in self.names:
            self.names[thing] = self.fresh(thing)
        return self.names[thing]

    def index(self, index: Dim) -> str:
        return render(index, self.atom)

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Quotient):
            parts = (self.index(atom.numerator), self.index(atom.divisor))
            return "({} // {})".format(*(x if " " not in x else f"({x})" for x in parts))
        if isinstance(atom, Extremum):
            return f"{atom.which}({self.index(atom.a)}, {self.index(atom.b)})"
        if isinstance(atom, Computed):
            return f"T.index({self.scalar(atom.value)})"
        return self.name(atom)

    def scalar(self, node: Scalar, at_least: int = _CONDITIONAL) -> str:
        text, tightness = self.form(node)
        return text if tightness >= at_least else f"({text})"

    def form(self, node: Scalar) -> tuple[str, int]:
        """The text of `node`, and how tightly it binds."""
        if isinstance(node, Const):
            plain = _literal(node)
            return (plain if node.dtype == "bool" else f"T.{node.dtype}({plain})"), _ATOM
        if isinstance(node, IndexValue):
            return f"T.int64({self.index(node.index)})", _ATOM
        if isinstance(node, Load):
            return f"{self.name(node.buffer)}[{self.index(node.index)}]", _ATOM
        if isinstance(node, Local):
            return self.name(node), _ATOM
        assert isinstance(node, Apply), node
        return self.application(node)

    def application(self, node: Apply) -> tuple[str, int]:
        op, args = node.op, node.args
        sign = OPCODES[op].sign
        if sign and len(args) == 2:
            tightness = _TIGHTNESS.get(sign, _COMPARISON)
            sign = "//" if op == "div" and not is_float(node.dtype) else sign
            left = self.operand(args[0], args[1], tightness + (tightness == _COMPARISON))
            return f"{left} {sign} {self.operand(args[1], args[0], tightness + 1)}", tightness
        if sign and not isinstance(args[0], Const):
            return sign + self.scalar(args[0], _UNARY), _UNARY
        if op == "nonnegative" and isinstance(args[0], IndexValue):
            return f"{self.index(args[0].index)} >= 0", _COMPARISON
        if op == "guarded":
            taken, condition, other = (self.scalar(args[i], _COMPARISON) for i in (1, 0, 2))
            return f"{taken} if {condition} else {other}", _CONDITIONAL
        word = node.dtype if op == "cast" else OPCODES[op].word or op
        listed = [*map(self.scalar, args), *([f'"{node.dtype}"'] if op == "bitcast" else [])]
        return f"T.{word}({', '.join(listed)})", _ATOM

    def operand(self, node: Scalar, other: Scalar, at_least: int) -> str:
        """A finite number goes bare beside something that has its dtype."""
        if isinstance(node, Const) and not isinstance(other, Const) and math.isfinite(node.value):
            return _literal(node)
        return self.scalar(node, at_least)

    def body(self, body: Body) -> list[str]:
        return [line for statement in body for line in self.statement(statement)]

    def suite(self, body: Body) -> list[str]:
        return indented(self.body(body) or ["pass"])

    def loop(self, counters: Sequence[Atom], over: str, body: Body) -> list[str]:
        """A `for` statement. Its counters' names are free again after it."""
        outer = {each: self.names.pop(each) for each in counters if each in self.names}
        lines = [f"for {', '.join(map(self.name, counters))} in {over}:", *self.suite(body)]
        for each in counters:
            self.identifiers.release(self.names.pop(each))
        self.names.update(outer.items())
        return lines

    def statement(self, statement: Statement) -> Iterator[str]:
        match statement:
            case loops.For(counter, start, stop, body, step):
                bounds = [start, stop, step][(start, step) == (0, 1) : 2 + (step != 1)]
                yield from self.loop(
                    [counter], f"range({', '.join(map(self.index, bounds))})", body
                )
            case loops.If(condition, body, otherwise):
                yield from (f"if {self.scalar(condition)}:", *self.suite(body))
                yield from ("else:", *self.suite(otherwise)) if otherwise else ()
            case loops.Store(buffer, index, value):
                yield f"{self.name(buffer)}[{self.index(index)}] = {self.scalar(value)}"
            case loops.Assign(local, value, whole):
                yield f"{self.name(local)} = {self.scalar(value)}" + "  # in every lane" * whole
            case loops.Let(name, index):
                yield f"{self.name(name)} = {self.index(index)}"
            case _:
                raise AssertionError(f"{statement} is not one of a script's statements")


def _literal(node: Const) -> str:
    if not is_float(node.dtype):
        return repr(node.value)
    if not math.isfinite(node.value):
        return f'"{node.value}"'
    short = float(str(np.dtype(node.dtype).type(node.value)))
    return repr(short if number(short, node.dtype) is node else node.value)


class CanonicalPrinter(LoopPrinter):
    """Text that does not depend on what anything is called, for comparing functions."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers = itertools.count()

    def fresh(self, thing: Atom | Buffer | Local) -> str:
        return f"v{next(self.numbers)}"

    def index(self, index: Dim) -> str:
        terms = ((sorted(map(self.atom, monomial)), count) for monomial, count in terms_of(index))
        return " + ".join("*".join([*factors, str(count)]) for factors, count in sorted(terms))

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Extremum):
            return f"{atom.which}({', '.join(sorted(map(self.index, (atom.a, atom.b))))})"
        return super().atom(atom)


class _DumpPrinter(LoopPrinter):
    """Adds the back end's own statements. Within one, a shared value is named with `:=`."""

    def __init__(self, functions: dict[LoopFunction, str]) -> None:
        super().__init__()
        self.functions = functions
        self.uses: collections.Counter[Scalar] = collections.Counter()
        self.shared: dict[Scalar, str] = {}
        self.depth = 0

    def scalar(self, node: Scalar, at_least: int = _CONDITIONAL) -> str:
        if not self.depth:
            self.uses = collections.Counter(x for each in walk([node]) for x in each.children)
            self.shared = {}
        if node in self.shared:
            return self.shared[node]
        self.depth += 1
        if self.uses[node] > 1 and isinstance(node, Apply):
            value = super().scalar(node)
            self.shared[node] = self.identifiers.fresh("t")
            text = f"({self.shared[node]} := {value})"
        else:
            text = super().scalar(node, at_least)
        self.depth -= 1
        return text

    def listed(self, *args: Pointer | Buffer | Scalar | Dim) -> str:
        return ", ".join(map(self.argument, args))

    def argument(self, arg: Pointer | Buffer | Scalar | Dim) -> str:
        if isinstance(arg, Pointer):
            return self.name(arg.buffer) + (f"[{self.index(arg.index)}:]" if arg.index != 0 else "")
        if isinstance(arg, Buffer):
            return self.name(arg)
        return self.scalar(arg) if isinstance(arg, Scalar) else self.index(arg)

    def statement(self, statement: Statement) -> Iterator[str]:
        match statement:
            case loops.Lanes(lane, active, body):
                masked = "" if active == lane.extent else f", active={self.index(active)}"
                yield from self.loop([lane], f"T.lanes({lane.extent}{masked})", body)
            case loops.View(buffer, source):
                yield f"{self.name(buffer)}: {buffer.dtype}[] = {self.argument(source)}"
            case loops.Transpose(rows):
                yield f"T.transpose({self.listed(*rows)})"
            case loops.StoreAddress(buffer, index, address):
                yield f"T.store_address({self.listed(Pointer(buffer, index), address)})"
            case loops.Prefetch(address):
                yield f"T.prefetch({self.listed(address)})"
            case loops.CallFunction(function, args):
                yield f"{self.functions[function]}({self.listed(*args)})"
            case loops.Launch(function, tasks, args, _, parallel):
                options = f"tasks={self.index(tasks)}, parallel={self.scalar(parallel)}"
                yield f"T.launch({self.functions[function]}, {options})({self.listed(*args)})"
            case loops.HostCall(host, slot, args):
                yield f"{self.name(host)}[{slot}]({self.listed(*args)})"
            case loops.Return(status):
                yield f"return {self.index(status)}"
            case _:
                yield from super().statement(statement)
