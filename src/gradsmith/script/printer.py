"""Modules and functions as script text, which `parse` reads back to an equal one."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gradsmith.errors import InvalidTypeError
from gradsmith.ir import (
    Array,
    Block,
    Call,
    Constant,
    Dim,
    Expr,
    Function,
    Invoke,
    IRModule,
    Poly,
    TensorType,
    Tuple,
    TupleItem,
    TupleType,
    Type,
    Var,
    symbol,
)
from gradsmith.ir.attrs import Attrs
from gradsmith.ir.dims import Atom, Bounded, Symbol, counts_of, substitute, symbols_of
from gradsmith.ir.identifiers import Identifiers, is_identifier
from gradsmith.ir.module.verifier import dims_of, parameter_symbols
from gradsmith.ir.subgraph import Subgraph, bodies_of
from gradsmith.ir.types import ShapeType
from gradsmith.loops.printer import RESERVED, indented
from gradsmith.loops.tensor_function import TensorFunction
from gradsmith.ops.definition import Op, op_of, registered_ops
from gradsmith.script import relax
from gradsmith.script.constants import MOST_LISTED, spell_array
from gradsmith.script.literals import listed, parenthesize, quote, spell
from gradsmith.script.loops.printer import loop_function_lines
from gradsmith.script.versions import VERSION, needs_version


def to_script(node: IRModule | Function | TensorFunction) -> str:
    """The text of a module or a function. Weights and the names of layers are not part of it."""
    script = _Script()
    if isinstance(node, IRModule):
        lines = list(script.module(node))
    elif isinstance(node, Function | TensorFunction):
        lines = script.function(node.name, node)
    else:
        raise InvalidTypeError(f"only modules and functions have a script, not {node!r:.80}")
    constants = ["", *script.preamble] if script.preamble else []
    return "\n".join(["from gradsmith.script import I, R, T", *constants, "", "", *lines, ""])


class _Script:
    """What the functions of one text share: their own names, and large constants."""

    def __init__(self) -> None:
        self.preamble: list[str] = []
        self.constants: dict[Constant, str] = {}
        self.callees: dict[str, str] = {}
        self.loop_functions: dict[int, str] = {}  # how a call refers to each, by identity
        self.identifiers = Identifiers(RESERVED)

    def callee(self, name: str) -> str:
        if name not in self.callees:
            self.callees[name] = self.identifiers.fresh(name)
        return self.callees[name]

    def constant(self, node: Constant) -> str:
        """A small constant's text, or the name under which a large one is written once."""
        if node not in self.constants:
            text = f"R.const({spell_array(node.data)})"
            if node.data.size > MOST_LISTED:
                # `Identifiers` never hands out a name of this form, so no variable hides it.
                name = f"__const_{len(self.preamble)}__"
                self.preamble.append(f"{name} = {text}")
                text = name
            self.constants[node] = text
        return self.constants[node]

    def loop_function(self, function: TensorFunction) -> str:
        """A reference to `function`, which is written before the module if it is not in it."""
        if id(function) not in self.loop_functions:
            name = f"__loops_{len(self.loop_functions)}__"
            self.preamble += ["", *loop_function_lines(function.name, name, function), ""]
            self.loop_functions[id(function)] = name
        return self.loop_functions[id(function)]

    def module(self, module: IRModule) -> Iterator[str]:
        parts = [_attributes("I.module_attrs", module.attrs)] if module.attrs else []
        for name, function in module.functions.items():
            identifier = self.callee(name)
            if isinstance(function, TensorFunction):
                self.loop_functions[id(function)] = f"cls.{identifier}"
        parts += [self.function(name, module[name]) for name in module]
        yield f"@I.ir_module(version={VERSION})" if needs_version(module) else "@I.ir_module"
        yield "class Module:"
        for position, part in enumerate(parts or [["pass"]]):
            yield from indented(["", *part] if position else part)

    def function(self, name: str, function: Function | TensorFunction) -> list[str]:
        identifier = self.callee(name)
        if isinstance(function, TensorFunction):
            return loop_function_lines(name, identifier, function)
        return _FunctionPrinter(self, function).lines(name, identifier)


