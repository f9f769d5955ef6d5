"""The value of a loss on arrays whose rows are spread over ranks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from gradsmith.distributed.config import ParallelConfig
from gradsmith.distributed.mpi import digest, join
from gradsmith.distributed.program import MeshProgram
from gradsmith.errors import ShapeError
from gradsmith.ir import Array, Function, TensorType
from gradsmith.ir.dims import Atom, Dim, Symbol, substitute
from gradsmith.ir.module.equality import structural_equal
from gradsmith.runtime.memory import Memory

if TYPE_CHECKING:
    from gradsmith.training.loss.base import Loss

_ROWS = Symbol("rows")
_recent: deque[tuple[ParallelConfig, Function, MeshProgram, Memory]] = deque(maxlen=16)


def spread_value(
    loss: Loss,
    arrays: Mapping[str, Array],
    types: Mapping[str, TensorType],
    function_of: Callable[[dict[str, Any]], Function],
) -> Any:
    """The loss over every rank's `arrays`. `function_of` makes it for types by name."""
    config = loss.parallel_config
    assert config is not None
    ranks = join(config)
    with ranks.world.failing_together():
        symbolic = _with_rows(loss, types)
        rows: dict[Atom, Dim] = {_ROWS: len(next(iter(arrays.values())))}
        args = [
            x if x.ndim == t.ndim else x.reshape([int(substitute(d, rows)) for d in t.shape])
            for x, t in zip(arrays.values(), symbolic.values(), strict=True)
        ]
        function = function_of(symbolic)
        for known_config, known, program, memory in tuple(_recent):
            if known_config == config and structural_equal(known, function):
                return program(memory, *args)
        purpose = f"compute {loss.loss_name} {digest(function.script()):08x} of {symbolic}"
        program, memory = MeshProgram(purpose, function.graph(), "native", config, ranks), Memory()
        _recent.appendleft((config, function, program, memory))
        return program(memory, *args)


def _with_rows(loss: Loss, types: Mapping[str, TensorType]) -> dict[str, TensorType]:
    """`types` with a name for the first axis of those that have a row for each prediction."""

    def by_row(type_: TensorType) -> TensorType:
        return TensorType((_ROWS.dim, *type_.shape[1:]), type_.dtype)

    first = next(iter(types.values()))
    named = {name: by_row(types[name]) for name in list(types)[: loss.num_backbone_outputs]}
    targets = loss.target_types(*named.values())
    if not first.ndim or any(each.shape[:1] != (_ROWS.dim,) for each in targets.values()):
        raise ShapeError(f"ranks share the first axis, which for {first} is not one of rows")
    for name, type_ in list(types.items())[len(named) :]:
        wanted = targets.get(name, first)
        if name == "mask" and type_.ndim != wanted.ndim:  # which may come in any shape
            named[name] = TensorType(wanted.shape, type_.dtype)
        elif type_.ndim == wanted.ndim and (name in targets or type_.shape[0] == first.shape[0]):
            named[name] = by_row(type_)
        else:
            named[name] = type_
    return named
