"""The training loop: epochs, validation, callbacks, checkpoints and stopping."""

from __future__ import annotations

import math
import signal
import threading
import warnings
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.files import PathLike, writable
from gradsmith.training.batches import Batches, GivenBatches
from gradsmith.training.checkpoint import save
from gradsmith.training.engine import Engine
from gradsmith.training.evaluation import Metric, evaluate
from gradsmith.training.history import History
from gradsmith.training.position import Position
from gradsmith.training.progress import Display
from gradsmith.training.settings import as_count
from gradsmith.training.step import CALLS, SEED

if TYPE_CHECKING:
    from gradsmith.training.trainer import Trainer

_CALLER = 5  # frames from a warning up to the line that called `Trainer.fit`


class Event(NamedTuple):
    """What a callback gets after each batch, and again, with `metrics`, after each epoch."""

    trainer: Trainer
    epoch: int  # counted from 1
    batch: int  # the number finished in this epoch
    loss: float  # of the batch, or the mean over the epoch
    metrics: Mapping[str, float] | None = None


# It stops the run by returning True.
Callback: TypeAlias = Callable[[Event], Any]


@dataclass
class Fit:
    """One call of `Trainer.fit`, which documents the fields. It advances `position` as it goes."""

    trainer: Trainer
    engine: Engine
    update: Callable[[Sequence[Any]], Any]
    position: Position
    data: Batches
    epochs: int
    shuffle: bool
    validation: Batches | None
    metrics: Mapping[str, Metric | None]
    checkpoint: PathLike | None
    checkpoint_every: int | None
    callbacks: Sequence[Callback]
    patience: int | None
    losses: array[float] = field(default_factory=lambda: array("d"))
    interrupted: bool = False
    stepping: bool = False  # while set, `position` may lag behind the engine

    def __post_init__(self) -> None:
        as_count("epochs", self.epochs)
        if self.patience is not None:
            as_count("patience", self.patience)
        if self.checkpoint is not None and self.engine.rank == 0:
            writable(self.checkpoint)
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
        self._check_position()
        display = Display(self.epochs, self.data.count, progress and self.engine.rank == 0)
        try:
            with closing(display), self._deferring_interrupts():
                paused = self._epochs(display)
            if self.interrupted:
                raise KeyboardInterrupt
        except KeyboardInterrupt:
            self._save()
            raise
        records = self.position.records
        if paused:
            self._save()
        else:
            self.position.records = []
        return History(records, self.losses, len(records) < self.epochs)

    def _check_position(self) -> None:
        position = self.position
        batching = self.data.description + (", shuffled" if self.shuffle else "")
        if self._is_over():
            message = f"the run being resumed ended after {len(position.records)} epochs"
            warnings.warn(f"{message}; pass resume=False to begin another", stacklevel=_CALLER)
            return
        if position.batch and position.batching != batching:
            message = f"the unfinished epoch was over {position.batching}, not {batching}"
            warnings.warn(f"{message}, so it starts again", stacklevel=_CALLER)
            position.restart_epoch()
        position.batching = batching

    def _is_over(self) -> bool:
        records = self.position.records
        if self.patience is None or len(records) <= self.patience:
            return len(records) >= self.epochs
        losses = [record.get("val_loss", record["loss"]) for record in records]
        best = np.argmin([math.inf if math.isnan(loss) else loss for loss in losses])
        return len(records) >= min(self.epochs, int(best) + 1 + self.patience)

    def _epochs(self, display: Display) -> bool:
        """Train to the end of the run, and say whether something paused it before that."""
        while not self._is_over():
            display.begin(len(self.position.records) + 1)
            if self._batches(display) or (self._end_epoch(display) and not self._is_over()):
                return True
        return False

    def _batches(self, display: Display) -> bool:
        position, losses, own_rows = self.position, self.losses, self.engine.own_rows
        shuffle = (self.engine.scalar(SEED), position.epoch) if self.shuffle else None
        epoch, every = len(position.records) + 1, self.checkpoint_every
        for rows, values in self.data.batches(position.batch, shuffle):
            # A save from another thread must find the position and the weights in step.
            with self.engine.lock:
                self.stepping = True
                loss = float(self.update(own_rows(values)))
                position.batch += 1
                position.rows += rows
                position.loss_sum += loss * rows
                self.stepping = False
            losses.append(loss)
            display.batch(position.batch, rows, position.loss_sum / position.rows)
            stop = self.callbacks and self._notify(Event(self.trainer, epoch, position.batch, loss))
            if self._stops(bool(stop)):
                return True
            if every and self.engine.scalar(CALLS) % every == 0:
                self._save()
        return False

    def _end_epoch(self, display: Display) -> bool:
        position = self.position
        if not position.rows:
            raise InvalidValueError("the data set has no batches")
        self.engine.flush()
        try:
            with self.engine.failing_together():
                record = self._scores(position.loss_sum / position.rows)
        except Exception:
            self._save()  # a fault in the held-out data or a metric must not cost the epoch
            raise
        batches = position.batch
        with self.engine.lock:
            self.stepping = True
            position.records.append(record)
            position.epoch += 1
            position.restart_epoch()
            self.stepping = False
        display.end(batches, record)
        event = Event(self.trainer, len(position.records), batches, record["loss"], dict(record))
        try:
            with self.engine.failing_together():
                return self._stops(self._notify(event))
        finally:
            self._save()

    def _scores(self, loss: float) -> dict[str, float]:
        """The record of an epoch whose batches had the mean `loss`."""
        if self.validation is not None:
            results = evaluate(self.engine, self.validation, self.metrics)
            return {"loss": loss} | {f"val_{name}": value for name, value in results.items()}
        results = evaluate(self.engine, self.data, self.metrics) if self.metrics else {}
        return results | {"loss": loss}

    def _stops(self, asked: bool) -> bool:
        """Whether a callback or Ctrl-C has stopped the run, on any rank."""
        reasons = self.engine.from_every_rank("go on fitting", 2 if self.interrupted else asked + 0)
        self.interrupted |= 2 in reasons
        return any(reasons)

    def _notify(self, event: Event) -> bool:
        answers = [callback(event) for callback in self.callbacks]
        return any(answer is True or answer is np.True_ for answer in answers)

    def _save(self) -> None:
        if self.checkpoint is not None:
            save(self.engine, self.position, self.checkpoint)

    @contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """Let Ctrl-C wait for the step's end. A second one breaks out of anything but a step."""

        def note(number: int, frame: object) -> None:
            if self.interrupted and not self.stepping:
                raise KeyboardInterrupt
            self.interrupted = True

        is_ours = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if is_ours:
            signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            if is_ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)
