"""Structured code for the library's C interface, written as LLVM text.

The loop IR cannot say these functions: they take doubles and structs, give pointers, and recurse.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

from gradsmith.codegen.functions import ModuleText
from gradsmith.codegen.text import FunctionText, Value, literal

Operand: TypeAlias = Value | int  # a number takes the type that its place calls for
NULL = Value("null", "ptr")


def _typed(operand: Operand, type_: str) -> Value:
    return operand if isinstance(operand, Value) else literal(operand, type_)


class InterfaceWriter:
    """Adds functions to `module`, one at a time. `size` is the type of C's size_t."""

    def __init__(self, module: ModuleText, prefix: str) -> None:
        self.module, self.prefix = module, prefix
        self.size = size = f"i{module.target.pointer_bits}"
        self.signatures: dict[str, tuple[str, ...]] = {}  # the symbol, the result, the parameters
        for name, source in (("memcpy", "ptr"), ("memset", "i32")):
            self.signatures[name] = (name, "ptr", "ptr", source, size)
            module.declarations[name] = f"declare ptr @{name}(ptr, {source}, {size})"

    @contextmanager
    def function(
        self, name: str, result: str, *types: str, public: bool = False
    ) -> Iterator[list[Value]]:
        """Yields the parameters. The body must end in `give`."""
        symbol = f"{self.prefix}_{name}" if public else f"interface.{name}"
        self.text, self.result = FunctionText(self.module.declarations), result
        self.signatures[name] = (symbol, result, *types)
        params = [Value(f"%arg{number}", type_) for number, type_ in enumerate(types)]
        yield params
        head = f"{'' if public else 'internal '}{result} @{symbol}({', '.join(map(str, params))})"
        self.module.definitions.append(f"define {head} #2 {{\n{self.text.finish()}\nunreachable }}")

    def call(self, name: str, *args: Operand) -> Value:
        symbol, result, *types = self.signatures[name]
        given = ", ".join(str(_typed(*pair)) for pair in zip(args, types, strict=True))
        return self.text.here(f"call {result} @{symbol}({given})", result)

    def give(self, result: Operand) -> None:
        self.text.line(f"ret {_typed(result, self.result)}\n{self.text.fresh('unreached')}:")

    def when(self, a: Value, relation: str, b: Operand) -> AbstractContextManager[None]:
        """`relation` is one of LLVM's comparisons, such as ne, ult (unsigned) or oge (ordered)."""
        return self.text.branch(self.compare(a, relation, b))

    def give_if(self, a: Value, relation: str, b: Operand, result: Operand) -> None:
        with self.when(a, relation, b):
            self.give(result)

    def require(self, status: Value) -> None:
        """Pass on any status but success."""
        self.give_if(status, "ne", 0, status)

    @contextmanager
    def each(self, start: Operand, stop: Operand) -> Iterator[Value]:
        """Yields the counter of a loop, which may be empty."""
        counter, head = self.variable(_typed(start, self.size)), self.text.fresh("loop")
        self.text.line(f"br label %{head}\n{head}:")
        index = self.load(self.size, counter)
        with self.when(index, "ult", stop):
            yield index
            self.store(self.apply("add", index, 1), counter)
            self.text.line(f"br label %{head}\n{self.text.fresh('unreached')}:")

    def apply(self, opcode: str, a: Value, b: Operand) -> Value:
        return self.text.binary(opcode, a, _typed(b, a.element))

    def compare(self, a: Value, relation: str, b: Operand) -> Value:
        return self.apply(f"{'f' if a.element == 'double' else 'i'}cmp {relation}", a, b)

    def array(self, count: int, type_: str) -> Value:
        return Value(self.text.allocate(f"[{count} x {type_}]"), "ptr")

    def variable(self, initial: Value) -> Value:
        pointer = self.array(1, initial.type)
        self.store(initial, pointer)
        return pointer

    def at(self, pointer: Value, index: Operand, type_: str = "i8") -> Value:
        """The address of an element."""
        return self.text.here(
            f"getelementptr {type_}, {pointer}, {_typed(index, self.size)}", "ptr"
        )

    def load(self, type_: str, pointer: Value, index: Operand = 0, aligned: bool = True) -> Value:
        place = self.at(pointer, index, type_)
        return self.text.here(f"load {type_}, {place}{'' if aligned else ', align 1'}", type_)

    def store(self, value: Value, pointer: Value, aligned: bool = True) -> None:
        self.text.line(f"store {value}, {pointer}{'' if aligned else ', align 1'}")

    def constant(self, data: bytes) -> Value:
        return Value(self.module.add_constant(data), "ptr")

    def table(self, rows: Iterable[Iterable[int]]) -> Value:
        """Constant rows of words, for `row` to read."""
        width = self.module.target.pointer_bits // 8
        words = (word.to_bytes(width, "little", signed=True) for row in rows for word in row)
        return self.constant(b"".join(words))

    def row(self, table: Value, index: Operand, columns: int) -> list[Value]:
        start = self.at(table, index, f"[{columns} x {self.size}]")
        return [self.load(self.size, start, column) for column in range(columns)]
