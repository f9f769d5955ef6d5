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
    placed = np.zeros((4, len(lifetimes)))  # lowest first: start, end, first and last kernel
    for count, index in enumerate(np.lexsort((firsts - lasts, -sizes)).tolist()):
        size, (first, last) = sizes[index], lifetimes[index][2:]
        starts, ends, since, until = placed[:, :count]
        others = np.flatnonzero((since <= last) & (until >= first))
        floors = np.concatenate([[0], np.maximum.accumulate(ends[others])])
        fits = np.concatenate([starts[others], [np.inf]]) - floors >= size
        offsets[index] = offset = floors[fits.argmax()]
        at = starts.searchsorted(offset, "right")
        placed[:, at + 1 : count + 1] = placed[:, at:count]
        placed[:, at] = offset, offset + size, first, last

    top = np.full(lasts.max() + 1, -1)  # at each kernel, the highest allotment so far
    allotments: list[Allotment] = []
    for index in np.argsort(offsets, kind="stable"):
        buffer, nbytes, first, last = lifetimes[index]
        allotments.append(Allotment(buffer, nbytes, _distinct(top[first : last + 1])))
        top[first : last + 1] = len(allotments) - 1
    return allotments, _distinct(top)


def _distinct(allotments: "np.ndarray") -> tuple[int, ...]:
    changes = allotments[1:][allotments[1:] != allotments[:-1]]  # far fewer, in a long life
    return tuple(sorted({int(allotments[0]), *changes.tolist()} - {-1}))
