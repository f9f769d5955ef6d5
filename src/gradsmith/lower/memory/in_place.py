"""In-place reuse: a result takes the place of an input which nothing reads again.

Besides the memory, this saves fetching the result's cache lines before they are written.
"""

from collections.abc import Sequence
from functools import cache

from gradsmith.loops.scalars import Buffer
from gradsmith.lower.kernel import KernelSpec
from gradsmith.lower.stage import Fused, Stages
from gradsmith.lower.templates import Template


def in_place_aliases(kernels: Sequence[Fused], stages: Stages) -> dict[Buffer, Buffer]:
    """For each temporary that can lie in an earlier one, that earlier one."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for number, kernel in enumerate(kernels):
        for buffer in kernel.buffers:
            first.setdefault(buffer, number)
            last[buffer] = number
    aliases: dict[Buffer, Buffer] = {}
    offers = cache(_offers)
    for number, (template, buffers, _) in enumerate(kernels):
        used = stages.temporaries.intersection(buffers)
        made = {b for b in used if first[b] == number < last[b]}
        spent = {b for b in used if first[b] < number == last[b]}
        for pair in offers(template) if made and spent else ():
            result, source = map(buffers.__getitem__, pair)
            fits = source in spent and stages.sizes[source] == stages.sizes[result]
            if fits and result in made and result.dtype == source.dtype:
                aliases[result] = aliases.get(source, source)
                made.remove(result)
                spent.remove(source)
    return aliases


def _offers(template: Template[KernelSpec]) -> list[tuple[int, ...]]:
    """`KernelSpec.in_place`, by the numbers of the buffers."""
    return [tuple(map(template.buffers.index, pair)) for pair in template.work.in_place()]
