"""A step with memory to run in."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, TypeVar

from gradsmith.distributed.config import ParallelConfig
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.errors import UnsupportedError
from gradsmith.runtime.program import Program
from gradsmith.training.engine.store import StateStore
from gradsmith.training.quantize.weights import Quantized, quantized_in
from gradsmith.training.step.inference import infer_routine, predict_routine
from gradsmith.training.step.mapped import with_mapped
from gradsmith.training.step.returns import returning
from gradsmith.training.step.routines import PENDING, Step

_Value = TypeVar("_Value")


class Engine(StateStore):
    """The programs of `step` over its entries. Each compiles when it is first called.

    This one is the only rank. `MeshEngine` is one of several.
    """

    rank = 0
    config: ParallelConfig | None = None

    def __init__(self, step: Step, options: CompileOptions) -> None:
        super().__init__(step.entries, step.predict, options)
        self.step = step
        self._returning: dict[tuple[str, ...], Program] = {}

    @cached_property
    def train(self) -> Program:
        return self.program(self.step.train, precision=self.step.precision)

    def train_returning(self, names: tuple[str, ...]) -> Program:
        """`train`, giving the loss and then the results `names`."""
        if self.step.reporting is None:
            raise UnsupportedError(
                "a step from SetupTrainer returns only its loss", hint="use Trainer.create"
            )
        if names not in self._returning:
            routine = returning(self.step.reporting, names)
            self._returning[names] = self.program(routine, precision=self.step.precision)
        return self._returning[names]

    @cached_property
    def predict(self) -> Program:
        return self.program(self.step.predict)

    @cached_property
    def infer(self) -> Program:
        return self.program(self.step.infer()) if self.step.predict.writes else self.predict

    @cached_property
    def predict_unlabelled(self) -> Program:
        return self.program(predict_routine(self.step.unlabelled.backbone))

    @cached_property
    def infer_unlabelled(self) -> Program:
        if not self.predict_unlabelled.given.writes:
            return self.predict_unlabelled
        return self.program(infer_routine(self.step.unlabelled.backbone))

    @cached_property
    def quantized(self) -> Mapping[str, Quantized]:
        return quantized_in([self.step.train.values, self.step.predict.values])

    def unmapped(self) -> "Engine":
        """This engine or, if it maps any weights, a copy that has them in its own memory."""
        if not self.memory.mapped:
            return self
        other = Engine(with_mapped(self.step), self.options)
        with self.lock:
            other.write({name: self.lent(name) for name in self.entries.keys() - self.unset})
        return other

    @cached_property
    def evaluate(self) -> Program:
        return self.program(self.step.evaluate())

    @cached_property
    def _flush(self) -> Program:
        assert self.step.flush is not None
        return self.program(self.step.flush)

    def failing_together(self) -> AbstractContextManager[None]:
        """A block in which an error on one rank is raised on all of them."""
        return nullcontext()

    def from_every_rank(self, purpose: str, value: _Value) -> list[_Value]:
        return [value]

    def own_rows(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """This rank's part of a whole batch of inputs and targets."""
        return arguments

    def flush(self) -> None:
        """Take a step on the calls accumulated so far, if there are any."""
        with self.lock:
            if self.step.flush is not None and self.scalar(PENDING):
                self._flush(self.memory)
