"""A trainer on its way to a device and back."""

import os
from collections.abc import Mapping
from contextlib import ExitStack

from gradsmith.errors import InvalidValueError
from gradsmith.export import state_file
from gradsmith.export.library import library_files
from gradsmith.export.model import Model, frozen_digest
from gradsmith.files import FileError, PathLike, as_path, make_folder, reading, replacing
from gradsmith.ir import Graph, apply_graph
from gradsmith.ir.graph import field
from gradsmith.ops import op
from gradsmith.passes.names import listed
from gradsmith.runtime.pipeline import Source
from gradsmith.target import Target, resolve_target
from gradsmith.training.checkpoint import Checkpoint, read_checkpoint
from gradsmith.training.engine import Engine
from gradsmith.training.position import Position
from gradsmith.training.step import LR, WEIGHTS, Role


def export_library(
    engine: Engine,
    folder: PathLike,
    target: str | Target,
    name: str,
    max_dims: Mapping[str, int] | None,
    overwrite: bool,
) -> None:
    """Write the library's files. None is replaced until all are written."""
    place, machine = as_path(folder), resolve_target(target)
    with engine.lock:
        engine.require_weights()
        model = Model(
            engine.train.source,
            engine.predict.source,
            _loss_of_one_batch(engine.evaluate.source),
            engine.memory,
            engine.step.optimizer,
            {entry.name: entry.aliases for entry in engine.having(WEIGHTS)},
            LR,
        )
        contents = library_files(model, machine, name, max_dims, engine.memory_limit)
    if not overwrite and (present := [f for f in contents if os.path.lexists(place / f)]):
        raise FileError(f"{folder} already has {listed(present)}")
    make_folder(folder)
    with ExitStack() as pending:
        for file, data in contents.items():
            pending.enter_context(replacing(place / file)).write_bytes(data)


def _loss_of_one_batch(evaluate: Source) -> Source:
    """`evaluate` from totals of zero, giving only the loss."""
    graph, totals = evaluate.graph, evaluate.arguments[-1]
    args = [op.zeros(p.shape, p.dtype) if p is totals else p for p in graph.params]
    params = tuple(param for param in graph.params if param is not totals)
    return evaluate._replace(graph=Graph(params, field(apply_graph(graph, args), 1)))


def read_saved(engine: Engine, path: PathLike) -> Checkpoint:
    """A checkpoint, or a library's state with the frozen weights that `engine` has."""
    with reading(path) as source, source.open("rb") as file:
        start = file.read(len(state_file.MAGIC))
        data = start + file.read() if start == state_file.MAGIC else None
    if data is None:
        return read_checkpoint(path)
    state = state_file.decode(data, str(path))
    frozen = [entry.name for entry in engine.having([Role.FROZEN])]
    with engine.lock:
        if frozen:
            engine.require_weights(frozen)
        same_slots = engine.entries.keys() - frozen == state.arrays.keys()
        # Any other difference is one that `restore` can name.
        if same_slots and state.frozen_digest != frozen_digest(engine.memory):
            raise InvalidValueError(
                f"{path} was trained with other frozen weights than this trainer's",
                hint="a library's state leaves them out: give them first, with load_params",
            )
        arrays = {name: engine.memory.view(name) for name in frozen} | dict(state.arrays)
    return Checkpoint(arrays, state.optimizer, Position())
