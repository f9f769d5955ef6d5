"""Loop functions as an LLVM module in text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from gradsmith.codegen.abi import HOST_SLOTS
from gradsmith.codegen.expressions import Emitted, Expressions
from gradsmith.codegen.instructions import transposed
from gradsmith.codegen.text import FunctionText, Value, literal, sequence
from gradsmith.ir.dims import Dim, provably_at_most
from gradsmith.loops import statements as loops
from gradsmith.loops.scalars import Buffer
from gradsmith.loops.statements import Body, LoopFunction, Pointer, Statement, written_by
from gradsmith.target import Target

_UNNAMED = "@unnamed"


class ModuleText:
    """Collects functions, and what they call, into one module. Users' text never enters it."""

    def __init__(self, target: Target, constants: Mapping[Buffer, bytes] | None = None) -> None:
        self.target = target
        self.shrinks_steps = not target.hosted  # a microcontroller has little room for code
        self.declarations: dict[str, str] = {}
        self.routines: dict[str, str] = {}
        self.definitions: list[str] = []
        self.symbols: dict[LoopFunction, str] = {}
        self._tasks: set[str] = set()
        self.globals: dict[Buffer, Value] = {}
        self._constants: dict[bytes, str] = {}
        self._texts: dict[str, str] = {}
        self.has_subnormal = False  # a constant that flushing would lose, such as an eps of 1e-40
        self.use_constants(constants or {})

    def use_constants(self, constants: Mapping[Buffer, bytes]) -> None:
        """Give the functions added from now on these read-only buffers."""
        self.globals = {b: Value(self.add_constant(data), "ptr") for b, data in constants.items()}

    def add_constant(self, data: bytes) -> str:
        """The symbol of read-only `data`."""
        if data not in self._constants:
            symbol = self._constants[data] = f"@constant.{len(self._constants)}"
            spelled = "\\" + data.hex("\\") if data else ""
            self.definitions.append(
                f'{symbol} = private constant [{len(data)} x i8] c"{spelled}", align 16'
            )
        return self._constants[data]

    def add(self, function: LoopFunction, exported: bool = False, cold: bool = False) -> str:
        """The symbol of `function`, which is written on first use unless it has a twin."""
        if function not in self.symbols:
            text = _FunctionWriter(self, function).write(_UNNAMED, exported, cold)
            if exported or text not in self._texts:
                plain = "".join(c if c.isascii() and c.isalnum() else "_" for c in function.name)
                self._texts[text] = f"@{plain}" if exported else f"@k{len(self.symbols)}.{plain}"
                self.definitions.append(text.replace(_UNNAMED, self._texts[text], 1))
            self.symbols[function] = self._texts[text]
        return self.symbols[function]

    def add_task(self, function: LoopFunction) -> str:
        """The symbol of `task(context, tile, worker)`, which unpacks arguments for `function`."""
        callee, index = self.add(function), f"i{self.target.pointer_bits}"
        if callee not in self._tasks:
            lines, args = [], [f"{index} %tile", f"{index} %worker"]
            for number, param in enumerate(function.params[2:]):
                type_ = "ptr" if isinstance(param, Buffer) else index
                lines.append(f"%p{number} = getelementptr ptr, ptr %context, i32 {number}")
                lines.append(f"%a{number} = load {type_}, ptr %p{number}")
                args.append(f"{type_} %a{number}")
            lines += [*self.flushing(f"call void {callee}({', '.join(args)})"), "ret void"]
            head = f"void {callee}.task(ptr %context, {index} %tile, {index} %worker) #1"
            self.definitions.append("\n".join([f"define internal {head} {{", *lines, "}"]))
            self._tasks.add(callee)
        return f"{callee}.task"

    def add_entry(self, name: str, function: LoopFunction) -> None:
        """Export `function`, which returns a status, as `name`, with denormals flushed inside."""
        callee, index = self.add(function, cold=True), f"i{self.target.pointer_bits}"
        params = ", ".join(f"ptr %arg{number}" for number in range(len(function.params)))
        lines = self.flushing(f"%status = call {index} {callee}({params})")
        head = f"define {index} @{name}({params}) #1 {{"
        self.definitions.append("\n".join([head, *lines, f"ret {index} %status", "}"]))

    def flushing(self, call: str) -> list[str]:
        """`call` with denormals read and written as zero, and the thread's own mode put back.

        A module that turns out to have a subnormal constant keeps its denormals instead.
        """
        before, after = _FLUSH.get(self.target.architecture, ("", ""))
        return [before, call, after]

    def __str__(self) -> str:
        target = self.target
        common = f'nounwind noinline "target-cpu"="{target.cpu}" "no-builtins"'
        # Otherwise LLVM turns tests of a float's bits into comparisons, which flushing changes.
        common += ' "denormal-fp-math"="dynamic,dynamic"'
        if target.features:
            common += f' "target-features"="{target.features}"'
        if target.vector_bytes == 64:
            common += ' "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        # Code that runs once a step is long and cold, and optimizing it only costs time.
        cold = "minsize" if self.shrinks_steps else "optnone"
        groups = ("", cold, "minsize optsize")  # kernels, steps, and a library's interface
        attributes = [f"attributes #{n} = {{ {common} {more} }}" for n, more in enumerate(groups)]
        flushes = f"@flushes = private constant i1 {int(not self.has_subnormal)}"
        parts = [flushes, *self.definitions, *self.routines.values(), *self.declarations.values()]
        return "\n".join([f'target triple = "{target.triple}"', *parts, *attributes, ""])


