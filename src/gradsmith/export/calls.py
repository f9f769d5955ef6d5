"""The library's functions that run a graph: check, pack the arguments, enter."""

from collections.abc import Sequence
from functools import partial, reduce

from gradsmith.codegen.abi import CONTEXT_FIELDS, HOST_SLOTS, MOST_WORKERS
from gradsmith.codegen.expressions import Expressions
from gradsmith.codegen.text import Value, literal
from gradsmith.export.context import check_block, field, frozen_slots
from gradsmith.export.model import PublicCall
from gradsmith.export.names import c_strings
from gradsmith.export.status import Status, culprits_of, status_of
from gradsmith.export.writer import NULL, InterfaceWriter
from gradsmith.ir.dims import Atom, Dim, Extremum, Quotient, Symbol
from gradsmith.ir.dims.polynomial import terms_of
from gradsmith.ir.dtypes import itemsize
from gradsmith.loops.scalars import Buffer, Computed, IndexValue, cast
from gradsmith.lower.kernel import WORKERS


class _Checked:
    """Index arithmetic that makes its function give 0 as soon as a step overflows."""

    def __init__(self, c: InterfaceWriter) -> None:
        self.c, self.text, self.bits, self.type = c, c.text, c.module.target.pointer_bits, c.size
        self.names: dict[Atom, Value] = {}
        self.tested: set[Value] = set()

    def fail_if(self, condition: Value) -> None:
        if condition not in self.tested:
            self.tested.add(condition)
            with self.text.branch(condition):
                self.c.give(0)

    def require_nonnegative(self, value: Value) -> None:
        self.fail_if(self.text.binary("icmp slt", value, literal(0, self.type)))

    def index(self, dim: Dim) -> Value:
        total = literal(0, self.type)
        for number, (monomial, count) in enumerate(terms_of(dim)):
            if abs(count) >> self.bits - 1:
                self.fail_if(literal(1, "i1"))
            term, *factors = [*map(self._atom, monomial), literal(count, self.type)]
            for factor in factors:
                term = term if factor.name == "1" else self._step("smul", term, factor)
            total = self._step("sadd", total, term) if number else term
        return total

    def _step(self, verb: str, a: Value, b: Value) -> Value:
        text, pair = self.text, f"{{{self.type}, i1}}"
        call = text.call_text(f"llvm.{verb}.with.overflow.{self.type}", pair, a, b)
        both = text.compute(call, pair, 1)
        self.fail_if(text.compute(f"extractvalue {both}, 1", "i1", 1))
        return text.compute(f"extractvalue {both}, 0", self.type, 1)

    def _atom(self, atom: Atom) -> Value:
        text = self.text
        if atom in self.names:
            return self.names[atom]
        if isinstance(atom, Extremum):
            value = text.intrinsic(f"s{atom.which}", self.index(atom.a), self.index(atom.b))
        elif isinstance(atom, Computed) and isinstance(atom.value, IndexValue):
            value = self.index(atom.value.index)
        else:
            assert isinstance(atom, Quotient), atom
            top = self.index(atom.numerator)
            bottom = text.intrinsic("smax", self.index(atom.divisor), literal(1, self.type))
            sign = text.binary("ashr", top, literal(self.bits - 1, self.type))
            quotient = text.binary("udiv", text.binary("xor", top, sign), bottom)
            value = text.binary("xor", quotient, sign)
        self.names[atom] = value
        return value


def write_calls(c: InterfaceWriter, calls: Sequence[PublicCall], dims: Sequence[Symbol]) -> None:
    """`dims` are the fields of the caller's struct of dimensions."""
    culprits: list[str] = []  # what the failures of all calls can blame
    for call in calls:
        _write_measure(c, call, dims)
        _write_call(c, call, dims, culprits)

    with c.function("scratch_bytes", c.size, "ptr", c.size, public=True) as (given, workers):
        c.give_if(c.apply("sub", workers, 1), "uge", MOST_WORKERS, 0)
        sizes = c.array(max(len(call.ports) for call in calls), c.size)
        needs = [c.call(f"measure_{call.name}", given, workers, sizes) for call in calls]
        c.give(reduce(partial(c.text.intrinsic, "umax"), needs))

    spelled, spans = c_strings(culprits)
    with c.function("culprit", "ptr", "ptr", public=True) as (context,):
        c.give_if(context, "eq", NULL, NULL)
        c.give_if(check_block(c, context, "scratch", itemsize("int32")), "ne", Status.OK, NULL)
        index = c.apply("sub", c.load("i32", field(c, context, "scratch")), 1)
        c.give_if(index, "uge", len(culprits), NULL)
        (start,) = c.row(c.table(spans[name][:1] for name in culprits), index, 1)
        c.give(c.at(c.constant(spelled), start))


