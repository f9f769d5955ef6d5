"""`torch.cond`, `scan` and `while_loop`, on functions that a tracer has made of their bodies."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from typing import Any, TypeAlias

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.bodies import TracedBody
from gradsmith.frontends.torch.patching import in_this_thread
from gradsmith.frontends.trip_counts import UNCOUNTED_STEPS, Carried, counted_steps
from gradsmith.ir import Expr, TensorType, Type, const, rewrite
from gradsmith.ops import op
from gradsmith.ops.tensor.shapes import reshaped

# From the types of a function's tensors to its body. Those of a loop take the step's number first.
Tracer: TypeAlias = Callable[[Iterable[Type]], TracedBody]
NAMES = ("cond", "scan", "while_loop")
_STEP = TensorType((), "int64")


def handled_by(tracer: Any) -> AbstractContextManager[None]:
    """A block in which each op calls the method of its name, and Dynamo compiles no body."""
    package = "torch._higher_order_ops"
    replacements = [(import_module(f"{package}.utils"), "_hop_compile_and_call", _called)]
    for name in NAMES:
        own = partial(_instead, getattr(tracer, name))
        replacements.append((import_module(f"{package}.{name}"), f"{name}_op", own))
    return in_this_thread(replacements)


def _called(_: Any, function: Any, args: Any, kwargs: Any = None) -> Any:
    return function(*args, **kwargs or {})


def _instead(own: Callable[..., Any], _: Any, *args: Any, **kwargs: Any) -> Any:
    return own(*args, **kwargs)


def _truth(x: Expr) -> Expr:
    return reshaped(x, ()).astype("bool")


def cond(predicate: Expr, if_true: Tracer, if_false: Tracer, operands: Sequence[Expr]) -> Any:
    first, second = (trace(x.type for x in operands) for trace in (if_true, if_false))
    return op.cond(_truth(predicate), first, second, *operands)


def scan(combine: Tracer, first: Sequence[Expr], xs: Sequence[Expr]) -> list[Expr]:
    """The last carry, and then the stacked outputs."""
    slices = (TensorType(x.shape[1:], x.dtype) for x in xs)
    body = combine([_STEP, *(x.type for x in first), *slices])

    def step(carry: list[Expr], given: list[Expr]) -> tuple[list[Expr], list[Expr]]:
        results = body(given[0], *carry, *given[1:])
        return results[: len(first)], results[len(first) :]

    final, ys = op.scan(step, list(first), [op.iota(xs[0].shape[0]), *xs])
    return [*final, *ys]


def while_loop(condition: Tracer, advance: Tracer, first: Sequence[Expr]) -> list[Expr]:
    test, body = (trace([_STEP, *(x.type for x in first)]) for trace in (condition, advance))
    if len(test.results) != 1 or len(body.results) != len(first):
        raise UnsupportedError("its condition must give one tensor, and its body one for each")
    holds = rewrite(test.results[0], replace=dict(zip(test.params, body.params, strict=True)))
    carried: dict[Expr, Carried] = {}
    carried.update(zip(body.params[1:], map(Carried, first, body.results), strict=True))
    bound = counted_steps(holds, carried)
    _, *final = op.while_loop(
        lambda state: _truth(*test(*state)),
        lambda state: [state[0] + 1, *body(*state)],
        [const(0, "int64"), *first],
        max_steps=UNCOUNTED_STEPS if bound is None else bound,
    )
    return list(final)