class _FunctionWriter:
    def __init__(self, module: ModuleText, function: LoopFunction) -> None:
        self.module, self.function = module, function
        self.text = FunctionText(module.declarations)
        self.values = Expressions(self.text, module.target, module.routines)
        self.values.names.update(module.globals.items())
        self.index_type = self.values.index_type
        self.context: str | None = None
        self.packed: dict[int, Value] = {}  # what the context is known to hold

    def write(self, symbol: str, exported: bool, cold: bool) -> str:
        params, self.values.is_cold = [], exported or cold
        for number, param in enumerate(self.function.params):
            is_buffer = isinstance(param, Buffer)
            value = Value(f"%arg{number}", "ptr" if is_buffer else self.index_type)
            self.values.names[param] = value
            params.append(
                f"ptr noalias {value.name}" if is_buffer and not (exported or cold) else str(value)
            )
        self.body(self.function.body)
        self.module.has_subnormal |= self.values.has_subnormal
        result = self.index_type if self.function.returns_status else "void"
        self.text.line("ret void" if result == "void" else f"ret {result} 0")
        linkage, group = "" if exported else "internal ", int(exported or cold)
        head = f"define {linkage}{result} {symbol}({', '.join(params)}) #{group}"
        return f"{head} {{\n{self.text.finish()}\n}}"

    def body(self, body: Body) -> None:
        for statement in body:
            self.statement(statement)

    @contextmanager
    def region(self) -> Iterator[None]:
        """Remembered values do not cross the edges of a loop or a branch."""
        self.values.changed()
        self.packed = {}
        yield
        self.values.changed()
        self.packed = {}

    def statement(self, statement: Statement) -> None:
        text, values = self.text, self.values
        match statement:
            case loops.Store(buffer, index, value):
                values.store(buffer, index, value)
            case loops.StoreAddress(buffer, index, address):
                word = text.convert("ptrtoint", values.address(*address), "i64")
                values.store(buffer, index, Emitted(word, "int64"))
            case loops.Assign(local, scalar, whole):
                new = values.scalar(scalar)
                if values.mask and local.lanes > 1 and not whole:
                    new = text.select(values.mask, new, values.scalar(local))
                values.assign(local, new)
            case loops.For():
                with self.region():
                    self.loop(statement)
            case loops.Lanes():
                with self.region():
                    self.lanes(statement)
            case loops.If(condition, body, otherwise):
                taken = values.scalar(condition)
                for side, test in ((body, taken), (otherwise, None)):
                    if side:
                        test = test or text.binary("xor", taken, literal(1, "i1"))
                        with self.region(), text.branch(test):
                            self.body(side)
            case loops.Let(name, index):
                values.name(name, values.index(index))
                values.changed()
            case loops.View(buffer, source):
                values.names[buffer] = (
                    values.address(*source)
                    if isinstance(source, Pointer)
                    else text.convert("inttoptr", values.scalar(source), "ptr")
                )
                values.changed(buffer)
            case loops.Transpose(rows):
                columns = transposed(text, [values.scalar(row) for row in rows])
                for row, column in zip(rows, columns, strict=True):
                    values.assign(row, column)
            case loops.Prefetch(address):
                hints = [literal(hint, "i32") for hint in (0, 3, 1)]  # read, keep close, data
                pointer = values.address(*address)
                text.line(text.call_text("llvm.prefetch.p0", "void", pointer, *hints))
            case loops.CallFunction(function, args):
                self.call(function, self.arguments(args))
            case loops.Launch():
                self.launch(statement)
            case loops.HostCall(host, slot, args):
                self.call_host(host, slot, self.arguments(args))
            case loops.Return(status):
                gives = self.function.returns_status
                text.line(f"ret {values.index(status)}" if gives else "ret void")
                text.line(f"{text.fresh('unreached')}:")

    def loop(self, loop: loops.For) -> None:
        text, values, written = self.text, self.values, written_by(loop.body)
        start, stop = values.index(loop.start), values.index(loop.stop)
        certain = provably_at_most(loop.start + 1, loop.stop)
        with text.scope() if certain else text.branch(text.binary("icmp slt", start, stop)):
            first, head, latch, done = map(text.fresh, ("enter", "loop", "latch", "done"))
            with text.scope(written):
                counter = Value(f"%{text.fresh('i')}", self.index_type, 1, text.depth)
                following = f"{counter.name}.next"
                for line in (f"br label %{first}", f"{first}:", f"br label %{head}", f"{head}:"):
                    text.line(line)
                choices = f"[{start.name}, %{first}], [{following}, %{latch}]"
                text.line(f"{counter.name} = phi {counter.type} {choices}")
                values.name(loop.counter, counter)
                self.body(loop.body)
                text.line(f"br label %{latch}\n{latch}:")
                text.line(f"{following} = add nsw {counter}, {loop.step}")
                more = text.here(f"icmp slt {counter.type} {following}, {stop.name}", "i1")
                text.line(f"br {more}, label %{head}, label %{done}\n{done}:")

    def lanes(self, lanes: loops.Lanes) -> None:
        values, count = self.values, int(lanes.lane.extent)
        assert values.lane is None, "lanes do not nest"
        values.mask = None if lanes.active == count else values.lanes_below(lanes.active, count)
        values.lane = lanes.lane
        values.names[lanes.lane] = sequence(range(count), self.index_type)
        self.body(lanes.body)
        values.lane = values.mask = None

    def arguments(self, args: Sequence[Pointer | Dim]) -> list[Value]:
        values = self.values
        found = [values.address(*a) if isinstance(a, Pointer) else values.index(a) for a in args]
        values.changed(*(arg.buffer for arg in args if isinstance(arg, Pointer)))
        return found

    def call(self, function: LoopFunction, args: Sequence[Value]) -> None:
        call = f"{self.module.add(function)}({', '.join(map(str, args))})"
        if not function.returns_status:
            self.text.line(f"call void {call}")
            return
        status = self.text.here(f"call {self.index_type} {call}", self.index_type)
        with self.text.branch(self.text.binary("icmp ne", status, literal(0, self.index_type))):
            self.text.line(f"ret {status}\n{self.text.fresh('unreached')}:")

    def call_host(self, host: Buffer, slot: str, args: Sequence[Value]) -> None:
        text, table = self.text, self.values.names[host]
        slots = (f"getelementptr ptr, {table}, i32 {HOST_SLOTS.index(n)}" for n in ("pool", slot))
        pool, callee = (text.here(f"load ptr, {text.here(each, 'ptr')}", "ptr") for each in slots)
        text.line(f"call void {callee.name}({', '.join(map(str, (pool, *args)))})")

    def launch(self, launch: loops.Launch) -> None:
        """Pack the arguments into the context that every launch of this function shares."""
        text, values = self.text, self.values
        if self.context is None:
            launches = (s for s in loops.nested(self.function.body) if isinstance(s, loops.Launch))
            self.context = text.allocate(f"[{max(len(each.args) for each in launches)} x ptr]")
        for number, arg in enumerate(self.arguments(launch.args)):
            if self.packed.get(number) != arg:
                slot = text.here(f"getelementptr ptr, ptr {self.context}, i32 {number}", "ptr")
                text.line(f"store {arg}, {slot}")
                self.packed[number] = arg
        self.module.routines["launch"] = _LAUNCH.replace("INDEX", self.index_type)
        args = (
            values.names[launch.host],
            Value(self.module.add_task(launch.function), "ptr"),
            Value(self.context, "ptr"),
            values.index(launch.tasks),
            text.resize(values.scalar(launch.parallel), "i32", signed=False),
        )
        text.line(f"call void @launch({', '.join(map(str, args))})")
        label = text.fresh("next")  # short blocks keep LLVM's time linear in a long step
        text.line(f"br label %{label}\n{label}:")


