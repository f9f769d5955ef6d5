"""What a trainer keeps in Python, beside the step's arrays, and how both are saved and loaded."""

from __future__ import annotations

import copy
import hashlib
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from gradsmith.errors import InvalidValueError, NonFiniteError
from gradsmith.files import FileError, PathLike, reading, writable
from gradsmith.frontends.backbone import TRANSFORMERS
from gradsmith.ir import Array, IRModule
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.routine import Role, StateVar
from gradsmith.names import listed
from gradsmith.training.data.columns import Columns
from gradsmith.training.data.keys import Untraced, untraced_of
from gradsmith.training.engine.engine import Engine
from gradsmith.training.files.checkpoint import (
    Best,
    Checkpoint,
    RunSettings,
    restore,
    write_checkpoint,
)
from gradsmith.training.fit.position import Position
from gradsmith.training.lora import alpha_of
from gradsmith.training.schedule import Sampled, Schedule, is_built_in
from gradsmith.training.step.routines import STEP

_HASHED_BYTES = 1 << 20  # enough to hold a file's header, and with it the checksum of the rest
_CALLER = 4  # frames from a warning up to the line that called `Trainer.load`


class ScheduleError(InvalidValueError):
    """A run's schedule was code, which the trainer that resumes it does not have."""


@dataclass
class RunState:
    lora_alpha: float | None = None
    unbounded: Collection[str] = ()  # the states that start infinite, as a running minimum does
    untraced: Untraced = None
    described: str | None = None  # the JSON of a model from transformers
    schedule: Schedule | None = None
    best: Best | None = None
    position: Position = field(default_factory=Position)
    columns: Columns = field(default_factory=Columns)
    draws: int = 0  # of `xavier_uniform_init_params`
    own_files: dict[str, bytes] = field(default_factory=dict)  # as last loaded or written

    @staticmethod
    def of(engine: Engine, module: IRModule) -> RunState:
        states = [each.name for each in engine.having([Role.STATE]) if each.name in module.weights]
        unbounded = [name for name in states if np.isinf(module.weights[name].array).any()]
        return RunState(
            alpha_of(module), unbounded, untraced_of(module), module.attrs.get(TRANSFORMERS)
        )

    def save(
        self, engine: Engine, path: PathLike, overwrite: bool, self_contained: bool | None
    ) -> None:
        """Write a checkpoint. Every rank brings its parts, and the first one writes the file."""
        with engine.failing_together():
            checkpoint = self._capture(engine, self_contained)
            if damaged := self._damaged(engine.entries, checkpoint.arrays):
                raise NonFiniteError(
                    f"{path} was not written, because of NaN or infinity in {listed(damaged, 3)}",
                    hint="load the last checkpoint, or set those values with load_params or "
                    "load_states",
                )
            if engine.rank == 0:
                if not overwrite:
                    self.require_own(path)
                write_checkpoint(path, checkpoint)
                self._own(path)
            engine.from_every_rank("finish saving", None)

    def _capture(self, engine: Engine, self_contained: bool | None) -> Checkpoint:
        with engine.lock:
            engine.require_weights()
            omitted = {
                each.name: engine.digest(each.name)
                for each in engine.having([Role.FROZEN])
                if (engine.is_in_file(each.name) if self_contained is None else not self_contained)
            }
            arrays = {name: engine.lent(name) for name in engine.entries if name not in omitted}
            schedule: Schedule | Sampled | None = self.schedule
            if self.schedule is not None and not is_built_in(self.schedule):
                schedule = Sampled.of(self.schedule, int(arrays[STEP]))
            settings = RunSettings(schedule, self.lora_alpha, dict(self.columns.names), omitted)
            position = copy.deepcopy(self.position)
            best = self.best if position.records else None
            return Checkpoint(arrays, engine.step.optimizer, position, settings, best)

    def _damaged(self, entries: Mapping[str, StateVar], arrays: Mapping[str, Array]) -> list[str]:
        def is_sound(entry: StateVar) -> bool:
            # A frozen weight may be a mask of -inf.
            if entry.role == Role.FROZEN or entry.name in self.unbounded or np.isinf(entry.start):
                return not np.isnan(arrays[entry.name]).any()
            return bool(np.isfinite(arrays[entry.name]).all())

        floating = (entries[name] for name in arrays if is_float(entries[name].type.dtype))
        return [entry.name for entry in floating if not is_sound(entry)]

    def load(
        self, engine: Engine, checkpoint: Checkpoint, path: PathLike, keep_schedule: bool
    ) -> None:
        """Take the whole of `checkpoint`, which was read from `path`, or raise and take none."""
        settings, schedule = checkpoint.settings, self.schedule
        if settings is not None:
            settings.require_alpha(self.lora_alpha, path)
            if not keep_schedule:
                schedule = self._schedule_for(settings.schedule, path)
        with engine.lock:
            restore(engine, checkpoint, path)
            replaced = self.schedule is not None and self.schedule != schedule
            self.position, self.schedule, self.best = checkpoint.position, schedule, checkpoint.best
            self.columns.names |= settings.columns if settings else {}
        self._own(path)
        if replaced:
            warnings.warn(
                f"the run in {path} has {schedule or 'a constant rate'}, which replaces this "
                "trainer's schedule; pass keep_schedule=True to change the run's",
                stacklevel=_CALLER,
            )

    def _schedule_for(self, stored: Schedule | Sampled | None, path: PathLike) -> Schedule | None:
        if not isinstance(stored, Sampled):
            return stored
        if self.schedule is not None and stored.agrees_with(self.schedule):
            return self.schedule
        found = "has no schedule" if self.schedule is None else "has one that gives other rates"
        raise ScheduleError(
            f"the run in {path} has a function as its schedule, and this trainer {found}",
            hint="set trainer.lr to that function first, or pass keep_schedule=True to go on "
            "without it",
        )

    def require_own(self, path: PathLike) -> None:
        """Raise if writing `path` would lose a file that this trainer neither loaded nor wrote."""
        target = writable(path)
        is_free = not target.exists() or not target.stat().st_size
        if not is_free and self.own_files.get(str(target)) != _content_hash(target):
            raise FileError(
                f"{path} exists, and this trainer has neither loaded nor written what it holds",
                hint="load it to carry on its run, choose another file, or pass overwrite=True",
            )

    def _own(self, path: PathLike) -> None:
        self.own_files[os.path.realpath(path)] = _content_hash(path)


def _content_hash(path: PathLike) -> bytes:
    """What a file holds, in short. Its times would change with a mere backup."""
    with reading(path) as source, source.open("rb") as file:
        return hashlib.sha256(file.read(_HASHED_BYTES)).digest()
