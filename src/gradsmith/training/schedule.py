"""Learning-rate schedules.

A schedule is any function from the number of optimizer steps already taken to a learning rate.
Give one to an optimizer as its `lr`, or assign it to `trainer.lr`.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from gradsmith.training.settings import as_count, as_hyperparameter

__all__ = ["Schedule", "cosine", "linear", "step", "warmup"]

Schedule: TypeAlias = Callable[[int], float]


def linear(lr: float, steps: int, end: float = 0.0) -> Schedule:
    """A straight line from `lr` to `end` over `steps` steps, and `end` from then on."""
    return _between(lr, end, steps, lambda done: done)


def cosine(lr: float, steps: int, end: float = 0.0) -> Schedule:
    """Half a cosine wave from `lr` to `end` over `steps` steps, and `end` from then on."""
    return _between(lr, end, steps, lambda done: (1 - math.cos(math.pi * done)) / 2)


def step(lr: float, every: int, gamma: float = 0.1) -> Schedule:
    """`lr`, multiplied by `gamma` after each `every` steps."""
    lr, gamma = as_hyperparameter("lr", lr), as_hyperparameter("gamma", gamma)
    every = as_count("every", every)
    return lambda taken: lr * gamma ** (taken // every)


def warmup(lr: float | Schedule, steps: int, start: float = 0.0) -> Schedule:
    """A straight line from `start` over `steps` steps, and then `lr`.

    `lr` is a number, or a schedule whose own count of steps begins after the warm-up.
    """
    steps = as_count("steps", steps, least=0)
    after = lr if callable(lr) else linear(lr, 1, end=lr)
    ramp = linear(start, max(steps, 1), end=after(0))
    return lambda taken: ramp(taken) if taken < steps else after(taken - steps)


def _between(lr: float, end: float, steps: int, curve: Callable[[float], float]) -> Schedule:
    first, last = as_hyperparameter("lr", lr), as_hyperparameter("lr", end)
    steps = as_count("steps", steps)
    return lambda taken: first + (last - first) * curve(taken / steps) if taken < steps else last