# 32832 is MXCSR's flush-to-zero and denormals-are-zero bits, and 16777216 is FPCR's flush-to-zero.
_FLUSH = {
    "x86_64": (
        """%saved = alloca i32
%changed = alloca i32
call void @llvm.x86.sse.stmxcsr(ptr %saved)
%mode = load i32, ptr %saved
%flushes = load i1, ptr @flushes
%flush.on = or i32 %mode, 32832
%flush.off = and i32 %mode, -32833
%flush = select i1 %flushes, i32 %flush.on, i32 %flush.off
store i32 %flush, ptr %changed
call void @llvm.x86.sse.ldmxcsr(ptr %changed)""",
        "call void @llvm.x86.sse.ldmxcsr(ptr %saved)",
    ),
    "aarch64": (
        """%mode = call i64 @llvm.aarch64.get.fpcr()
%flushes = load i1, ptr @flushes
%flush.on = or i64 %mode, 16777216
%flush.off = and i64 %mode, -16777217
%flush = select i1 %flushes, i64 %flush.on, i64 %flush.off
call void @llvm.aarch64.set.fpcr(i64 %flush)""",
        "call void @llvm.aarch64.set.fpcr(i64 %mode)",
    ),
}

_LAUNCH = f"""
define internal void @launch(ptr %host, ptr %task, ptr %context, INDEX %tasks, i32 %wanted) #0 {{
start:
  %slot = getelementptr ptr, ptr %host, i32 {HOST_SLOTS.index("parallel_for")}
  %parallel_for = load ptr, ptr %slot
  %offered = icmp ne ptr %parallel_for, null
  %worthwhile = icmp ne i32 %wanted, 0
  %several = icmp sgt INDEX %tasks, 1
  %possible = and i1 %offered, %several
  %shared = and i1 %possible, %worthwhile
  br i1 %shared, label %share, label %test
share:
  %pool = load ptr, ptr %host
  call void %parallel_for(ptr %pool, ptr %task, ptr %context, INDEX %tasks)
  ret void
test:
  %tile = phi INDEX [0, %start], [%next, %run]
  %more = icmp slt INDEX %tile, %tasks
  br i1 %more, label %run, label %done
run:
  call void %task(ptr %context, INDEX %tile, INDEX 0)
  %next = add INDEX %tile, 1
  br label %test
done:
  ret void
}}"""
