"""The library's functions that run a graph, as LLVM text: check, pack the arguments, enter."""

import struct
from collections.abc import Sequence

from gradsmith.codegen.expressions import Expressions
from gradsmith.codegen.functions import ModuleText
from gradsmith.codegen.text import FunctionText, Value, literal
from gradsmith.export.model import PublicCall
from gradsmith.export.status import Status, culprits_of, status_of
from gradsmith.ir.dims import Atom, Dim, Extremum, Quotient, Symbol
from gradsmith.ir.dims.polynomial import terms_of
from gradsmith.ir.dtypes import itemsize
from gradsmith.loops.scalars import Buffer, cast
from gradsmith.lower.kernel import WORKERS


class _Checked:
    """Index arithmetic that remembers, in `failed`, whether any step overflowed."""

    def __init__(self, text: FunctionText, bits: int) -> None:
        self.text, self.bits, self.type = text, bits, f"i{bits}"
        self.names: dict[Atom, Value] = {}
        self.failed = literal(0, "i1")

    def fail_if(self, condition: Value) -> None:
        self.failed = self.text.binary("or", self.failed, condition)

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
        else:
            assert isinstance(atom, Quotient), atom
            top = self.index(atom.numerator)
            bottom = text.intrinsic("smax", self.index(atom.divisor), literal(1, self.type))
            sign = text.binary("ashr", top, literal(self.bits - 1, self.type))
            quotient = text.binary("udiv", text.binary("xor", top, sign), bottom)
            value = text.binary("xor", quotient, sign)
        self.names[atom] = value
        return value


