"""The memory plan: which temporaries lie above which, whatever their sizes turn out to be."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.ir import Dim
from gradsmith.loops.scalars import Buffer
from gradsmith.lower.sizes import NO_HINTS, SizeHints


class Lifetime(NamedTuple):
    buffer: Buffer
    nbytes: Dim
    first: int  # the kernels that use it, both included
    last: int


class Allotment(NamedTuple):
    """A temporary starts where the highest of the earlier allotments in `below` ends."""

    buffer: Buffer
    nbytes: Dim
    below: tuple[int, ...]


def plan_arena(
    lifetimes: Sequence[Lifetime], hints: SizeHints = NO_HINTS
) -> tuple[list[Allotment], tuple[int, ...]]:
    """The allotments, lowest first, and those whose ends bound the arena.

    Buffers are placed at their hinted sizes, largest first, each in the lowest gap that is free
    for its whole life (after "greedy by size", Pisarchyk and Lee, 2020). Only the resulting order
    is kept, and that is safe at any size.
    """
    if not lifetimes:
        return [], ()
    sizes = np.array([float(max(hints.size(each.nbytes), 1)) for each in lifetimes])
    firsts, lasts = (np.array([each[n] for each in lifetimes]) for n in (2, 3))
    offsets = np.zeros(len(lifetimes))
    placed = np.zeros(len(lifetimes), bool)
    for index in np.lexsort((firsts - lasts, -sizes)):
        others = np.flatnonzero(placed & (firsts <= lasts[index]) & (lasts >= firsts[index]))
        others = others[np.argsort(offsets[others], kind="stable")]
        floors = np.maximum.accumulate(np.append(0, offsets[others] + sizes[others]))
        fits = np.append(offsets[others], np.inf) - floors >= sizes[index]
        offsets[index], placed[index] = floors[fits.argmax()], True

    top = np.full(lasts.max() + 1, -1)  # at each kernel, the highest allotment so far
    allotments: list[Allotment] = []
    for index in np.argsort(offsets, kind="stable"):
        buffer, nbytes, first, last = lifetimes[index]
        allotments.append(Allotment(buffer, nbytes, _distinct(top[first : last + 1])))
        top[first : last + 1] = len(allotments) - 1
    return allotments, _distinct(top)


def _distinct(allotments: "np.ndarray") -> tuple[int, ...]:
    return tuple(int(each) for each in np.unique(allotments) if each >= 0)
