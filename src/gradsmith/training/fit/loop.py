"""The training loop: epochs, validation, callbacks, checkpoints and stopping."""

from __future__ import annotations

import os
import warnings
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradsmith.errors import InvalidTypeError, InvalidValueError, NonFiniteError
from gradsmith.files import PathLike, writable
from gradsmith.ir.routine import Role
from gradsmith.runtime.arrays import as_array
from gradsmith.training.data.batches import Batches, GivenBatches
from gradsmith.training.data.shards import compared, require_same
from gradsmith.training.engine.engine import Engine
from gradsmith.training.files.checkpoint import Best
from gradsmith.training.files.run_state import RunState
from gradsmith.training.fit.evaluation import evaluate
from gradsmith.training.fit.history import History
from gradsmith.training.fit.logs import Log, open_log
from gradsmith.training.fit.metrics import Metric
from gradsmith.training.fit.monitor import Monitor
from gradsmith.training.fit.position import Position
from gradsmith.training.fit.progress import ProgressDisplay
from gradsmith.training.fit.signals import Interruption
from gradsmith.training.settings import as_count
from gradsmith.training.step.routines import CALLS, MASTER, SEED

_CALLER = 5  # frames from a warning up to the line that called `Trainer.fit`


class Event(NamedTuple):
    """What a callback gets after each batch, and again, with `metrics`, after each epoch."""

    trainer: Any  # the `Trainer` that is fitting
    epoch: int  # counted from 1
    batch: int  # the number finished in this epoch
    loss: float  # of the batch, or the mean over the epoch
    metrics: Mapping[str, float] | None = None


# It stops the run by returning True.
Callback: TypeAlias = Callable[[Event], Any]


