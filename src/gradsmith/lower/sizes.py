"""Numbers in place of symbolic sizes, for the choices that are made when compiling.

A choice that can alter the order of a sum, or which multiplies fuse with adds, asks `nominal`: the
order of loops and of stages, fusion, and recomputation. Any other may ask the `SizeHints`. So a run
that is resumed on a batch of another size computes the same bits.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from gradsmith.ir import Dim
from gradsmith.ir.dims import Atom, Bounded, Counter, Symbol, substitute, variables_of
from gradsmith.ir.dims.polynomial import CACHE_SIZE
from gradsmith.loops.scalars import Computed, loads_of

_NOMINAL_SIZE = 60  # a middling batch or sequence: several vectors, and rows enough to share out
_BUCKET_RATIO = 4  # sizes this close want the same code, so they share an entry of the disk cache


class SizeHints(NamedTuple):
    """The likely values of symbols, by name. Others are nominal, and counts at their bounds."""

    values: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def of(sizes: Mapping[Any, Any]) -> "SizeHints":
        """Hints from the sizes of one call, each rounded to its bucket."""
        powers = {s.name: round(math.log(max(n, 2), _BUCKET_RATIO)) for s, n in sizes.items()}
        return SizeHints(tuple(sorted((s, _BUCKET_RATIO ** max(n, 1)) for s, n in powers.items())))

    def size(self, dim: Dim) -> int:
        return dim if isinstance(dim, int) else _sample(self, dim, None, 0)

    def stride(self, index: Dim, counter: Counter) -> float:
        """How far `index` moves, on average, for one step of `counter`."""
        if counter not in variables_of(index):
            return 0
        last = max(self.size(counter.extent) - 1, 1)
        return abs(_sample(self, index, counter, last) - self.size(index)) / last


NO_HINTS = SizeHints()
nominal, nominal_stride = NO_HINTS.size, NO_HINTS.stride


@lru_cache(CACHE_SIZE)
def _sample(hints: SizeHints, dim: Dim, counter: Counter | None, turn: int) -> int:
    """`dim` at the hinted sizes, with `counter` at `turn` and every other counter at zero."""
    values: dict[Atom, Dim] = {}
    for atom in variables_of(dim):
        if isinstance(atom, Computed):  # as if the indices were stored in rising order
            values[atom] = sum(_sample(hints, x.index, counter, turn) for x in loads_of(atom.value))
        elif isinstance(atom, Symbol):
            values[atom] = dict(hints.values).get(atom.name, _NOMINAL_SIZE)
        elif isinstance(atom, Bounded):
            values[atom] = dict(hints.values).get(atom.name, hints.size(atom.bound))
        elif isinstance(atom, Counter):
            values[atom] = turn * (atom is counter)
    return int(substitute(dim, values))