class CallWriter:
    """Adds `call` to `module`. `dims` are the fields of the caller's struct of dimensions.

    The names that the call's failures can blame are added to `culprits`, which all calls share.
    """

    def __init__(
        self, module: ModuleText, call: PublicCall, dims: Sequence[Symbol], culprits: list[str]
    ) -> None:
        self.module, self.call, self.dims, self.culprits = module, call, dims, culprits
        self.size = f"i{module.target.pointer_bits}"
        self.measure = f"@{call.name}.measure"

    def write(self, prefix: str) -> None:
        self.module.definitions += [self._measure(), self._public(prefix)]

    def _dim(self, text: FunctionText, symbol: Symbol) -> Value:
        field = f"getelementptr {self.size}, ptr %dims, i32 {self.dims.index(symbol)}"
        return text.here(f"load {self.size}, {text.here(field, 'ptr')}", self.size)

    def _measure(self) -> str:
        """`measure(dims, workers, sizes)` gives the scratch bytes, or 0 for unusable dimensions.

        It leaves the bytes of each port in `sizes`.
        """
        call, size, text = self.call, self.size, FunctionText(self.module.declarations)
        if call.symbols:
            _return_if(text, text.here("icmp eq ptr %dims, null", "i1"), literal(0, size))
        checked = _Checked(text, self.module.target.pointer_bits)
        checked.names[WORKERS] = Value("%workers", size)
        for symbol in call.symbols:
            checked.names[symbol] = self._dim(text, symbol)
            checked.require_nonnegative(checked.names[symbol])
        for margin in call.margins:
            checked.require_nonnegative(checked.index(margin))
        for extent in call.extents:
            checked.index(extent)
        for number, port in enumerate(call.ports):
            nbytes = checked.index(port.type.nbytes)
            text.line(f"store {nbytes}, {_element(text, size, '%sizes', number)}")
        for let in call.plan.sizing:
            checked.names[let.name] = checked.index(let.value)
        total = checked.index(call.plan.total)
        text.line(f"ret {text.select(checked.failed, literal(0, size), total)}")
        head = f"define internal {size} {self.measure}(ptr %dims, {size} %workers, ptr %sizes) #2"
        return f"{head} {{\n{text.finish()}\n}}"

    def _public(self, prefix: str) -> str:
        call, size, module = self.call, self.size, self.module
        text = FunctionText(module.declarations)
        params = ["ptr %context", "ptr %dims"]
        params += [f"ptr %port{n}, {size} %bytes{n}" for n in range(len(call.ports))]

        def propagate(expression: str) -> None:
            status = text.here(f"call i32 {expression}", "i32")
            _return_if(text, text.binary("icmp ne", status, literal(0, "i32")), status)

        propagate("@check_loaded(ptr %context)")
        workers = text.here(f"call {size} @workers_of(ptr %context)", size)
        _return_if(text, text.here(f"icmp eq {workers}, 0", "i1"), _code(Status.BAD_ARGUMENT))
        sizes = text.allocate(f"[{len(call.ports)} x {size}]")
        needed = text.here(f"call {size} {self.measure}(ptr %dims, {workers}, ptr {sizes})", size)
        propagate(f"@check_scratch(ptr %context, {needed})")
        pointers = [f"%port{n}" for n in range(len(call.ports))]
        for n, port in enumerate(call.ports):
            needed = text.here(f"load {size}, {_element(text, size, sizes, n)}", size)
            alignment = literal(itemsize(port.type.dtype), size)
            propagate(f"@check_buffer(ptr %port{n}, {size} %bytes{n}, {needed}, {alignment})")
        if call.gives_loss:
            params.append("ptr %loss")
            pointers.append(text.allocate("double"))

        words = [workers, *(self._dim(text, symbol) for symbol in call.symbols)]
        words += [text.here(f"ptrtoint ptr {pointer} to {size}", size) for pointer in pointers]
        packed = text.allocate(f"[{len(words)} x i64]")
        for number, word in enumerate(words):
            wide = text.resize(word, "i64", signed=False)
            text.line(f"store {wide}, {_element(text, 'i64', packed, number)}")
        blocks = [
            text.here(f"call ptr @{block}_of(ptr %context)", "ptr")
            for block in ("state", "frozen", "scratch", "host")
        ]
        args = ", ".join(map(str, [*blocks[:3], f"ptr {packed}", blocks[3]]))
        module.use_constants(call.plan.constants)
        entry = f"%failure = call {size} {module.add(call.plan.entry, cold=True)}({args})"
        text.line("\n".join(module.flushing(entry)))

        codes = module.add_constant(bytes([Status.OK, *map(status_of, call.plan.failures)]))
        place = text.here(f"getelementptr i8, ptr {codes}, {size} %failure", "ptr")
        status = text.resize(text.here(f"load i8, {place}", "i8"), "i32", signed=False)
        self._blame(text)
        if call.gives_loss:
            wanted = text.here("icmp ne ptr %loss, null", "i1")
            with text.branch(text.binary("and", wanted, text.here(f"icmp eq {status}, 0", "i1"))):
                self._widen_loss(text, pointers[-1])
        text.line(f"ret {status}")
        return f"define i32 @{prefix}_{call.name}({', '.join(params)}) #2 {{\n{text.finish()}\n}}"

    def _blame(self, text: FunctionText) -> None:
        starts = [-1]
        for names in map(culprits_of, self.call.plan.failures):
            starts.append(len(self.culprits) if names else -1)
            self.culprits += names
        table = self.module.add_constant(struct.pack(f"<{len(starts)}i", *starts))
        place = text.here(f"getelementptr i32, ptr {table}, {self.size} %failure", "ptr")
        text.line(f"call void @blame(ptr %context, {text.here(f'load i32, {place}', 'i32')})")

    def _widen_loss(self, text: FunctionText, result: str) -> None:
        (type_,) = self.call.results
        assert type_.size == 1, "a loss is one number"
        narrow, wide = Buffer("narrow", type_.dtype), Buffer("wide", "float64")
        values = Expressions(text, self.module.target, self.module.routines)
        values.names.update({narrow: Value(result, "ptr"), wide: Value("%loss", "ptr")})
        values.store(wide, 0, cast(narrow[0], "float64"))


def scratch_function(writers: Sequence[CallWriter]) -> str:
    """`most_scratch(dims, workers)`: the most that any of the calls needs."""
    size, text = writers[0].size, FunctionText(writers[0].module.declarations)
    sizes = text.allocate(f"[{max(len(each.call.ports) for each in writers)} x {size}]")
    most = literal(0, size)
    for each in writers:
        needed = f"call {size} {each.measure}(ptr %dims, {size} %workers, ptr {sizes})"
        most = text.intrinsic("umax", most, text.here(needed, size))
    head = f"define internal {size} @most_scratch(ptr %dims, {size} %workers) #2"
    return f"{head} {{\n{text.finish()}\nret {most}\n}}"


def _code(status: Status) -> Value:
    return literal(status, "i32")


def _element(text: FunctionText, type_: str, array: str, number: int) -> Value:
    return text.here(f"getelementptr {type_}, ptr {array}, i32 {number}", "ptr")


def _return_if(text: FunctionText, condition: Value, result: Value) -> None:
    with text.branch(condition):
        text.line(f"ret {result}\n{text.fresh('unreached')}:")
