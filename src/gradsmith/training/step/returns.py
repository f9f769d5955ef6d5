"""What `update` can return besides the loss."""

from collections.abc import Sequence
from typing import Any

from gradsmith.errors import InvalidValueError
from gradsmith.ir import Graph, Tuple
from gradsmith.ir.graph import field
from gradsmith.ir.routine import Routine

RETURNS = ("loss", "predictions", "grad_norm")  # the results of `Step.reporting`


def as_returns(given: Any) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not names or any(n not in RETURNS for n in names):
        raise InvalidValueError(f"returns takes one or several of {RETURNS}, not {given!r:.80}")
    return tuple(names)


def returning(reporting: Routine, names: Sequence[str]) -> Routine:
    """The step with the loss, which holds the checks, and then `names` as its results."""
    params, results = reporting.graph
    chosen = [field(results, RETURNS.index(name)) for name in ("loss", *names)]
    return reporting._replace(graph=Graph(params, Tuple(chosen)))
