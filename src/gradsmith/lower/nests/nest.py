"""Loop nests that compute one buffer, and the reshaping of their loops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from gradsmith.ir import Dim
from gradsmith.ir.dims import (
    Atom,
    Counter,
    Quotient,
    exact_quotient,
    product,
    split_linear,
    variables_of,
)
from gradsmith.ir.dims.polynomial import CACHE_SIZE, terms_of
from gradsmith.loops.indexing import delinearize
from gradsmith.loops.scalars import Buffer, IndexValue, Load, Rewriter, Scalar, loads_of, walk
from gradsmith.lower.sizes import nominal_stride

_MOST_SPLITS = 16  # of one nest; a division that is left is only slower


class Axis(NamedTuple):
    counter: Counter
    reduced: bool = False

    @property
    def extent(self) -> Dim:
        return self.counter.extent


class Nest(NamedTuple):
    """`place` is `value` combined by `reducer` over the reduced axes and `terms`, if any.

    `axes` run outermost first and the last is vectorized; `terms` run serially inside that. Where
    `part` is set, the leading reduced axes are shared out, and each share has its own result.
    """

    place: Load
    value: Scalar
    axes: tuple[Axis, ...]
    reducer: str = ""
    terms: tuple[Counter, ...] = ()
    part: Counter | None = None

    @property
    def size(self) -> Dim:
        return product(axis.extent for axis in self.axes)

    @property
    def work(self) -> Dim:
        return self.size * product(term.extent for term in self.terms)

    @property
    def reduces(self) -> bool:
        """Whether an element is finished only after several turns of the loops in `axes`."""
        return self.part is not None or any(axis.reduced for axis in self.axes)

    def over(self, axes: Iterable[Axis], values: Mapping[Atom, Dim]) -> Nest:
        """The same nest over other `axes`, given the old counters in terms of the new."""
        rewrite = Rewriter(values)
        place = rewrite(self.place)
        assert isinstance(place, Load)
        return self._replace(place=place, value=rewrite(self.value), axes=tuple(axes))

    def indices(self) -> tuple[Dim, ...]:
        """Every index that the nest computes, that of its place first."""
        nodes = walk([self.place, self.value])
        return tuple(dict.fromkeys(n.index for n in nodes if isinstance(n, Load | IndexValue)))


class Loops(NamedTuple):
    """Other axes for a nest, and its old counters in terms of them."""

    axes: tuple[Axis, ...]
    values: Mapping[Atom, Dim]


def refine(nest: Nest) -> Nest:
    """Split each loop whose counter is divided by a factor of its extent, to leave no division."""
    for number in range(_MOST_SPLITS):
        split = next(_splits(nest), None)
        if split is None:
            break
        position, outer, inner = split
        axis = nest.axes[position]
        high, low = Counter(f"h{number}", outer), Counter(f"l{number}", inner)
        halves = (Axis(high, axis.reduced), Axis(low, axis.reduced))
        axes = (*nest.axes[:position], *halves, *nest.axes[position + 1 :])
        nest = nest.over(axes, {axis.counter: high.dim * inner + low.dim})
    return nest


def _splits(nest: Nest) -> Iterator[tuple[int, Dim, Dim]]:
    atoms = nest.place.variables | nest.value.variables
    for quotient in sorted((a for a in atoms if isinstance(a, Quotient)), key=lambda a: a.key):
        for position, axis in enumerate(nest.axes):
            parts = split_linear(quotient.numerator, axis.counter)
            inner = exact_quotient(quotient.divisor, parts[0]) if parts else None
            if inner is None or inner == 1 or terms_of(inner)[0][1] < 0:
                continue
            outer = exact_quotient(axis.extent, inner)
            if outer is not None and outer != 1:
                yield position, outer, inner


def by_stride(axes: Sequence[Axis], index: Dim) -> list[Axis]:
    """`axes` by falling stride in `index`. Those that it does not depend on keep their places."""
    strides = {axis: nominal_stride(index, axis.counter) for axis in axes}
    moving = iter(sorted((a for a in axes if strides[a]), key=lambda a: (-strides[a], -a.reduced)))
    return [next(moving) if strides[axis] else axis for axis in axes]


def _is_one_run(index: Dim, outer: Counter, inner: Counter) -> bool:
    first, second = split_linear(index, outer), split_linear(index, inner)
    if first is None or second is None:
        return False
    return first[0] == second[0] * inner.extent and outer not in variables_of(second[0])


def merge(nest: Nest) -> Nest:
    """Join neighbouring loops that every index walks as one, and name the loops by position."""
    return nest.over(*_merged(nest.axes, nest.indices()))


@lru_cache(CACHE_SIZE)
def _merged(old: tuple[Axis, ...], indices: tuple[Dim, ...]) -> Loops:
    runs: list[list[Axis]] = []
    for axis in old:
        last = runs[-1][-1] if runs else None
        if (
            last is not None
            and last.reduced == axis.reduced
            and all(_is_one_run(index, last.counter, axis.counter) for index in indices)
        ):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    axes = []
    values: dict[Atom, Dim] = {}
    for position, run in enumerate(runs):
        counter = Counter(f"i{position}", product(axis.extent for axis in run))
        axes.append(Axis(counter, run[0].reduced))
        values |= spread(counter.dim, [axis.counter for axis in run])
    return Loops(tuple(axes), values)


def spread(flat: Dim, counters: Sequence[Counter]) -> dict[Atom, Dim]:
    """The value of each of `counters` when together they count to `flat`."""
    return dict(zip(counters, delinearize(flat, [c.extent for c in counters]), strict=True))


def _shareable(axes: Sequence[Axis], part: Counter | None) -> list[Axis]:
    """The leading axes whose turns can go to different tasks."""
    return list(takewhile(lambda axis: axis.reduced == (part is not None), axes))


def natural_rows(nest: Nest) -> Dim:
    """As many rows as leave each a whole inner loop. A single loop is all rows."""
    leading = _shareable(nest.axes, nest.part)
    if len(leading) == len(nest.axes) > 1:
        leading.pop()
    return product(axis.extent for axis in leading)


def row_counter(rows: Dim) -> Counter:
    return Counter("row", rows)


def per_row(nest: Nest, rows: Dim) -> Loops | None:
    """The loops of `nest` for one of `rows` rows, counted by `row_counter`, if it divides so."""
    return _per_row(nest.axes, nest.part, rows)


@lru_cache(CACHE_SIZE)
def _per_row(old: tuple[Axis, ...], part: Counter | None, rows: Dim) -> Loops | None:
    taken: list[Counter] = []
    rest, left = list(old), rows
    divided = None
    for axis in _shareable(old, part):
        if left == 1:
            break
        if (remaining := exact_quotient(left, axis.extent)) is not None:
            taken.append(rest.pop(0).counter)
            left = remaining
        elif (inner := exact_quotient(axis.extent, left)) is not None:
            divided = axis.counter
            taken.append(Counter("high", left))
            rest[0], left = Axis(Counter("low", inner), axis.reduced), 1
        else:
            break
    if left != 1:
        return None
    values = spread(row_counter(rows).dim, taken)
    axes = [Axis(Counter(f"j{n}", axis.extent), axis.reduced) for n, axis in enumerate(rest)]
    values |= {was.counter: new.counter.dim for was, new in zip(rest, axes, strict=True)}
    if divided is not None:
        values[divided] = values[taken[-1]] * axes[0].extent + axes[0].counter.dim
    return Loops(tuple(axes), values)


def read_in_place(nests: Sequence[Nest]) -> Iterator[tuple[Buffer, Buffer]]:
    """Results, each with an input whose every element is read last as the result's is computed."""
    loads = [(n, load) for n, nest in enumerate(nests) for load in loads_of(nest.value)]
    for number, nest in enumerate(nests):
        if nest.reduces:
            continue
        barred = {x.buffer for n, x in loads if n > number or x.index != nest.place.index}
        sources = dict.fromkeys(load.buffer for _, load in loads)
        yield from ((nest.place.buffer, b) for b in sources if b not in barred)
