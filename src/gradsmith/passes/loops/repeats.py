"""Finding where a graph repeats itself: periodic stretches of its longest path."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.ir import Call, Expr, TupleItem

FEWEST_STEPS = 16  # fewer compile quickly as they are, and fuse with what is around them
_LONGEST_PERIOD = 1024  # nodes of one step that lie on the path
_MOST_STAGES = 8  # parts of one step that look alike on it


class Repeat(NamedTuple):
    """From `start` up to `stop`, the nodes of `path` are like those a `period` before them."""

    path: Sequence[Expr]
    start: int
    stop: int
    period: int

    @property
    def nodes(self) -> Sequence[Expr]:
        return self.path[self.start : self.stop]

    def cuts(self) -> Iterator[Sequence[Expr]]:
        """Ways to pick the last node of each step: from the start of the stretch, or its end.

        A step may take several periods, as the stages of a Runge-Kutta step do.
        """
        longest = min((self.stop - self.start) // FEWEST_STEPS, _MOST_STAGES * self.period)
        for length in range(self.period, longest + 1, self.period):
            count, spare = divmod(self.stop - self.start, length)
            for shift in dict.fromkeys((0, spare)):
                yield self.path[self.start + shift + length - 1 :: length][:count]


def label_of(node: Expr) -> Any:
    """What the nodes that do the same thing in different steps have in common."""
    if isinstance(node, Call):
        return node.op, node.arity, node.attrs, node.type
    return (node.index, node.type) if isinstance(node, TupleItem) else id(node)


def _longest_path(order: Sequence[Expr], spent: Container[Expr]) -> list[Expr]:
    depths: dict[Expr, int] = {}
    for node in order:
        depths[node] = max(map(depths.__getitem__, node.args), default=0) + (node not in spent)
    path = [order[-1]]
    while path[-1].args:
        path.append(max(path[-1].args, key=depths.__getitem__))
    return path[::-1]


def longest_repeat(order: Sequence[Expr], spent: Container[Expr]) -> Repeat | None:
    """The stretch that whole periods cover the most of, apart from the `spent` nodes."""
    path, numbers = _longest_path(order, spent), dict[Any, int]()
    labels = [numbers.setdefault(id(x) if x in spent else label_of(x), len(numbers)) for x in path]
    if max(Counter(labels).values()) < FEWEST_STEPS:
        return None
    best, covered, sequence = None, 0, np.array(labels)
    for period in range(1, min(len(path) // FEWEST_STEPS, _LONGEST_PERIOD) + 1):
        differs = np.flatnonzero(sequence[period:] != sequence[:-period])
        breaks = np.concatenate([[-1], differs, [len(path) - period]])
        widest = int(np.diff(breaks).argmax())
        start, stop = int(breaks[widest]) + 1, int(breaks[widest + 1]) + period
        steps = (stop - start) // period
        if steps >= FEWEST_STEPS and stop - start > covered:
            best, covered = Repeat(path, start, stop, period), stop - start
    return best
