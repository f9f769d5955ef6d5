"""A processor's cores, and how many threads they are worth."""

from collections.abc import Sequence, Set
from typing import NamedTuple

# Every kernel waits for its last tile, which an efficiency core takes about three times as long
# over. They make up for that only where they are most of the processor.
_SLOW_PER_FAST = 2


class Core(NamedTuple):
    cpus: frozenset[int]  # its hyperthreads
    is_slow: bool = False  # an efficiency core, on a processor that has faster ones


def useful_threads(cores: Sequence[Core], allowed: Set[int]) -> int:
    """One for each core that has an `allowed` CPU, since hyperthreads share its vector units."""
    usable = [core for core in cores if not core.cpus.isdisjoint(allowed)]
    unknown = len(allowed - {cpu for core in usable for cpu in core.cpus})
    slow = sum(core.is_slow for core in usable)
    fast = len(usable) - slow + unknown
    count = fast + slow if slow >= _SLOW_PER_FAST * fast else fast
    # A small virtual machine calls its two CPUs one core, whatever they run on.
    return max(count, min(len(allowed), 2))
