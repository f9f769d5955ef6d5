"""A step with memory to run in."""

from functools import cached_property

from gradsmith.runtime.program import Program
from gradsmith.target import Target
from gradsmith.training.step import PENDING, Step
from gradsmith.training.store import Store


class Engine(Store):
    """The programs of `step` over its entries. Each compiles when it is first called."""

    def __init__(self, step: Step, target: Target, memory_limit: int | None = None) -> None:
        super().__init__(step.entries, step.predict, target)
        self.step, self.memory_limit = step, memory_limit

    @cached_property
    def train(self) -> Program:
        return self.program(self.step.train, self.memory_limit)

    @cached_property
    def predict(self) -> Program:
        return self.program(self.step.predict, self.memory_limit)

    @cached_property
    def evaluate(self) -> Program:
        return self.program(self.step.evaluate(), self.memory_limit)

    @cached_property
    def _flush(self) -> Program:
        assert self.step.flush is not None
        return self.program(self.step.flush, self.memory_limit)

    def flush(self) -> None:
        """Take a step on the calls accumulated so far, if there are any."""
        with self.lock:
            if self.step.flush is not None and self.scalar(PENDING):
                self._flush(self.memory)
