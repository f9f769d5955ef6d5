"""Sizes that are known when exporting: bounds on the scratch memory, and dimensions that suit."""

import heapq
import itertools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from gradsmith.export.model import PublicCall
from gradsmith.ir.dims import Atom, Dim, Extremum, Quotient, Symbol
from gradsmith.ir.dims.polynomial import terms_of
from gradsmith.loops.scalars import Computed, IndexValue
from gradsmith.lower.kernel import WORKERS

Range: TypeAlias = tuple[int, int]  # both ends included

_MOST_SPLITS = 200  # of the branch and bound: more would only tighten a bound that already holds
_USUAL_SIZES = (4, 8, 16, 2, 1, 32, 64, 128, 256, 512, 1024, 3, 5, 6, 7)
_MOST_TRIES = 4000  # all combinations for three dimensions; a failed search only spoils the example


class Ranges:
    """Interval arithmetic on the sizes of `call`, for one worker. It is exact at a point."""

    def __init__(self, call: PublicCall, box: Mapping[Symbol, Range]) -> None:
        self.call = call
        self.known: dict[Atom, Range] = {WORKERS: (1, 1)}
        self.known.update(box.items())

    @property
    def may_suit(self) -> bool:
        return all(self.of(margin)[1] >= 0 for margin in self.call.margins)

    def scratch_bytes(self) -> int:
        for let in self.call.plan.sizing:
            self.known[let.name] = self.of(let.value)
        return self.of(self.call.plan.total)[1]

    def of(self, dim: Dim) -> Range:
        low = high = 0
        for monomial, count in terms_of(dim):
            term = (count, count)
            for atom in monomial:
                corners = [a * b for a in term for b in self._atom(atom)]
                term = (min(corners), max(corners))
            low, high = low + term[0], high + term[1]
        return low, high

    def _atom(self, atom: Atom) -> Range:
        if atom not in self.known:
            if isinstance(atom, Extremum):
                pick = min if atom.which == "min" else max
                ends = list(map(pick, self.of(atom.a), self.of(atom.b)))
            elif isinstance(atom, Computed) and isinstance(atom.value, IndexValue):
                ends = [max(end, 0) for end in self.of(atom.value.index)]
            else:
                assert isinstance(atom, Quotient), atom
                tops, bottoms = self.of(atom.numerator), self.of(atom.divisor)
                ends = [top // max(bottom, 1) for top in tops for bottom in bottoms]
            self.known[atom] = (min(ends), max(ends))
        return self.known[atom]


def at_point(call: PublicCall, dims: Mapping[Symbol, int]) -> Ranges:
    return Ranges(call, {symbol: (size, size) for symbol, size in dims.items()})


def most_scratch(call: PublicCall, max_dims: Mapping[Symbol, int]) -> int:
    """Bytes that are enough for all dimensions up to `max_dims`.

    A smaller batch may be tiled so that it needs more, so the largest alone does not tell. The
    box with the highest bound is halved until it is a point; stopping sooner still gives a bound.
    """
    symbols = call.symbols
    heap: list[tuple[int, int, tuple[Range, ...]]] = []

    def consider(box: tuple[Range, ...]) -> None:
        ranges = Ranges(call, dict(zip(symbols, box, strict=True)))
        if ranges.may_suit:
            width = sum(high - low for low, high in box)
            heapq.heappush(heap, (-ranges.scratch_bytes(), width, box))

    consider(tuple((0, max_dims[symbol]) for symbol in symbols))
    for _ in range(_MOST_SPLITS):
        if not heap or heap[0][1] == 0:
            break
        *_, box = heapq.heappop(heap)
        axis = max(range(len(box)), key=lambda n: (box[n][1] - box[n][0]) / (box[n][1] + 1))
        low, high = box[axis]
        for half in ((low, (low + high) // 2), ((low + high) // 2 + 1, high)):
            consider((*box[:axis], half, *box[axis + 1 :]))
    return -heap[0][0] if heap else 0


def example_dims(call: PublicCall, max_dims: Mapping[Symbol, int]) -> dict[Symbol, int]:
    """Small dimensions that suit `call` if a short search finds any, and otherwise a guess."""
    symbols = call.symbols
    alike = ((size,) * len(symbols) for size in _USUAL_SIZES)
    tries: list[Sequence[int]] = [[max_dims[s] for s in symbols]] if max_dims else []
    tries += alike
    tries += itertools.islice(itertools.product(_USUAL_SIZES, repeat=len(symbols)), _MOST_TRIES)
    for sizes in tries:
        dims = dict(zip(symbols, sizes, strict=True))
        if at_point(call, dims).may_suit:
            return dims
    return dict(zip(symbols, tries[0], strict=True))
