"""A module's loop functions as script text."""

from typing import Any

from gradsmith.ir import Poly, TensorType
from gradsmith.ir.dims import symbols_of
from gradsmith.loops.printer import LoopPrinter, indented
from gradsmith.loops.scalars import Buffer
from gradsmith.loops.tensor_function import TensorFunction
from gradsmith.script.literals import listed, quote, spell


def loop_function_lines(name: str, identifier: str, function: TensorFunction) -> list[str]:
    printer = LoopPrinter()

    def text(value: Any) -> str:
        return spell(
            value, lambda x: printer.name(x) if isinstance(x, Buffer) else printer.index(x)
        )

    def parameter_type(type_: TensorType) -> str:
        shape = tuple(printer.index(dim) if isinstance(dim, Poly) else dim for dim in type_.shape)
        return f'T.Buffer({spell(shape)}, "{type_.dtype}")'

    symbols = symbols_of(dim for _, type_ in function.inputs for dim in type_.shape)
    body = [f"{printer.name(each)} = T.int64()" for each in symbols if each not in function.sizes]
    params = [f"{text(buffer)}: {parameter_type(type_)}" for buffer, type_ in function.inputs]
    params += [f"{printer.name(each)}: T.int64" for each in function.sizes]
    for buffer, type_ in function.allocated:
        body.append(f'{text(buffer)} = T.alloc_buffer({text(type_.shape)}, "{type_.dtype}")')
    body += [f"T.require({', '.join(map(text, check))})" for check in function.size_checks]
    for op, buffer, attrs in function.value_checks:
        options = "".join(f", {key}={text(value)}" for key, value in attrs.items())
        body.append(f"T.check(R.{op}, {text(buffer)}{options})")
    for parallel, statements in function.stages:
        over = f"T.parallel({', '.join(text(counter.extent) for counter in parallel)})"
        body += printer.loop(parallel, over, statements) if parallel else printer.body(statements)
    body.append(f"return {text(function.result)}")
    decorator = "@T.prim_func" + ("" if name == identifier else f"(name={quote(name)})")
    return [decorator, *listed(f"def {identifier}(", params, "):"), *indented(body)]
