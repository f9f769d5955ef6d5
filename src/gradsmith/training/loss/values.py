"""The value of a loss on arrays, in one process or with their rows spread over ranks."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gradsmith.distributed.config import ParallelConfig
from gradsmith.distributed.mpi import Ranks, digest, is_alone, join
from gradsmith.distributed.program import MeshProgram
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.ir import Array, Function
from gradsmith.ir.dims import Atom, Dim, Symbol, substitute
from gradsmith.ir.module.equality import structural_equal
from gradsmith.ir.routine import Routine
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program
from gradsmith.target import host_target

_ROWS = Symbol("rows")
_MOST_KEPT = 16  # more losses and shapes than one loop scores
_recent: deque[tuple[ParallelConfig | None, Function, Callable[..., Any]]] = deque(
    maxlen=_MOST_KEPT
)


def value_of(
    function_for: Callable[[Dim | None], Function],
    arrays: Sequence[Array],
    config: ParallelConfig | None,
) -> Any:
    """The loss of `arrays`, or of every rank's.

    `function_for(rows)` is the loss for any number of `rows`, or with None for these very shapes.
    """
    if config is None or is_alone(config):
        return _compiled(function_for(None))(*arrays)
    ranks = join(config)
    with ranks.world.failing_together():
        function = function_for(_ROWS.dim)
        rows: dict[Atom, Dim] = {_ROWS: len(arrays[0])}
        args = [
            x
            if x.ndim == param.ndim
            else x.reshape([int(substitute(d, rows)) for d in param.shape])
            for x, param in zip(arrays, function.params, strict=True)
        ]
        return _compiled(function, config, ranks)(*args)


def _compiled(
    function: Function, config: ParallelConfig | None = None, ranks: Ranks | None = None
) -> Callable[..., Any]:
    """`function` as native code. A loop that scores batch after batch compiles only once."""
    for known_config, known, run in tuple(_recent):
        if known_config == config and structural_equal(known, function):
            return run
    routine, options = Routine(function.graph()), CompileOptions(host_target())
    if config is None or ranks is None:
        program = Program(routine, options)
    else:
        types = {param.name_hint: param.type for param in function.params}
        purpose = f"compute {function.name} {digest(function.script()):08x} of {types}"
        program = MeshProgram(purpose, routine, options, config, ranks)
    run = partial(program, Memory())
    _recent.appendleft((config, function, run))
    return run
