"""The order of stages: every check before any update, and buffers alive as briefly as may be."""

from collections import defaultdict
from collections.abc import Container, Iterator
from itertools import pairwise

from gradsmith.loops.scalars import Buffer
from gradsmith.lower.sizes import nominal
from gradsmith.lower.stage import Stage, Stages

Needs = dict[Stage, list[Stage]]
_MOST_READERS = 4  # run early to free a buffer; looking at more would make scheduling quadratic


def dependencies(stages: Stages, state: Container[Buffer]) -> Needs:
    """What must run before each stage.

    A stage that overwrites `state` waits for every check and for every reader of the old value.
    """
    needs: Needs = {}
    writer: dict[Buffer, Stage] = {}
    readers: defaultdict[Buffer, list[Stage]] = defaultdict(list)
    last_check: list[Stage] = []
    for stage in stages.stages:
        needs[stage] = [writer[buffer] for buffer in stage.reads if buffer in writer]
        for buffer in stage.reads:
            readers[buffer].append(stage)
        writer |= {buffer: stage for buffer in stage.writes if buffer not in state}
        if stage.ordering.can_fail:
            needs[stage] += last_check
            last_check = [stage]
    for stage in stages.stages:
        for buffer in stage.writes:
            if buffer in state:
                needs[stage] += last_check + [r for r in readers[buffer] if r is not stage]
    _order_background(stages.stages, needs, last_check, bool(stages.counts))
    return {stage: list(dict.fromkeys(before)) for stage, before in needs.items()}


def _in_turn(stages: list[Stage]) -> list[Stage]:
    """The stages that start background work."""
    return sorted((s for s in stages if s.ordering.turn), key=lambda s: s.ordering.turn)


def _order_background(
    stages: list[Stage], needs: Needs, last_check: list[Stage], has_counts: bool
) -> None:
    """Background work starts in turn, and none is under way when a check may end the call."""
    starts = _in_turn(stages)
    for earlier, later in pairwise(starts):
        needs[later].append(earlier)
    for stage in starts:
        needs[stage] += last_check if stage.ordering.commits else []
    waits = [s for s in stages if s.ordering.waits and not s.ordering.commits]
    for check in (stage for stage in stages if stage.ordering.can_fail):
        # The test of a count comes before the work that uses the count, exchanges included.
        behind = _followers(check, waits, needs) if has_counts else set()
        needs[check] += [wait for wait in waits if wait not in behind]


def _followers(first: Stage, roots: list[Stage], needs: Needs) -> set[Stage]:
    """The stages on the way to `roots` that need `first`."""
    found, done = {first}, set[Stage]()
    for stage in _depth_first(roots, needs, done):
        done.add(stage)
        if not found.isdisjoint(needs[stage]):
            found.add(stage)
    return found


def _depth_first(roots: list[Stage], needs: Needs, done: set[Stage]) -> Iterator[Stage]:
    """Stages after what they need. The caller adds each to `done`, and may add others."""
    stack: list[tuple[Stage | None, Iterator[Stage]]] = [(None, iter(roots))]
    while stack:
        stage, pending = stack[-1]
        following = next((each for each in pending if each not in done), None)
        if following is not None:
            stack.append((following, iter(needs[following])))
        elif stack.pop() and stage is not None and stage not in done:
            yield stage


def schedule(stages: Stages, needs: Needs) -> list[Stage]:
    """Finish results shallowest first, computing what each needs only when it is needed.

    So a layer's update follows its gradient at once, and a recomputed value comes just in time.
    """
    depth: dict[Stage, int] = {}
    done: set[Stage] = set()
    for stage in _depth_first(stages.stages, needs, done):
        done.add(stage)
        depth[stage] = 1 + max((depth[each] for each in needs[stage]), default=0)
    deepest_first = {s: sorted(before, key=lambda b: -depth[b]) for s, before in needs.items()}
    waiting: defaultdict[Buffer, dict[Stage, None]] = defaultdict(dict)
    for stage in stages.stages:
        for buffer in stages.temporaries.intersection(stage.reads):
            waiting[buffer][stage] = None

    def size(buffer: Buffer) -> int:
        return nominal(stages.nbytes(buffer)) if buffer in stages.temporaries else 0

    def last_readers(buffer: Buffer) -> list[Stage]:
        """The stages that `buffer` is kept for, if running them now would free memory."""
        left = list(waiting[buffer]) if len(waiting[buffer]) <= _MOST_READERS else []
        ready = all(done.issuperset(needs[s]) and not s.ordering.waits for s in left)
        made = sum(size(written) for stage in left for written in stage.writes)
        return left if ready and 2 * made <= size(buffer) else []

    order: list[Stage] = []
    done.clear()
    ends = [
        s
        for s in stages.stages
        if not stages.temporaries.issuperset(s.writes) or s.ordering.can_fail
    ]
    # Background work starts as soon as it can, and is waited for only when its result is needed.
    early = [s for s in _in_turn(stages.stages) if not s.ordering.commits]
    waits = [s for s in stages.stages if s.ordering.waits]
    roots = [*early, *sorted(ends, key=depth.__getitem__), *waits]
    for needed in _depth_first(roots, deepest_first, done):
        queue = [needed]
        for stage in queue:
            if stage in done:
                continue
            done.add(stage)
            order.append(stage)
            for buffer in stage.reads:
                waiting[buffer].pop(stage, None)
                queue += last_readers(buffer)
    return order