@dataclass
class Fit:
    """One call of `Trainer.fit`, which documents the fields. It advances `state.position`."""

    trainer: Any
    engine: Engine
    update: Callable[[Sequence[Any]], Any]
    state: RunState
    data: Batches
    epochs: int
    shuffle: bool
    validation: Batches | None
    metrics: Mapping[str, Metric | None]
    checkpoint: PathLike | None
    checkpoint_every: int | None
    callbacks: Sequence[Callback]
    patience: int | None
    resume: bool
    overwrite: bool
    monitor: Monitor
    restore_best: bool
    log_paths: Sequence[Path]
    self_contained: bool | None
    logs: list[Log] = field(default_factory=list)
    training: Batches = field(init=False)  # `data` as it is cut for the steps
    position: Position = field(init=False)
    losses: array[float] = field(default_factory=lambda: array("d"))
    interruption: Interruption = field(default_factory=Interruption)
    is_unsaved: bool = False  # whether this call has trained since it last saved
    is_batch_bad: bool = False  # whether a step failed on a batch that holds NaN or infinity

    def __post_init__(self) -> None:
        as_count("epochs", self.epochs)
        if self.patience is not None:
            as_count("patience", self.patience)
        if self.checkpoint is not None and self.engine.rank == 0:
            (writable if self.overwrite else self.state.require_own)(self.checkpoint)
        if self.checkpoint_every is not None:
            as_count("checkpoint_every", self.checkpoint_every)
            if self.checkpoint is None:
                raise InvalidValueError("checkpoint_every needs a checkpoint to write")
        for callback in self.callbacks:
            if not callable(callback):
                raise InvalidTypeError(f"a callback is a function, not {callback!r:.80}")
        if self.shuffle and isinstance(self.data, GivenBatches):
            raise InvalidValueError("shuffle is for arrays; given batches come in their own order")
        rereads = self.epochs > 1 or (bool(self.metrics) and self.validation is None)
        for data, again in ((self.data, rereads), (self.validation, self.epochs > 1)):
            if again and isinstance(data, GivenBatches) and data.is_single_use:
                raise InvalidValueError(
                    "the batches are needed again, but an iterator is spent after one pass",
                    hint="give a list, a DataLoader or another iterable that can start again",
                )

    def run(self, progress: bool) -> History:
        self.training = self.data.for_training(self.engine.step.train)
        earlier = self.state.position
        self.position = self.state.position = self._starting_position()
        earlier_best = self.state.best
        if not self.position.records:
            self.state.best = None
        is_shown = progress and self.engine.rank == 0
        display = ProgressDisplay(self.epochs, self.training.count, is_shown)
        with self.interruption.deferring(endings=self.checkpoint is not None):
            try:
                with closing(display), ExitStack() as logs, self.engine.failing_together():
                    for path in self.log_paths if self.engine.rank == 0 else ():
                        self.logs.append(logs.enter_context(closing(open_log(path))))
                    paused = self._epochs(display)
            except BaseException as error:
                if not self.position.batch and not self.position.records:
                    # A run that never began ends no other.
                    self.state.position, self.state.best = earlier, earlier_best
                self._save_after(error)
                if self.interruption.number and isinstance(error, Exception):
                    self.interruption.end()  # the signal may have ended a loader's workers too
                raise
            if paused:
                self._save()
        if self.interruption.number:
            self.interruption.end()
        records = self.position.records
        best_epoch = self.monitor.best(records) if records else None
        if not paused:
            with self.engine.lock:
                if self.restore_best and self.state.best is not None:
                    best_epoch = self.state.best.epoch
                    self.engine.write(self.state.best.arrays)
                self.position.records, self.state.best = [], None
        return History(records, self.losses, len(records) < self.epochs, best_epoch)

    def _starting_position(self) -> Position:
        position, data = self.state.position, self.training.fingerprint()
        require_same(self.engine, data, "data")
        batching = self.data.description + (", shuffled" if self.shuffle else "")
        is_resumed = self.resume and bool(position.batch or position.records)
        if is_resumed and not data.startswith(position.data):
            message = "the last run was on other data, so a new one begins from its weights"
            warnings.warn(message, stacklevel=_CALLER)
            is_resumed = False
        if not is_resumed:
            return Position(position.epoch, batching=batching, data=data)
        if self._is_over(position):
            message = f"the run being resumed ended after {len(position.records)} epochs"
            warnings.warn(f"{message}; pass resume=False to begin another", stacklevel=_CALLER)
            return position
        if position.batch and position.batching != batching:
            message = f"the unfinished epoch was over {position.batching}, not {batching}"
            warnings.warn(f"{message}, so it starts again", stacklevel=_CALLER)
            position.restart_epoch()
        position.batching, position.data = batching, data
        return position

    def _is_over(self, position: Position) -> bool:
        records = position.records
        if self.patience is None or len(records) <= self.patience:
            return len(records) >= self.epochs
        return len(records) >= min(self.epochs, self.monitor.best(records) + self.patience)

    def _epochs(self, display: ProgressDisplay) -> bool:
        """Train to the end of the run, and say whether something paused it before that."""
        position = self.position
        while not self._is_over(position):
            display.begin(len(position.records) + 1)
            if self._batches(display) or (self._end_epoch(display) and not self._is_over(position)):
                return True
        return False

    def _batches(self, display: ProgressDisplay) -> bool:
        position, losses, own_rows = self.position, self.losses, self.engine.own_rows
        shuffle = (self.engine.scalar(SEED), position.epoch) if self.shuffle else None
        epoch, every = len(position.records) + 1, self.checkpoint_every
        interruption, calls = self.interruption, self.engine.memory.view(CALLS)
        for rows, values in compared(self.engine, self.training.batches(position.batch, shuffle)):
            # A save from another thread must find the position and the weights in step.
            with self.engine.lock:
                rate = self.trainer.lr if self.logs else 0.0
                interruption.is_shielded, before = True, calls.item()
                try:
                    loss = float(self.update(own_rows(values)))
                    position.rows += rows
                    position.loss_sum += loss * rows
                except NonFiniteError:
                    self.is_batch_bad = not all(np.isfinite(as_array(x)).all() for x in values)
                    raise
                finally:
                    if calls.item() != before:  # a step that skips bad gradients raises, but counts
                        position.batch += 1
                        self.is_unsaved = True
                    interruption.is_shielded = False
            losses.append(loss)
            for log in self.logs:
                log.batch(self.trainer.steps, rate, loss)
            display.batch(position.batch, rows, position.mean_loss)
            stop = self.callbacks and self._notify(Event(self.trainer, epoch, position.batch, loss))
            if self._stops(bool(stop)):
                return True
            if every and calls.item() % every == 0:
                self._save()
        return False

    def _end_epoch(self, display: ProgressDisplay) -> bool:
        position = self.position
        if not position.batch:
            raise InvalidValueError("the data set has no batches")
        self.engine.flush()
        record = self._scores(position.mean_loss)
        self.monitor.require_in(record)
        batches = position.batch
        with self.engine.lock:
            self.interruption.is_shielded = self.is_unsaved = True
            if self.restore_best:
                self._keep_if_best(record)
            position.records.append(record)
            position.epoch += 1
            position.restart_epoch()
            self.interruption.is_shielded = False
        display.end(batches, record)
        for log in self.logs:
            log.epoch(len(position.records), self.trainer.steps, self.trainer.lr, record)
        event = Event(self.trainer, len(position.records), batches, record["loss"], dict(record))
        stops = self._stops(self._notify(event))
        self._save()
        return stops

    def _keep_if_best(self, record: Mapping[str, float]) -> None:
        engine, best, records = self.engine, self.state.best, self.position.records
        if best is None or self.monitor.cost(record) < self.monitor.cost(records[best.epoch - 1]):
            names = [each.name for each in engine.having([Role.PARAMETER, Role.STATE])]
            names += [MASTER + name for name in names if MASTER + name in engine.entries]
            self.state.best = Best(len(records) + 1, {name: engine.read(name) for name in names})

    def _scores(self, loss: float) -> dict[str, float]:
        """The record of an epoch whose batches had the mean `loss`."""
        if self.validation is not None:
            results = evaluate(self.engine, self.validation, self.metrics)
            return {"loss": loss} | {f"val_{name}": value for name, value in results.items()}
        results = evaluate(self.engine, self.data, self.metrics) if self.metrics else {}
        return results | {"loss": loss}

    def _stops(self, asked: bool) -> bool:
        """Whether a callback or a signal has stopped the run, on any rank."""
        reasons = self.engine.from_every_rank("go on fitting", self.interruption.number or -asked)
        if (number := max(reasons)) > 0:
            self.interruption.number = number
        return any(reasons)

    def _notify(self, event: Event) -> bool:
        answers = [callback(event) for callback in self.callbacks]
        return any(answer is True or answer is np.True_ for answer in answers)

    def _save(self) -> None:
        if self.checkpoint is None:
            return
        self.interruption.is_shielded = True  # a job that is ending often gets a second signal
        try:
            self.is_unsaved = False  # if this save fails, so would another
            self.state.save(self.engine, self.checkpoint, self.overwrite, self.self_contained)
        finally:
            self.interruption.is_shielded = False

    def _save_after(self, error: BaseException) -> None:
        """Keep the work done before `error`, without hiding it or replacing better work."""
        if self.checkpoint is None or (isinstance(error, Exception) and not self.is_unsaved):
            return
        try:
            is_suspect = isinstance(error, NonFiniteError) and not self.is_batch_bad
            exists = int(os.path.exists(self.checkpoint))
            if is_suspect and self.engine.from_every_rank("find the file", exists)[0]:
                error.add_note(f"The weights may have diverged, so {self.checkpoint} was kept.")
            else:
                self._save()
        except Exception as failure:
            error.add_note(f"The run could not be saved: {failure}")
