"""The loops and branches of an exported program, whose bodies are graph modules."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.bodies import TracedBody
from gradsmith.frontends.torch import control
from gradsmith.frontends.torch.aliasing import MutableTensor
from gradsmith.frontends.torch.trees import leaves_of, mapped
from gradsmith.ir import Expr

# The outputs of a graph module on arguments.
Run: TypeAlias = Callable[[Any, Sequence[Any]], Any]


def _values(tensors: Any) -> list[Expr]:
    leaves = leaves_of(tensors)
    if not all(isinstance(each, MutableTensor) for each in leaves):
        raise UnsupportedError("it carries or gives something other than tensors")
    return [each.read() for each in leaves]


def _tracer(run: Run, module: Any, captures: Sequence[Any], skip: int = 1) -> control.Tracer:
    def function(*values: Expr) -> list[Expr]:
        args = [*map(MutableTensor, values[skip:]), *mapped(MutableTensor, held, Expr)]
        before = [(x, x.read()) for x in args if isinstance(x, MutableTensor)]
        results = _values(run(module, args))
        if any(x.read() is not value for x, value in before):
            raise UnsupportedError("its body changes a tensor from outside")
        return results

    held = mapped(MutableTensor.read, list(captures), MutableTensor)
    return partial(TracedBody, function)


def _cond(run: Run, predicate: Any, if_true: Any, if_false: Any, operands: Any) -> list[Expr]:
    branches = (_tracer(run, each, operands, skip=0) for each in (if_true, if_false))
    holds = predicate if isinstance(predicate, Expr) else _values(predicate)[0]
    return list(control.cond(holds, next(branches), next(branches), []))


def _scan(run: Run, combine: Any, first: Any, xs: Any, captures: Any) -> list[Expr]:
    return control.scan(_tracer(run, combine, captures), _values(first), _values(xs))


def _while_loop(run: Run, condition: Any, body: Any, first: Any, captures: Any) -> list[Expr]:
    tracers = _tracer(run, condition, captures), _tracer(run, body, captures)
    return control.while_loop(*tracers, _values(first))


CONTROL_FLOW: dict[str, Callable[..., list[Expr]]] = {
    "cond": _cond,
    "scan": _scan,
    "while_loop": _while_loop,
}
