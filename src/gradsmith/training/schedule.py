"""Learning-rate schedules.

A schedule is any function from the number of optimizer steps already taken to a learning rate.
Give one to an optimizer as its `lr`, or assign it to `trainer.lr`.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from gradsmith.training.settings import as_count, as_hyperparameter

__all__ = ["Schedule", "cosine", "linear", "step", "warmup"]

Schedule: TypeAlias = Callable[[int], float]


@dataclass(frozen=True)
class Linear:
    lr: float
    steps: int
    end: float

    def __call__(self, taken: int) -> float:
        if taken >= self.steps:
            return self.end
        return self.lr + (self.end - self.lr) * self.curve(taken / self.steps)

    def curve(self, done: float) -> float:
        return done


class Cosine(Linear):
    def curve(self, done: float) -> float:
        return (1 - math.cos(math.pi * done)) / 2


@dataclass(frozen=True)
class Stepped:
    lr: float
    every: int
    gamma: float

    def __call__(self, taken: int) -> float:
        return self.lr * self.gamma ** (taken // self.every)


@dataclass(frozen=True)
class Warmup:
    lr: float | Schedule
    steps: int
    start: float

    def __call__(self, taken: int) -> float:
        after = self.lr(max(taken - self.steps, 0)) if callable(self.lr) else self.lr
        return Linear(self.start, self.steps, after)(taken)


def linear(lr: float, steps: int, end: float = 0.0) -> Schedule:
    """A straight line from `lr` to `end` over `steps` steps, and `end` from then on."""
    return Linear(*_between(lr, steps, end))


def cosine(lr: float, steps: int, end: float = 0.0) -> Schedule:
    """Half a cosine wave from `lr` to `end` over `steps` steps, and `end` from then on."""
    return Cosine(*_between(lr, steps, end))


def step(lr: float, every: int, gamma: float = 0.1) -> Schedule:
    """`lr`, multiplied by `gamma` after each `every` steps."""
    lr, gamma = as_hyperparameter("lr", lr), as_hyperparameter("gamma", gamma)
    return Stepped(lr, as_count("every", every), gamma)


def warmup(lr: float | Schedule, steps: int, start: float = 0.0) -> Schedule:
    """A straight line from `start` over `steps` steps, and then `lr`.

    `lr` is a number, or a schedule whose own count of steps begins after the warm-up.
    """
    after = lr if callable(lr) else as_hyperparameter("lr", lr)
    return Warmup(after, as_count("steps", steps, least=0), as_hyperparameter("lr", start))


def _between(lr: float, steps: int, end: float) -> tuple[float, int, float]:
    return as_hyperparameter("lr", lr), as_count("steps", steps), as_hyperparameter("lr", end)


@dataclass(frozen=True)
class Sampled:
    """A schedule that is the user's code, known only by its rates at a few steps."""

    rates: dict[int, float]

    @staticmethod
    def of(schedule: Schedule, steps: int) -> "Sampled":
        rates = {}
        for taken in sorted({0, steps // 2, max(steps - 1, 0), steps}):
            with suppress(Exception):  # a schedule that fails must not cost the checkpoint
                rates[taken] = as_hyperparameter("lr", schedule(taken))
        return Sampled(rates)

    def agrees_with(self, schedule: Schedule) -> bool:
        return all(math.isclose(schedule(taken), rate) for taken, rate in self.rates.items())


_KINDS = {"linear": Linear, "cosine": Cosine, "step": Stepped, "warmup": Warmup}


def is_built_in(schedule: Schedule) -> bool:
    if isinstance(schedule, Warmup) and callable(schedule.lr):
        return is_built_in(schedule.lr)
    return type(schedule) in _KINDS.values()


def to_json(schedule: Schedule | Sampled | None) -> Any:
    """A built-in or sampled schedule as a dict, and a constant rate as None."""
    if schedule is None:
        return None
    if isinstance(schedule, Sampled):
        return {"type": "function", "rates": list(schedule.rates.items())}
    kind = next(name for name, class_ in _KINDS.items() if type(schedule) is class_)
    fields = vars(schedule).items()
    return {"type": kind} | {key: to_json(x) if callable(x) else x for key, x in fields}


def from_json(data: Any) -> Schedule | Sampled | None:
    """The inverse of `to_json`. Raises ValueError or TypeError on anything else."""
    match data:
        case None:
            return None
        case {"type": "function", "rates": list(rates)}:
            return Sampled({as_count("step", n, 0): as_hyperparameter("lr", x) for n, x in rates})
    return _built_in(data)


def _built_in(data: Any) -> Schedule:
    match data:
        case {"type": "linear" | "cosine" as kind, "lr": lr, "steps": steps, "end": end}:
            return (linear if kind == "linear" else cosine)(lr, steps, end)
        case {"type": "step", "lr": lr, "every": every, "gamma": gamma}:
            return step(lr, every, gamma)
        case {"type": "warmup", "lr": lr, "steps": steps, "start": start}:
            return warmup(_built_in(lr) if isinstance(lr, dict) else lr, steps, start)
    raise ValueError("malformed schedule")
