"""Gathering ordered stages into kernels.

Loop nests share a kernel when they can be cut into the same rows and each row reads only what that
row wrote. A nest joins any other kernel as its epilogue, where that kernel allows it.
"""

from __future__ import annotations

from collections import Counter as Tally
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache

from gradsmith.ir import Dim
from gradsmith.ir.dims import exact_quotient, substitute, variables_of
from gradsmith.loops.scalars import TRUE, Apply, Buffer, Scalar, loads_of, walk, within
from gradsmith.lower.backend import Backend
from gradsmith.lower.kernel import KernelSpec
from gradsmith.lower.nests.nest import Nest, natural_rows, per_row, row_counter
from gradsmith.lower.schedule.order import Needs
from gradsmith.lower.sizes import nominal
from gradsmith.lower.stage import Fused, Stage, Stages
from gradsmith.lower.templates import Template

_REACH = 12  # kernels that a stage may move past; further would undo the order's savings in memory
_MOST_STAGES = 16  # in a kernel; more would spill registers and compile slowly
_FEWEST_ROWS = 8  # that keep the workers of a common machine busy
_MOST_HELD_BACK = 4  # times its own work, that a sum in few parts may confine to its few tasks
_TINY = 1024  # elements of a nest that is not worth fusing for the sake of a shared read


@dataclass(frozen=True, eq=False)
class _Fit:
    """How some stages share a kernel. Groups of equal layers have one, and so are fused once."""

    rows: Dim
    spec: Template[KernelSpec] | None  # None for a group of nests
    # By a stage's template and the numbers that the group has for its buffers.
    joined: dict[Hashable, _Fit | None] = field(default_factory=dict)
    kernels: dict[tuple[int, ...], Template[KernelSpec]] = field(default_factory=dict)


@dataclass(eq=False)
class FusionGroup:
    position: int
    fit: _Fit
    stages: list[Stage] = field(default_factory=list)
    awaited: bool = False  # whether another group needs it
    reads: set[Buffer] = field(default_factory=set)
    writes: set[Buffer] = field(default_factory=set)
    numbers: dict[Buffer, int] = field(default_factory=dict)

    @property
    def rows(self) -> Dim:
        return self.fit.rows

    def add(self, stage: Stage) -> None:
        self.stages.append(stage)
        self.reads.update(stage.reads)
        self.writes.update(stage.writes)
        for buffer in stage.writes + stage.reads:
            self.numbers.setdefault(buffer, len(self.numbers))


def fuse(stages: Stages, order: Sequence[Stage], needs: Needs, backend: Backend) -> list[Fused]:
    """The kernels, in the order that they run."""
    groups: list[FusionGroup] = []
    home: dict[Stage, FusionGroup] = {}
    alone = cache(_alone)
    for position, stage in enumerate(order):
        before = {home[each] for each in needs[stage]}
        latest = max((group.position for group in before), default=-1)
        nearby = groups[: -_REACH - 1 : -1] if stage.is_nest else []
        # Producers first. Either the stage moves up to the group, or the group waits for it.
        for group in sorted(nearby, key=before.__contains__, reverse=True):
            moves_up = group.position >= latest
            if (moves_up or not group.awaited) and _makes_room(group, stage, stages):
                if not moves_up:
                    index = len(groups) - 1 - nearby.index(group)
                    groups.append(groups.pop(index))
                    group.position = position
                break
        else:
            groups.append(group := FusionGroup(position, alone(stage.template)))
        group.add(stage)
        home[stage] = group
        for other in before - {group}:
            other.awaited = True
    readers = Tally(buffer for stage in order for buffer in stage.reads)
    return [_fused(group, stages, readers, backend) for group in groups]


def _alone(template: Template[Nest | KernelSpec]) -> _Fit:
    if isinstance(work := template.work, Nest):
        return _Fit(natural_rows(work), None)
    return _Fit(1, Template(work, tuple(dict.fromkeys(template.buffers))))


def _makes_room(group: FusionGroup, stage: Stage, stages: Stages) -> bool:
    """Whether `stage` can join `group`, whose fit is then ready for it."""
    key = stage.template, *map(group.numbers.get, stage.writes + stage.reads)
    if key not in (known := group.fit.joined):
        known[key] = _fit_with(group, stage, stages)
    if (fit := known[key]) is not None:
        group.fit = fit
    return fit is not None


def _fit_with(group: FusionGroup, stage: Stage, stages: Stages) -> _Fit | None:
    assert isinstance(stage.work, Nest)
    if len(group.stages) >= _MOST_STAGES:
        return None
    if group.fit.spec is None:
        rows = _shared_rows(group, stage, stages)
        return None if rows is None else _Fit(rows, None)
    if group.writes.isdisjoint(stage.reads) or stage.writes[0] in group.stages[0].reads:
        return None
    joined = group.fit.spec.on(tuple(group.numbers)).with_epilogue(stage.work)
    buffers = tuple(dict.fromkeys([*group.numbers, *stage.writes, *stage.reads]))
    return None if joined is None else _Fit(1, Template(joined, buffers))


