"""The memory plan of a loop's body, whose offsets are plain sums of sizes."""

from collections.abc import Sequence
from itertools import accumulate

from gradsmith.ir import Dim
from gradsmith.ir.dims import provably_at_most
from gradsmith.loops.scalars import Buffer
from gradsmith.lower.memory.arena import Lifetime


def plan_slots(lifetimes: Sequence[Lifetime]) -> tuple[dict[Buffer, Dim], Dim]:
    """The offset of each buffer and the total, by linear scan over slots that are reused whole."""
    slots: list[Lifetime] = []  # each with the size of its first buffer and the life of its last
    places: dict[Buffer, int] = {}
    for each in sorted(lifetimes, key=lambda each: each.first):
        free = [n for n, slot in enumerate(slots) if slot.last < each.first]
        equal = (n for n in free if slots[n].nbytes == each.nbytes)
        larger = (n for n in free if provably_at_most(each.nbytes, slots[n].nbytes))
        places[each.buffer] = place = next(equal, next(larger, len(slots)))
        if place == len(slots):
            slots.append(each)
        slots[place] = slots[place]._replace(last=each.last)
    starts: list[Dim] = list(accumulate((slot.nbytes for slot in slots), initial=0))
    return {buffer: starts[place] for buffer, place in places.items()}, starts[-1]
