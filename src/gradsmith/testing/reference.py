"""Running a function on NumPy, to have something to compare the compiler with."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradsmith.errors import InvalidTypeError
from gradsmith.ir import Array, Function, Graph, IRModule, TensorType, Type, Var
from gradsmith.ir.dims import Atom, Dim
from gradsmith.ir.unify import Match, solve_dims
from gradsmith.ops.interpreter import evaluate
from gradsmith.passes.autodiff.expand import expand_gradients
from gradsmith.runtime.arrays import as_argument
from gradsmith.training.data.arguments import tensors_in


def interpret(func: Function | IRModule, *args: Any) -> Any:
    """`interpret(function, *arrays)` or `interpret(module, name, *arrays)`: the result, by NumPy.

    It is an array or nested tuples of arrays. Nothing is compiled.
    """
    if isinstance(func, IRModule):
        if not args or not isinstance(args[0], str):
            raise InvalidTypeError("after a module, interpret takes the name of a function")
        graph, args = func.graph(args[0]), args[1:]
    else:
        graph = graph_of(func)
    leaves, sizes = bind(graph.params, args)
    values = nest([param.type for param in graph.params], iter(leaves.values()))
    result = expand_gradients(graph.result)
    return _copied(evaluate(result, dict(zip(graph.params, values, strict=True)), sizes))


def graph_of(func: Function) -> Graph:
    """The graph of a function that stands alone."""
    if not isinstance(func, Function):
        raise InvalidTypeError(f"expected a Function, not {func!r:.80}")
    return IRModule({func.name: func}).graph(func.name)


def bind(params: Sequence[Var], args: Sequence[Any]) -> tuple[dict[Var, Array], dict[Atom, Dim]]:
    """A new variable for each tensor in the arguments, and the values of the dimensions."""
    if len(args) != len(params):
        names = ", ".join(param.name_hint for param in params)
        raise InvalidTypeError(f"expected the arguments ({names}), but got {len(args)}")
    leaves = {
        Var(name, type_): as_argument(value, type_, name)
        for param, arg in zip(params, args, strict=True)
        for name, type_, value in tensors_in(param.name_hint, param.type, arg)
    }
    matches = [Match(var.name_hint, var.shape, array.shape) for var, array in leaves.items()]
    return leaves, solve_dims(matches)


def nest(types: Sequence[Type], leaves: Iterator[Any]) -> tuple[Any, ...]:
    """`leaves` grouped into tuples as `types` are."""
    return tuple(
        next(leaves) if isinstance(type_, TensorType) else nest(type_.fields, leaves)
        for type_ in types
    )


def _copied(value: Any) -> Any:
    """Views of the arguments and of constants become the caller's own arrays."""
    return tuple(map(_copied, value)) if isinstance(value, tuple) else np.array(value)
