"""Choosing what to recompute, so that a call fits in a limit on memory."""

import json
from collections.abc import Mapping
from dataclasses import replace

from gradsmith.driver.cache import cached
from gradsmith.driver.fingerprint import fingerprint
from gradsmith.driver.pipeline import LOOP_VALUES, CompileOptions, lower, run_passes
from gradsmith.errors import OutOfMemoryError
from gradsmith.ir.dims import Atom, Dim, substitute
from gradsmith.ir.dims.bounds import at_bounds
from gradsmith.ir.routine import Routine
from gradsmith.loops.statements import Let
from gradsmith.lower.kernel import WORKERS
from gradsmith.lower.plan import materialized
from gradsmith.passes.loops.optimize import has_loops
from gradsmith.passes.rematerialize import choices

_MOST_TRIALS = 4  # each is a whole lowering
_KEPT_ANSWERS = 4096

Dropped = tuple[int, ...]


class PlanSearch:
    """The ways to run `routine` with weights, state and arena within the memory limit."""

    def __init__(self, routine: Routine, options: CompileOptions) -> None:
        self.routine, self.options, self.limit = routine, options, options.memory_limit
        self._variants: dict[bool, Routine] = {}
        self._arenas: dict[Dropped, tuple[list[Let], Dim]] = {}
        self._answers: dict[tuple[Dim, ...], tuple[Dropped, int]] = {}

    def fitting(self, sizes: Mapping[Atom, Dim], workers: int) -> CompileOptions:
        """The options that fit at `sizes` with the least recomputation. Nothing is compiled."""
        if self.limit is None:
            return self.options
        layout = self.routine.layout
        fixed = layout.state_bytes + layout.frozen_bytes + layout.outside_bytes
        dropped, arena = self._answer({**sizes, WORKERS: workers}, self.limit - fixed)
        if fixed + arena > self.limit:
            given = ", ".join(f"{symbol} = {sizes[symbol]}" for symbol in self.routine.symbols)
            raise OutOfMemoryError(
                f"this step needs at least {fixed + arena} bytes{given and f' when {given}'}, "
                f"but memory_limit is {self.limit}",
                hint=f"weights and optimizer state take {fixed} of them; "
                "raise the limit, or use a smaller batch",
            )
        return replace(self.options, dropped=dropped)

    def dropped_within(self, sizes: Mapping[Atom, Dim], workers: int, room: int) -> Dropped:
        """What to recompute for an arena of `room` bytes or, failing that, for the smallest."""
        return self._answer({**sizes, WORKERS: workers}, room)[0]

    def _answer(self, sizes: Mapping[Atom, Dim], room: int) -> tuple[Dropped, int]:
        question = (room, *(sizes[symbol] for symbol in (WORKERS, *self.routine.symbols)))
        if question not in self._answers:
            # Once there are plans to consult, more sizes are not worth an entry on disk each.
            key = None if self._arenas else fingerprint(self.routine, self.options, question).key
            text = cached(key, lambda: json.dumps(self._search(sizes, room)).encode())
            dropped, arena = json.loads(text)
            if len(self._answers) >= _KEPT_ANSWERS:
                self._answers.clear()
            self._answers[question] = (tuple(dropped), arena)
        return self._answers[question]

    def _search(self, sizes: Mapping[Atom, Dim], room: int) -> tuple[Dropped, int]:
        """A variant and its arena: the cheapest found within `room`, or else the smallest.

        The pass's estimates only say where to look. Each verdict is that of a real plan.
        """
        found = self._search_with((), sizes, room)
        if found[1] <= room or not has_loops(self._simplified(()).roots):
            return found
        return min(found, self._search_with((LOOP_VALUES,), sizes, room), key=lambda each: each[1])

    def _search_with(
        self, base: Dropped, sizes: Mapping[Atom, Dim], room: int
    ) -> tuple[Dropped, int]:
        if (whole := self._arena(base, sizes)) <= room:
            return base, whole
        routine = self._simplified(base)
        ladder = choices(
            routine, materialized(routine), lambda dim: int(substitute(at_bounds(dim), sizes))
        )
        ladder = [each._replace(dropped=(*base, *each.dropped)) for each in ladder]

        def arena(rung: int) -> int:
            return self._arena(ladder[rung].dropped, sizes)

        over, within = 0, len(ladder) - 1
        if arena(within) > room:
            return ladder[within].dropped, min(whole, arena(within))
        for _ in range(_MOST_TRIALS):
            low, high = ladder[within].nbytes, ladder[over].nbytes
            aim = low + (high - low) * (room - arena(within)) // (arena(over) - arena(within))
            rung = next(n for n in range(over + 1, within + 1) if ladder[n].nbytes <= aim)
            if rung == within:
                break
            over, within = (over, rung) if arena(rung) <= room else (rung, within)
        return ladder[within].dropped, arena(within)

    def _simplified(self, dropped: Dropped) -> Routine:
        if (lean := LOOP_VALUES in dropped) not in self._variants:
            options = replace(self.options, dropped=dropped)
            self._variants[lean] = run_passes(self.routine, options, "guard")
        return self._variants[lean]

    def _arena(self, dropped: Dropped, sizes: Mapping[Atom, Dim]) -> int:
        if dropped not in self._arenas:
            plan = lower(self._simplified(dropped), replace(self.options, dropped=dropped))
            self._arenas[dropped] = (plan.sizing, plan.total)
        sizing, total = self._arenas[dropped]
        known = dict(sizes)
        for each in sizing:
            known[each.name] = substitute(each.value, known)
        return int(substitute(total, known))
