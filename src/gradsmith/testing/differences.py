"""Checking compiled gradients against central differences."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.ir import Array, Expr, Function, IRModule, TensorType, Var, const, rewrite
from gradsmith.ir.dims import Atom, Dim, substitute, symbols_of
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.graph import flatten, is_call, unflatten
from gradsmith.ir.types import tensor_types
from gradsmith.ops.composite import expand
from gradsmith.ops.interpreter import evaluate
from gradsmith.ops.primitives.arithmetic import as_dtype_of, astype
from gradsmith.ops.primitives.reductions import reduce_sum
from gradsmith.passes.autodiff.expand import expand_gradients
from gradsmith.passes.autodiff.reverse import gradients
from gradsmith.testing.reference import bind, graph_of, nest

_FIRST_DRAWN_SIZE = 3


def check_grad(
    func: Function,
    inputs: Sequence[Any] | None = None,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    scale: float | None = None,
    mean: float = 0,
) -> None:
    """Raise AssertionError if a compiled gradient of `func` differs from central differences.

    The differences are taken in float64, whatever the function's dtypes. Floating inputs that are
    missing or None are seeded draws of `mean + scale * randn`, where `scale` defaults to 1. Results
    that are not one scalar are contracted with fixed random weights.
    """
    if not eps > 0:
        raise InvalidValueError(f"eps must be positive, not {eps}")
    params, result = graph_of(func)
    rng = np.random.default_rng(0)
    spread = 1 if scale is None else scale
    args = _completed(params, inputs, lambda shape: mean + spread * rng.standard_normal(shape))
    values, sizes = bind(params, args)
    wanted = [var for var in values if is_float(var.dtype)]
    if not wanted:
        raise InvalidTypeError(f"{func.name} has no floating parameter to differentiate by")
    tensors: Iterator[Expr] = iter(values)
    result = rewrite(result, replace={param: unflatten(param.type, tensors) for param in params})
    target, weights = _contracted(expand_gradients(result), sizes, rng)
    values |= weights

    adjoint = IRModule({"adjoint": Function(values, gradients(target, wanted))})
    # Imported here so that the other checks do not load LLVM.
    from gradsmith.relax import vm as machine

    compiled = machine.VirtualMachine(machine.compile(adjoint))["adjoint"](*values.values())
    estimates = _differences(target, values, sizes, wanted, eps)
    for var, found, expected in zip(wanted, compiled, estimates, strict=True):
        _compare(var.name_hint, np.asarray(found, np.float64), expected, atol, rtol)


def _completed(
    params: Sequence[Var], inputs: Sequence[Any] | None, draw: Callable[[Any], Array]
) -> list[Any]:
    """`inputs` with the missing ones drawn. Dimensions that none fixes get small, unequal sizes."""
    if inputs is not None and not isinstance(inputs, tuple | list):
        raise InvalidTypeError("inputs is a list, with an array or None for each parameter")
    args = [*(inputs or ())]
    args += [None] * (len(params) - len(args))
    pairs = list(zip(params, args, strict=False))
    given = [pair for pair in pairs if pair[1] is not None]
    _, sizes = bind([param for param, _ in given], [arg for _, arg in given])
    for position, (param, arg) in enumerate(pairs):
        if arg is not None:
            continue
        drawn = []
        for type_ in tensor_types(param.type):
            if not is_float(type_.dtype):
                raise InvalidValueError(
                    f"cannot draw a value for {param}, which is {param.type}",
                    hint="pass it in inputs, with None for the parameters to draw",
                )
            for name in symbols_of(type_.shape):
                sizes.setdefault(name, _FIRST_DRAWN_SIZE + len(sizes))
            drawn.append(draw(_concrete(type_, sizes)))
        (args[position],) = nest([param.type], iter(drawn))
    return args


def _concrete(type_: TensorType, sizes: dict[Atom, Dim]) -> tuple[int, ...]:
    return tuple(int(substitute(size, sizes)) for size in type_.shape)


def _contracted(
    result: Expr, sizes: dict[Atom, Dim], rng: np.random.Generator
) -> tuple[Expr, dict[Var, Array]]:
    """One scalar from `result`, and the weights in it. In a plain sum, errors could cancel."""
    outputs = [output for output in flatten(result) if is_float(output.dtype)]
    if not outputs:
        raise InvalidTypeError(f"the result {result.type} has nothing to differentiate")
    if len(outputs) == 1 and not outputs[0].ndim:
        return outputs[0], {}
    total: Expr = const(0, "float64")
    weights = {}
    for output in outputs:
        weight = Var("weights", TensorType(output.shape, "float64"))
        weights[weight] = rng.standard_normal(_concrete(output.tensor_type, sizes))
        total = total + reduce_sum(as_dtype_of(output, "float64") * weight)
    return total, weights


def _in_float64(node: Expr) -> Expr | None:
    if not isinstance(node.type, TensorType) or not is_float(node.dtype):
        return None
    return as_dtype_of(node.args[0] if is_call(node, astype) else node, "float64")


def _differences(
    target: Expr, values: dict[Var, Array], sizes: dict[Atom, Dim], wanted: list[Var], eps: float
) -> Iterator[Array]:
    """The gradients of `target`, from the interpreter and with all its arithmetic in float64."""
    wide = {var: Var(var.name_hint, TensorType(var.shape, "float64")) for var in wanted}
    target = rewrite(expand(target), _in_float64, replace=dict[Expr, Expr](wide.items()))
    point = values | {wide[var]: np.array(values[var], np.float64) for var in wanted}
    for var in wanted:
        x = point[wide[var]]
        estimate = np.empty(x.shape)
        for at in np.ndindex(x.shape):
            middle = x[at]
            x[at] = high = middle + eps
            above = float(evaluate(target, point, sizes))
            x[at] = low = middle - eps
            estimate[at] = (above - float(evaluate(target, point, sizes))) / (high - low)
            x[at] = middle
        yield estimate


def _compare(name: str, found: Array, expected: Array, atol: float, rtol: float) -> None:
    with np.errstate(invalid="ignore"):
        excess = np.abs(found - expected) - (atol + rtol * np.abs(expected))
    if wrong := np.count_nonzero(~(excess <= 0)):  # NaN on either side is wrong too
        at = np.unravel_index(np.argmax(excess), excess.shape)
        element = f"{name}[{', '.join(map(str, at))}]" if at else name
        raise AssertionError(
            f"the gradient for {element} is {found[at]:.8g}, but central differences give "
            f"{expected[at]:.8g} ({wrong} of {found.size} elements differ; this is the worst)"
        )
