"""Modules: named functions, attributes, and the weights that came with a model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.ir import hooks
from gradsmith.ir.counts import with_own_counts
from gradsmith.ir.graph import Graph, rewrite
from gradsmith.ir.module.function import Function
from gradsmith.ir.nodes import Array, Expr, Invoke
from gradsmith.ir.unify import unify


@dataclass(frozen=True, eq=False)
class Weight:
    """The starting value of the backbone's parameter of the same name.

    A "parameter" trains, a "frozen" one does not, and a "state" is updated by the backbone itself.
    `aliases` are the other names of a tied weight.
    """

    array: Array
    role: Literal["parameter", "frozen", "state"] = "parameter"
    aliases: tuple[str, ...] = ()
    copy_of: str | None = None  # the weight that a file stored in its place, since they were equal
    is_mask: bool = False  # it is frozen because it holds only zeros and ones


class IRModule:
    """An immutable set of functions. `weights` stay out of equality, script text and cache keys."""

    __slots__ = ("attrs", "functions", "weights")

    def __init__(
        self,
        functions: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Any] | None = None,
        weights: Mapping[str, Weight] | None = None,
    ) -> None:
        # A value is a Function or, after LegalizeOps, a loop function.
        self.functions: Mapping[str, Any] = MappingProxyType(dict(functions or {}))
        self.attrs: Mapping[str, Any] = MappingProxyType(dict(attrs or {}))
        self.weights: Mapping[str, Weight] = MappingProxyType(dict(weights or {}))

    @staticmethod
    def from_expr(function: Function) -> IRModule:
        """A module of one function, named by its `global_symbol` or else "main"."""
        if not isinstance(function, Function):
            raise InvalidTypeError(f"from_expr takes a Function, not {function!r}")
        return IRModule({function.attrs.get("global_symbol", "main"): function})

    def __getitem__(self, name: str) -> Function:
        if name not in self.functions:
            known = ", ".join(self.functions) or "none"
            raise InvalidValueError(f"the module has no function {name!r}; it has {known}")
        function: Function = self.functions[name]
        return function

    def __contains__(self, name: object) -> bool:
        return name in self.functions

    def __iter__(self) -> Iterator[str]:
        return iter(self.functions)

    def with_attr(self, key: str, value: Any) -> IRModule:
        return IRModule(self.functions, {**self.attrs, key: value}, self.weights)

    def with_functions(self, functions: Mapping[str, Any]) -> IRModule:
        """This module with `functions` added or replaced."""
        return IRModule({**self.functions, **functions}, self.attrs, self.weights)

    def with_weights(self, weights: Mapping[str, Weight]) -> IRModule:
        """This module with `weights` in place of its own."""
        return IRModule(self.functions, self.attrs, weights)

    def graph(self, name: str, _callers: tuple[str, ...] = ()) -> Graph:
        """The graph of a function, with its calls of other functions inlined."""
        if name in _callers:
            raise InvalidValueError(f"{name} calls itself, through {' -> '.join(_callers)}")
        if not isinstance(self[name], Function):
            raise InvalidTypeError(f"{name} is a loop function; call it through R.call_tir")
        callees: dict[str, Graph] = {}

        def inline(node: Expr) -> Expr | None:
            if not isinstance(node, Invoke):
                return None
            if node.callee not in callees:
                callees[node.callee] = self.graph(node.callee, (*_callers, name))
            params, result = callees[node.callee]
            return apply_graph(Graph(params, with_own_counts(result)), node.args)

        params, result = self[name].graph()
        return Graph(params, rewrite(result, inline))

    def script(self) -> str:
        return hooks.script(self)

    def show(self) -> None:
        print(self.script())

    def __reduce__(self) -> tuple[Any, ...]:
        return IRModule, (dict(self.functions), dict(self.attrs), dict(self.weights))

    def __repr__(self) -> str:
        return f"<module of {', '.join(self.functions) or 'no functions'}>"


def apply_graph(graph: Graph, args: Sequence[Expr]) -> Expr:
    """The result of `graph` on `args`, whose shapes give its named dimensions their values."""
    if len(args) != len(graph.params):
        names = ", ".join(param.name_hint for param in graph.params)
        raise InvalidTypeError(f"expected the arguments ({names}), but got {len(args)}")
    sizes = unify(
        [param.name_hint for param in graph.params],
        [param.type for param in graph.params],
        [arg.type for arg in args],
    )
    renamed = {name: size for name, size in sizes.items() if size != name.dim}
    return rewrite(graph.result, replace=dict(zip(graph.params, args, strict=True)), sizes=renamed)
