"""In-place reuse: a result takes the place of an input which nothing reads again.

Besides the memory, this saves fetching the result's cache lines before they are written.
"""

from collections.abc import Sequence

from gradsmith.loops.scalars import Buffer
from gradsmith.lower.kernel import KernelSpec
from gradsmith.lower.nests.stages import Stage, Stages


def in_place_aliases(
    kernels: Sequence[tuple[KernelSpec, list[Stage]]], stages: Stages
) -> dict[Buffer, Buffer]:
    """For each temporary that can lie in an earlier one, that earlier one."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for number, (_, members) in enumerate(kernels):
        for buffer in (b for stage in members for b in (*stage.reads, *stage.writes)):
            first.setdefault(buffer, number)
            last[buffer] = number
    aliases: dict[Buffer, Buffer] = {}
    for number, (spec, members) in enumerate(kernels):
        used = stages.temporaries.intersection(b for s in members for b in (*s.reads, *s.writes))
        made = {b for b in used if first[b] == number < last[b]}
        spent = {b for b in used if first[b] < number == last[b]}
        for result, source in spec.in_place() if made and spent else ():
            fits = source in spent and stages.sizes[source] == stages.sizes[result]
            if fits and result in made and result.dtype == source.dtype:
                aliases[result] = aliases.get(source, source)
                made.remove(result)
                spent.remove(source)
    return aliases
