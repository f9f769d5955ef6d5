"""Calling one function of a module from another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradsmith.errors import InvalidTypeError
from gradsmith.ir.module.function import Function
from gradsmith.ir.nodes import Expr, Invoke, as_expr
from gradsmith.ir.types import Type, substitute_type
from gradsmith.ir.unify import unify


@dataclass(frozen=True)
class Callee:
    """A function of a module. Calling it gives a typed `Invoke`."""

    name: str
    function: Function

    def __call__(self, *args: Any) -> Expr:
        values = [as_expr(arg) for arg in args]
        return Invoke(self.name, values, self.result_type([value.type for value in values]))

    def result_type(self, given: Sequence[Type]) -> Type:
        params = self.function.params
        if len(given) != len(params):
            names = ", ".join(param.name_hint for param in params)
            raise InvalidTypeError(
                f"{self.name}({names}) takes {len(params)} arguments, but got {len(given)}"
            )
        labels = [f"{self.name}'s argument {param.name_hint}" for param in params]
        sizes = unify(labels, [param.type for param in params], given)
        return substitute_type(self.function.ret_type, sizes)
