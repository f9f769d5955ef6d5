"""Learning-rate schedules.

A schedule is any function from the number of optimizer steps already taken to a learning rate.
Give one to an optimizer as its `lr`, or assign it to `trainer.lr`.
"""

from gradsmith.training.schedule_types import Cosine, Linear, Schedule, Stepped, Warmup
from gradsmith.training.settings import as_count, as_hyperparameter

__all__ = ["Schedule", "cosine", "linear", "step", "warmup"]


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
