"""A step with memory to run in."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, TypeVar

from gradsmith.runtime.program import Program
from gradsmith.target import Target
from gradsmith.training.engine.store import StateStore
from gradsmith.training.step.routines import PENDING, Step

_Value = TypeVar("_Value")


class Engine(StateStore):
    """The programs of `step` over its entries. Each compiles when it is first called.

    This one is the only rank. `MeshEngine` is one of several.
    """

    rank = 0

    def __init__(self, step: Step, target: Target, memory_limit: int | None = None) -> None:
        super().__init__(step.entries, step.predict, target)
        self.step, self.memory_limit = step, memory_limit

    @cached_property
    def train(self) -> Program:
        return self.program(
            self.step.train, memory_limit=self.memory_limit, precision=self.step.precision
        )

    @cached_property
    def predict(self) -> Program:
        return self.program(self.step.predict, memory_limit=self.memory_limit)

    @cached_property
    def infer(self) -> Program:
        if not self.step.predict.writes:
            return self.predict
        return self.program(self.step.infer(), memory_limit=self.memory_limit)

    @cached_property
    def evaluate(self) -> Program:
        return self.program(self.step.evaluate(), memory_limit=self.memory_limit)

    @cached_property
    def _flush(self) -> Program:
        assert self.step.flush is not None
        return self.program(self.step.flush, memory_limit=self.memory_limit)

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
