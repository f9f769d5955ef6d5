"""The backend of `torch.compile(model, backend="gradsmith")`, which an entry point registers.

Dynamo supplies the guards and the graph breaks. Each of its graphs is traced at its first call, as
`gs.jit` traces a step, so that composite ops arrive whole and the gradients are our own.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from gradsmith.dynamo.graph import CompiledGraph
from gradsmith.dynamo.recurrence import take_recurrent_layers
from gradsmith.errors import InvalidValueError

__all__ = ["backend"]


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """A function that runs one of Dynamo's graphs. Every `mode` gives the same code."""
    if options:
        raise InvalidValueError(f"the gradsmith backend has no option {next(iter(options))!r}")
    return CompiledGraph(module).__call__


take_recurrent_layers(backend)