def _write_measure(c: InterfaceWriter, call: PublicCall, dims: Sequence[Symbol]) -> None:
    """`measure(dims, workers, sizes)` gives the scratch bytes, or 0 for unusable dimensions.

    It leaves the bytes of each port in `sizes`.
    """
    size = c.size
    with c.function(f"measure_{call.name}", size, "ptr", size, "ptr") as (given, workers, sizes):
        if call.symbols:
            c.give_if(given, "eq", NULL, 0)
        checked = _Checked(c)
        checked.names[WORKERS] = workers
        for symbol in call.symbols:
            checked.names[symbol] = c.load(size, given, dims.index(symbol))
            checked.require_nonnegative(checked.names[symbol])
        for margin in call.margins:
            checked.require_nonnegative(checked.index(margin))
        for extent in call.extents:
            checked.index(extent)
        for number, port in enumerate(call.ports):
            c.store(checked.index(port.type.nbytes), c.at(sizes, number, size))
        for let in call.plan.sizing:
            checked.names[let.name] = checked.index(let.value)
        c.give(checked.index(call.plan.total))


def _write_call(
    c: InterfaceWriter, call: PublicCall, dims: Sequence[Symbol], culprits: list[str]
) -> None:
    size, module, count = c.size, c.module, len(call.ports)
    types = ["ptr", "ptr", *["ptr", size] * count, *["ptr"] * call.gives_loss]
    with c.function(call.name, "i32", *types, public=True) as (context, given, *rest):
        text, pointers, lengths = c.text, rest[: 2 * count : 2], rest[1::2]
        c.require(c.call("check_loaded", context))
        alone = c.compare(field(c, context, "parallel_for"), "eq", NULL)
        workers = text.select(alone, literal(1, size), field(c, context, "workers"))
        c.give_if(c.apply("sub", workers, 1), "uge", MOST_WORKERS, Status.BAD_ARGUMENT)
        sizes = c.array(count, size)
        needed = c.call(f"measure_{call.name}", given, workers, sizes)
        c.give_if(needed, "eq", 0, Status.BAD_DIMS)
        c.require(check_block(c, context, "scratch", needed))
        for n, port in enumerate(call.ports):
            needs = c.load(size, sizes, n), itemsize(port.type.dtype)
            c.require(c.call("check_buffer", pointers[n], lengths[n], *needs))
        if call.gives_loss:
            pointers.append(c.array(1, "double"))

        words = [workers, *(c.load(size, given, dims.index(symbol)) for symbol in call.symbols)]
        words += [text.convert("ptrtoint", pointer, size) for pointer in pointers]
        packed = c.array(len(words), "i64")
        for number, word in enumerate(words):
            c.store(text.resize(word, "i64", signed=False), c.at(packed, number, "i64"))
        scratch = field(c, context, "scratch")
        host = c.at(context, CONTEXT_FIELDS.index(HOST_SLOTS[0]), "ptr")
        args = (field(c, context, "state"), frozen_slots(c, context), scratch, packed, host)
        module.use_constants(call.plan.constants)
        entry = f"{module.add(call.plan.entry, cold=True)}({', '.join(map(str, args))})"
        text.line("\n".join(module.flushing(f"%failure = call {size} {entry}")))

        outcomes = [(Status.OK, -1)]  # with the place of its first culprit, if it has any
        for failure in call.plan.failures:
            names = culprits_of(failure)
            outcomes.append((status_of(failure), len(culprits) if names else -1))
            culprits += names
        outcome = c.row(c.table(outcomes), Value("%failure", size), 2)
        status, first = (text.resize(word, "i32") for word in outcome)
        # A failure leaves a number in the first word of the scratch memory, which counts from one
        # into its own culprits. This makes it count into all.
        among_all = c.apply("add", c.load("i32", scratch), first)
        c.store(text.select(c.compare(first, "slt", 0), literal(0, "i32"), among_all), scratch)
        c.require(status)
        if call.gives_loss:
            with c.when(rest[-1], "ne", NULL):
                _widen_loss(c, call, pointers[-1], rest[-1])
        c.give(Status.OK)


def _widen_loss(c: InterfaceWriter, call: PublicCall, result: Value, loss: Value) -> None:
    (type_,) = call.results
    assert type_.size == 1, "a loss is one number"
    narrow, wide = Buffer("narrow", type_.dtype), Buffer("wide", "float64")
    values = Expressions(c.text, c.module.target, c.module.routines)
    values.names.update({narrow: result, wide: loss})
    values.store(wide, 0, cast(narrow[0], "float64"))