def _attributes(form: str, attrs: Mapping[str, Any]) -> list[str]:
    def other(value: Any) -> str:
        data: Array = value.data if isinstance(value, Constant) else value
        return f"R.array({spell_array(data)})" if isinstance(data, np.ndarray) else spell(value)

    items = [f"{spell(key)}: {spell(value, other)}" for key, value in attrs.items()]
    return listed(f"{form}({{", items, "})")


class _FunctionPrinter:
    def __init__(self, script: _Script, function: Function) -> None:
        self.script, self.function = script, function
        self.identifiers = Identifiers(RESERVED)
        self.variables: dict[Expr, str] = {}
        self.dims: dict[Atom, Dim] = {}  # each symbol, as one that is named by its identifier
        self.declared: dict[str, str] = {}  # the dimensions that the body mentions
        self.bodies: dict[int, str] = {}  # the name of each, by identity
        self.calls_siblings = False

    def lines(self, name: str, identifier: str) -> list[str]:
        function = self.function
        symbols = parameter_symbols(function.params)
        hints = [(self.variable(param), param.name_hint) for param in function.params]
        hints += [(self.symbol(each), each.name) for each in symbols]
        respelled = [f"{quote(ours)}: {quote(hint)}" for ours, hint in hints if ours != hint]
        options = [] if name == identifier else [f"name={quote(name)}"]
        if respelled:
            decorator = listed(f"@R.function({', '.join([*options, 'names={'])}", respelled, "})")
        else:
            decorator = [f"@R.function({options[0]})" if options else "@R.function"]
        params = [f"{self.variable(p)}: {self.type(p.type, quoted=True)}" for p in function.params]
        returns = self.type(function.ret_type, quoted=True)
        signature = listed(f"def {identifier}(", params, f") -> {returns}:")
        body = [line for block in function.blocks for line in self.block(block)]
        body.append(f"return {self.expression(function.result)}")
        opening = _attributes("R.func_attr", function.attrs) if function.attrs else []
        opening += [f"{name} = {value}" for name, value in self.declared.items()]
        opening += ["cls = Module"] if self.calls_siblings else []
        return [*decorator, *signature, *indented(opening + body)]

    def block(self, block: Block) -> list[str]:
        lines = []
        for var, value in block.bindings:
            for name, body in bodies_of(value).items():
                lines += self.body(name, body)
            text = self.expression(value)
            # A tuple's type can be long, and its fields show theirs when they are taken out.
            shown = isinstance(var.type, TensorType) or text == "()"
            annotation = f": {self.type(var.type)}" if shown else ""
            lines.append(f"{self.variable(var)}{annotation} = {text}{_remark(value)}")
        if not block.dataflow or not lines:
            return lines
        outputs = [self.variable(var) for var, _ in block.bindings if var in block.outputs]
        return ["with R.dataflow():", *indented(lines + listed("R.output(", outputs, ")"))]

    def body(self, name: str, body: Subgraph) -> list[str]:
        """A nested function, for the call that follows it."""
        identifier, outer = self.identifiers.fresh(name), self.variables
        self.variables = {}  # a body is closed, and two of them may share their parameters
        params = [f"{self.variable(param)}: {self.type(param.type)}" for param in body.params]
        function = Function(body.params, Tuple(body.results))
        lines = self.block(Block(tuple(function.bindings)))
        lines.append(f"return {self.expression(function.result)}")
        self.bodies[id(body)], self.variables = identifier, outer
        return [*listed(f"def {identifier}(", params, "):"), *indented(lines)]

    def variable(self, var: Var) -> str:
        if var not in self.variables:
            self.variables[var] = self.identifiers.fresh(var.name_hint)
        return self.variables[var]

    def symbol(self, name: Symbol | Bounded) -> str:
        if name not in self.dims:
            self.dims[name] = symbol(self.identifiers.fresh(name.name))
        return str(self.dims[name])

    def dim(self, dim: Any, quoted: bool = False) -> str:
        if not isinstance(dim, Poly):
            return spell(dim)
        names = [self.symbol(each) for each in symbols_of([dim])]
        if quoted:
            return quote(str(substitute(dim, self.dims)))
        self.declared.update(dict.fromkeys(names, "T.int64()"))
        for count in counts_of([dim]):
            bound = substitute(count.bound, self.dims)
            self.declared[self.symbol(count)] = f"T.bounded({quote(count.name)}, {bound})"
        return str(substitute(dim, self.dims))

    def type(self, type_: Type, quoted: bool = False) -> str:
        if isinstance(type_, TupleType):
            return f"R.Tuple({', '.join(self.type(field, quoted) for field in type_.fields)})"
        if quoted and counts_of(dims_of(type_)):  # a signature cannot name what the body finds
            return f'R.Tensor(dtype="{type_.dtype}", ndim={type_.ndim})'
        if isinstance(type_, ShapeType):
            return f"R.Shape([{', '.join(self.dim(dim, quoted) for dim in type_.dims)}])"
        shape = parenthesize([self.dim(dim, quoted) for dim in type_.shape])
        return f'R.Tensor({shape}, "{type_.dtype}")'

    def expression(self, node: Any) -> str:
        if isinstance(node, Var):
            return self.variable(node)
        if isinstance(node, Constant):
            return self.script.constant(node)
        if isinstance(node, Call):
            return f"{_op_name(op_of(node))}({', '.join(self.arguments(node))})"
        if isinstance(node, TupleItem):
            if isinstance(node.args[0], Tuple):
                return self.expression(node.args[0].args[node.index])
            return f"{self.expression(node.args[0])}[{node.index}]"
        if isinstance(node, Invoke):
            self.calls_siblings = True
            args = ", ".join(map(self.expression, node.args))
            return f"cls.{self.script.callee(node.callee)}({args})"
        if isinstance(node, Tuple):
            return parenthesize([self.expression(arg) for arg in node.args])
        if isinstance(node, Subgraph):
            return self.bodies[id(node)]
        if isinstance(node, TensorFunction):
            reference = self.script.loop_function(node)
            self.calls_siblings |= reference.startswith("cls.")
            return reference
        return self.dim(node)

    def arguments(self, call: Call) -> Iterator[str]:
        """Operands by position while that is possible, and what has its default not at all."""
        op, values = op_of(call), {**call.operands(), **call.attrs}
        by_position = True
        for name, role, _ in op.parameters:
            if name in op.defaults and _is_default(values[name], op.defaults[name]):
                by_position = False
                continue
            keyword_only = op.__signature__.parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
            is_setting = role == "attribute" and not isinstance(values[name], TensorFunction)
            by_position = by_position and not is_setting and not keyword_only
            text = spell(values[name], self.expression)
            yield text if by_position else f"{name}={text}"


def _is_default(value: Any, default: Any) -> bool:
    plain = default is None or isinstance(default, int | float | str | tuple)
    same_kind = plain and type(value) is type(default)
    return same_kind and Attrs({"": value}) == Attrs({"": default})


def _op_name(op: Op) -> str:
    path = op.name.split(".")
    prefixes = (".".join(path[:end]) for end in range(1, len(path)))
    reachable = (
        all(is_identifier(part) and not part.startswith("_") for part in path)
        and (path[0] not in relax.__all__ or getattr(relax, path[0]) is op)
        and not any(prefix in registered_ops() for prefix in prefixes)
    )
    return f"R.{op.name}" if reachable else f"R.op({quote(op.name)})"


def _remark(value: Expr) -> str:
    if isinstance(value, Call) and registered_ops().get(value.op.name) is not value.op:
        return "  # an earlier definition of this op; the text now names the latest"
    return ""