def _shared_rows(group: FusionGroup, stage: Stage, stages: Stages) -> Dim | None:
    nests = [each.work for each in (*group.stages, stage) if isinstance(each.work, Nest)]
    if not any(nest.axes or nest.part for nest in nests):
        return 1  # scalars, related or not
    # Small nests that merely could share a kernel stay apart, so that layers have equal kernels.
    if group.writes.isdisjoint(stage.reads) and not any(
        _TINY < nominal(nests[-1].size) < 2 * nominal(stages.sizes[buffer])
        for buffer in group.reads.intersection(stage.reads)
    ):
        return None
    if len({nest.part for nest in nests} - {None}) > 1:
        return None
    # Partial sums fix the number of tasks, which must not hold back much larger work.
    for summing in (n for n in nests if n.part and nominal(n.part.extent) < _FEWEST_ROWS):
        largest = max(nominal(nest.work) for nest in nests)
        if largest > _MOST_HELD_BACK * max(nominal(summing.work), _TINY):
            return None
    own = natural_rows(nests[-1])
    # The fewer rows first: with more, the other nest would lose its inner loop.
    for rows in sorted(dict.fromkeys([group.rows, own]), key=nominal):
        starves = nominal(rows) < min(_FEWEST_ROWS, max(nominal(group.rows), nominal(own)))
        if not starves and _rows_stand_alone(nests, rows, stages):
            return rows
    return None


def _rows_stand_alone(nests: Sequence[Nest], rows: Dim, stages: Stages) -> bool:
    """Whether each row touches only its own stretch of every buffer that the nests write."""
    cuts = [cut for nest in nests if (cut := per_row(nest, rows))]
    if len(cuts) < len(nests):
        return False
    pairs = list(zip(nests, cuts, strict=True))
    written = {nest.place.buffer: (nest, cut) for nest, cut in pairs}
    row, flat = row_counter(rows), not any(cut.axes for cut in cuts)
    for nest, cut in reversed(pairs):  # the newcomer fails soonest
        # Left with no loop, a nest has vectors only if the whole kernel is one flat loop.
        needs_vectors = nest.size != rows or (nest.axes and nest.terms)
        if not cut.axes and (len(nest.axes) > 1 or (needs_vectors and not flat)):
            return False
        for load in (load for load in loads_of(nest.value) if load.buffer in written):
            writer, own = written[load.buffer]
            stretch = exact_quotient(stages.sizes[load.buffer], rows)
            if writer.part is not None or stretch is None:
                return False
            for place, loops in ((load, cut), (writer.place, own)) if rows != 1 else ():
                offset = substitute(place.index, loops.values) - row.dim * stretch
                # Unguarded, it is in bounds for the first row and the last, so within its own.
                if row in variables_of(offset) or (
                    _has_guards(nest.value) and within(offset, stretch) is not TRUE
                ):
                    return False
    return True


@lru_cache(64)
def _has_guards(value: Scalar) -> bool:
    return any(isinstance(node, Apply) and node.op == "guarded" for node in walk([value]))


def _fused(group: FusionGroup, stages: Stages, readers: Tally[Buffer], backend: Backend) -> Fused:
    inside = [buffer for stage in group.stages for buffer in stage.reads]
    private = tuple(
        buffer
        for stage in group.stages
        for buffer in stage.writes
        if buffer in stages.temporaries and readers[buffer] == inside.count(buffer)
    )
    buffers, key = tuple(group.numbers), tuple(map(group.numbers.__getitem__, private))
    if key not in (known := group.fit.kernels):
        known[key] = Template(_spec(group, private, stages, backend), buffers)
    return Fused(known[key], buffers, group.stages)


def _spec(
    group: FusionGroup, private: tuple[Buffer, ...], stages: Stages, backend: Backend
) -> KernelSpec:
    if group.fit.spec is not None:
        return group.fit.spec.on(tuple(group.numbers)).with_private(private)
    whole = (stage.work for stage in group.stages if isinstance(stage.work, Nest))
    nests = tuple(nest.over(*cut) for nest in whole if (cut := per_row(nest, group.rows)))
    # Only a buffer that the cut nests still load is known to lie in a stretch for each row.
    loaded = {load.buffer for nest in nests for load in loads_of(nest.value)}
    private = tuple(buffer for buffer in private if buffer in loaded)
    stretches = tuple(exact_quotient(stages.sizes[b], group.rows) or 0 for b in private)
    return backend.rows_kernel(group.rows, nests, private, stretches)
