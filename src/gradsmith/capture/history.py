"""What the earlier traces of a function have shown to vary."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, NamedTuple, TypeAlias

Key: TypeAlias = tuple[str, int]  # a path, and which of the places with that path


class Retrace(BaseException):
    """The trace has learned something that it needed at its start. No user's code catches it."""


class Caution(Flag):
    """What a trace takes as fixed. One that fails is tried again with more."""

    NONE = 0
    SIZES = auto()
    NUMBERS = auto()  # and lists that grow
    HYPERPARAMETERS = auto()


# In the order of their cost, which is a compilation whenever what is fixed changes.
CAUTIONS = (
    Caution.SIZES,
    Caution.NUMBERS,
    Caution.SIZES | Caution.NUMBERS,
    Caution.SIZES | Caution.NUMBERS | Caution.HYPERPARAMETERS,
)


class CreatedState(NamedTuple):
    optimizer: Any
    group: dict[str, Any]
    param: Any


@dataclass
class TraceHistory:
    numbers: dict[Key, Any] = field(default_factory=dict)  # as they last were
    shapes: dict[Key, tuple[int, ...]] = field(default_factory=dict)
    varying: set[Key] = field(default_factory=set)  # numbers that are read at each call
    symbolic: dict[Key, set[int]] = field(default_factory=dict)  # axes, besides the first
    written: set[Key] = field(default_factory=set)  # arguments that are changed in place
    appended: set[Key] = field(default_factory=set)  # lists that only grow
    # The optimizer state made for the present call, which is removed again if that fails.
    created: list[CreatedState] = field(default_factory=list)

    def forget_created(self) -> None:
        for each in self.created:
            each.optimizer.state.pop(each.param, None)

    def spelled(self) -> str:
        """Text that is the same in another process if the history is."""
        axes = {key: sorted(each) for key, each in self.symbolic.items()}
        sets = map(sorted, (self.varying, self.written, self.appended))
        return ascii((self.numbers, self.shapes, axes, *sets))

    def varies(self, key: Key, value: Any) -> bool:
        if self.numbers.setdefault(key, value) != value:
            self.varying.add(key)
        return key in self.varying

    def changed_axes(self, key: Key, shape: tuple[int, ...]) -> set[int]:
        last, axes = self.shapes.get(key, shape), self.symbolic.setdefault(key, set())
        if len(last) == len(shape):
            axes.update(axis for axis, size in enumerate(shape) if size != last[axis])
        self.shapes[key] = shape
        return axes


class Keys:
    """Gives places their keys, which are the same in every trace that finds them in one order."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def __call__(self, path: str) -> Key:
        self._counts[path] += 1
        return path, self._counts[path]
