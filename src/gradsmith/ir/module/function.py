"""Functions: parameters, blocks of bindings in A-normal form, and a result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.ir import hooks
from gradsmith.ir.counts import definitions, with_definitions
from gradsmith.ir.graph import Graph, on_images, postorder, rewrite
from gradsmith.ir.nodes import Constant, Expr, Tuple, Var, as_expr
from gradsmith.ir.origin import NOWHERE, located
from gradsmith.ir.types import Type


class Binding(NamedTuple):
    """`var = value`. The arguments of `value` are variables, constants or tuples of those."""

    var: Var
    value: Expr


class Block(NamedTuple):
    """Bindings in order. Of a dataflow block's variables, only `outputs` are visible after it."""

    bindings: tuple[Binding, ...]
    dataflow: bool = False
    outputs: frozenset[Var] = frozenset()


def bind_nested(expr: Expr, bound: dict[Expr, Expr], bindings: list[Binding]) -> Expr:
    """Bind the calls in `expr` to variables, innermost first, and return what stands for it.

    `bound` remembers the calls already bound, so that a shared one is bound once.
    """
    for node in postorder([expr], stop=bound):
        if isinstance(node, Var | Constant):
            bound[node] = node
            continue
        value = on_images(node, bound)
        if isinstance(node, Tuple):
            bound[node] = value
        else:
            bound[node] = var = Var(node.origin.name or "lv", node.type)
            bindings.append(Binding(var, value))
    return bound[expr]


class Function:
    """`Function(params, expr)` computes `expr`, which may nest calls, in one dataflow block."""

    __slots__ = ("attrs", "blocks", "name", "params", "result")
    params: tuple[Var, ...]
    blocks: tuple[Block, ...]
    result: Expr  # a variable, a constant or a tuple of those
    attrs: Mapping[str, Any]
    name: str

    def __init__(
        self,
        params: Iterable[Var],
        expr: Any,
        *,
        blocks: Sequence[Block] | None = None,
        attrs: Mapping[str, Any] | None = None,
        name: str = "main",
    ) -> None:
        self.params = tuple(params)
        if not all(isinstance(param, Var) for param in self.params):
            raise InvalidTypeError(f"a function's parameters are variables, not {self.params}")
        self.result, self.name = as_expr(expr), name
        self.attrs = MappingProxyType(dict(attrs or {}))
        if blocks is None:
            bindings: list[Binding] = []
            self.result = bind_nested(self.result, {}, bindings)
            outputs = frozenset(var for var, _ in bindings).intersection(postorder([self.result]))
            blocks = [Block(tuple(bindings), True, outputs)] if bindings else []
        self.blocks = tuple(blocks)

    @property
    def ret_type(self) -> Type:
        return self.result.type

    ret_struct_info = ret_type

    @property
    def bindings(self) -> Iterator[Binding]:
        return (binding for block in self.blocks for binding in block.bindings)

    def with_attr(self, key: str, value: Any) -> Function:
        attrs = {**self.attrs, key: value}
        return Function(self.params, self.result, blocks=self.blocks, attrs=attrs, name=self.name)

    def graph(self) -> Graph:
        """The result as one expression over the parameters. Aliases and dead bindings vanish."""
        values: dict[Expr, Expr] = {param: param for param in self.params}

        def resolve(node: Expr) -> Expr:
            if isinstance(node, Var):
                if node not in values:
                    raise InvalidValueError(f"{self.name} uses {node}, which it does not define")
                return values[node]
            return node.with_args([resolve(arg) for arg in node.args])

        for var, value in self.bindings:
            with located(value.origin._replace(name=value.origin.name or var.name_hint)):
                values[var] = resolve(value)
        with located(NOWHERE):
            result = with_definitions(resolve(self.result), definitions(values.values()))
            return Graph(self.params, rewrite(result))

    def script(self) -> str:
        return hooks.script(self)

    def show(self) -> None:
        print(self.script())

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.params, self.result, self.blocks, dict(self.attrs), self.name)

    def __repr__(self) -> str:
        params = ", ".join(f"{param}: {param.type}" for param in self.params)
        return f"<function {self.name}({params}) -> {self.ret_type}>"


def _restore(
    params: Sequence[Var], result: Expr, blocks: Sequence[Block], attrs: dict[str, Any], name: str
) -> Function:
    return Function(params, result, blocks=blocks, attrs=attrs, name=name)
