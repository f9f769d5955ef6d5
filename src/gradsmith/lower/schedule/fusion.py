"""Gathering ordered stages into kernels.

Loop nests share a kernel when they can be cut into the same rows and each row reads only what that
row wrote. A nest joins any other kernel as its epilogue, where that kernel allows it.
"""

from collections import Counter as Tally
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from gradsmith.ir import Dim
from gradsmith.ir.dims import exact_quotient, substitute, variables_of
from gradsmith.loops.scalars import TRUE, Apply, Buffer, Scalar, loads_of, walk, within
from gradsmith.lower.backend import Backend
from gradsmith.lower.kernel import KernelSpec
from gradsmith.lower.nests.nest import Nest, natural_rows, per_row, row_counter
from gradsmith.lower.nests.stages import Stage, Stages
from gradsmith.lower.schedule.order import Needs
from gradsmith.lower.sizes import nominal

_REACH = 12  # kernels that a stage may move past; further would undo the order's savings in memory
_MOST_STAGES = 16  # in a kernel; more would spill registers and compile slowly
_FEWEST_ROWS = 8  # that keep the workers of a common machine busy
_MOST_HELD_BACK = 4  # times its own work, that a sum in few parts may confine to its few tasks
_TINY = 1024  # elements of a nest that is not worth fusing for the sake of a shared read


@dataclass(eq=False)
class FusionGroup:
    position: int
    rows: Dim
    spec: KernelSpec | None  # None for a group of nests
    stages: list[Stage] = field(default_factory=list)
    awaited: bool = False  # whether another group needs it
    reads: set[Buffer] = field(default_factory=set)
    writes: set[Buffer] = field(default_factory=set)

    def add(self, stage: Stage) -> None:
        self.stages.append(stage)
        self.reads.update(stage.reads)
        self.writes.update(stage.writes)


def fuse(
    stages: Stages, order: Sequence[Stage], needs: Needs, backend: Backend
) -> list[tuple[KernelSpec, list[Stage]]]:
    """The spec of each kernel and the stages in it, in the order that they run."""
    groups: list[FusionGroup] = []
    home: dict[Stage, FusionGroup] = {}
    for position, stage in enumerate(order):
        before = {home[each] for each in needs[stage]}
        latest = max((group.position for group in before), default=-1)
        nearby = groups[: -_REACH - 1 : -1] if isinstance(stage.work, Nest) else []
        # Producers first. Either the stage moves up to the group, or the group waits for it.
        for group in sorted(nearby, key=lambda group: group not in before):
            moves_up = group.position >= latest
            if (moves_up or not group.awaited) and _makes_room(group, stage, stages):
                if not moves_up:
                    index = len(groups) - 1 - nearby.index(group)
                    groups.append(groups.pop(index))
                    group.position = position
                break
        else:
            work = stage.work
            rows, spec = (natural_rows(work), None) if isinstance(work, Nest) else (1, work)
            groups.append(group := FusionGroup(position, rows, spec))
        group.add(stage)
        home[stage] = group
        for other in before - {group}:
            other.awaited = True
    readers = Tally(buffer for stage in order for buffer in stage.reads)
    return [(_spec(group, stages, readers, backend), group.stages) for group in groups]


def _makes_room(group: FusionGroup, stage: Stage, stages: Stages) -> bool:
    """Whether `stage` can join `group`, whose rows or spec are then ready for it."""
    assert isinstance(stage.work, Nest)
    if len(group.stages) >= _MOST_STAGES:
        return False
    if group.spec is None:
        if (rows := _shared_rows(group, stage, stages)) is not None:
            group.rows = rows
        return rows is not None
    if group.writes.isdisjoint(stage.reads) or stage.work.place.buffer in group.stages[0].reads:
        return False
    joined = group.spec.with_epilogue(stage.work)
    group.spec = joined or group.spec
    return joined is not None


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


def _spec(
    group: FusionGroup, stages: Stages, readers: Tally[Buffer], backend: Backend
) -> KernelSpec:
    inside = Tally(buffer for stage in group.stages for buffer in stage.reads)
    private = tuple(
        buffer
        for stage in group.stages
        for buffer in stage.writes
        if buffer in stages.temporaries and readers[buffer] == inside[buffer]
    )
    if group.spec is not None:
        return group.spec.with_private(private)
    whole = (stage.work for stage in group.stages if isinstance(stage.work, Nest))
    nests = tuple(nest.over(*cut) for nest in whole if (cut := per_row(nest, group.rows)))
    # Only a buffer that the cut nests still load is known to lie in a stretch for each row.
    loaded = {load.buffer for nest in nests for load in loads_of(nest.value)}
    private = tuple(buffer for buffer in private if buffer in loaded)
    stretches = tuple(exact_quotient(stages.sizes[b], group.rows) or 0 for b in private)
    return backend.rows_kernel(group.rows, nests, private, stretches)
