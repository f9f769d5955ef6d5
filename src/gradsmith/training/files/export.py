"""A trainer on its way to a device and back."""

import os
import warnings
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.export.library import library_files
from gradsmith.export.model import Model, frozen_digest
from gradsmith.export.stamps import is_as_stamped, state_stamp
from gradsmith.files import FileError, PathLike, as_path, make_folder, reading, replacing
from gradsmith.ir import Graph, apply_graph
from gradsmith.ir.graph import field
from gradsmith.ir.routine import Role, Routine
from gradsmith.names import listed
from gradsmith.ops import op
from gradsmith.target import Target, resolve_target
from gradsmith.training.engine.engine import Engine
from gradsmith.training.files.checkpoint import Checkpoint, read_checkpoint, read_device_state
from gradsmith.training.files.migration import first_digest, first_state, migrated
from gradsmith.training.fit.position import Position
from gradsmith.training.step.routines import LR, WEIGHTS


def export_library(
    engine: Engine,
    folder: PathLike,
    target: str | Target,
    name: str,
    max_dims: Mapping[str, int] | None,
    overwrite: bool,
) -> None:
    if engine.config is not None:
        raise UnsupportedError(
            "a step that is spread over ranks cannot be exported",
            hint="save it, and load that into a trainer without parallel_config",
        )
    place, machine = as_path(folder), resolve_target(target)
    with engine.lock:
        engine.require_weights()
        model = Model(
            engine.train.routine,
            engine.memory,
            engine.step.optimizer,
            {entry.name: entry.aliases for entry in engine.having(WEIGHTS)},
            LR,
            engine.predict.routine,
            _loss_of_one_batch(engine.evaluate.routine),
            first_state(engine, engine.step.optimizer),
        )
        options = replace(engine.train.options, target=machine)
        contents = library_files(model, options, name, max_dims)
    write_library(place, name, contents, overwrite)


def write_library(
    folder: Path, name: str, contents: Mapping[str, bytes | bytearray], overwrite: bool
) -> None:
    """Write the library's files. None is replaced until all are written."""
    if not overwrite and (present := [f for f in contents if os.path.lexists(folder / f)]):
        raise FileError(f"{folder} already has {listed(present)}")
    make_folder(folder)
    if kept := [f for f, data in contents.items() if is_as_stamped(data) and _is_users(folder / f)]:
        message = f"kept your own {listed(kept)} in {folder}; delete a file to get the example's"
        warnings.warn(message, stacklevel=4)
    _keep_trained_state(folder, name)
    with ExitStack() as pending:
        for file, data in contents.items():
            if file not in kept:
                pending.enter_context(replacing(folder / file)).write_bytes(data)


def _keep_trained_state(folder: Path, name: str) -> None:
    """Copy the state file aside if a device has saved over the one that was exported."""
    path, header = folder / f"{name}.state", folder / f"{name}.h"
    if not (os.path.isfile(path) and os.path.isfile(header)):
        return
    with reading(path):
        state = path.read_bytes()
    with reading(header):
        if state_stamp(state).encode() in header.read_bytes():
            return
    with replacing(copy := folder / f"{name}.{zlib.crc32(state):08x}.state") as draft:
        draft.write_bytes(state)
    warnings.warn(f"{path} may hold a device's training, so it is kept as {copy}", stacklevel=5)


def _is_users(path: Path) -> bool:
    """Whether a file with the name of one of the example's has been edited, or was never ours."""
    if not os.path.isfile(path):
        return False
    with reading(path):
        return not is_as_stamped(path.read_bytes())


def _loss_of_one_batch(evaluate: Routine) -> Routine:
    """`evaluate` from totals of zero, giving only the loss."""
    graph, totals = evaluate.graph, evaluate.arguments[-1]
    args = [op.zeros(p.shape, p.dtype) if p is totals else p for p in graph.params]
    params = tuple(param for param in graph.params if param is not totals)
    return evaluate._replace(graph=Graph(params, field(apply_graph(graph, args), 1)))


def read_saved(engine: Engine, path: PathLike) -> Checkpoint:
    """A checkpoint, or a library's state with the frozen weights that `engine` has."""
    if (state := read_device_state(path)) is None:
        checkpoint = read_checkpoint(path)
        return checkpoint._replace(arrays=migrated(checkpoint.arrays, engine.entries, path))
    frozen = [entry.name for entry in engine.having([Role.FROZEN])]
    with engine.lock:
        engine.require_weights(frozen)
        arrays = migrated(state.arrays, engine.entries, path)
        same_slots = engine.entries.keys() - frozen == arrays.keys()
        digest = state.frozen_digest
        # Any other difference is one that `restore` can name.
        if same_slots and digest != frozen_digest(engine.memory) and digest != first_digest(engine):
            raise InvalidValueError(
                f"{path} was trained with other frozen weights than this trainer's",
                hint="a library's state leaves them out: give them first, with load_params",
            )
        arrays = {name: engine.memory.view(name) for name in frozen} | arrays
    return Checkpoint(arrays, state.optimizer, Position())
