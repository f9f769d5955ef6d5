"""Results that take the place of an input which nothing reads again.

Besides the memory, this saves fetching the result's cache lines before they are written.
"""

from collections.abc import Iterator, Sequence

from gradsmith.backends.cpu.gemm.kernel import Contraction
from gradsmith.backends.cpu.rows import Rows
from gradsmith.loops.scalars import Buffer, loads_of
from gradsmith.lower.kernel import Recipe
from gradsmith.lower.nests.stages import Stage, Stages


def overwritten(
    kernels: Sequence[tuple[Recipe, list[Stage]]], stages: Stages
) -> dict[Buffer, Buffer]:
    """For each temporary that can lie in an earlier one, that earlier one."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for number, (_, members) in enumerate(kernels):
        for buffer in (b for stage in members for b in (*stage.reads, *stage.writes)):
            first.setdefault(buffer, number)
            last[buffer] = number
    hosts: dict[Buffer, Buffer] = {}
    for number, (recipe, members) in enumerate(kernels):
        used = stages.temporaries.intersection(b for s in members for b in (*s.reads, *s.writes))
        made = {b for b in used if first[b] == number < last[b]}
        spent = {b for b in used if first[b] < number == last[b]}
        for result, source in _read_in_place(recipe) if made and spent else ():
            fits = source in spent and stages.sizes[source] == stages.sizes[result]
            if fits and result in made and result.dtype == source.dtype:
                hosts[result] = hosts.get(source, source)
                made.remove(result)
                spent.remove(source)
    return hosts


def _read_in_place(recipe: Recipe) -> Iterator[tuple[Buffer, Buffer]]:
    """Results, each with an input whose every element is read last as the result's is computed."""
    if isinstance(recipe, Rows):
        nests, factors = recipe.nests, set()
    elif isinstance(recipe, Contraction):
        nests, factors = recipe.epilogue, {x.buffer for x in loads_of(recipe.a, recipe.b)}
    else:
        return
    loads = [(n, load) for n, nest in enumerate(nests) for load in loads_of(nest.value)]
    for number, nest in enumerate(nests):
        if nest.reduces:
            continue
        barred = {x.buffer for n, x in loads if n > number or x.index != nest.place.index}
        sources = dict.fromkeys(load.buffer for _, load in loads)
        yield from ((nest.place.buffer, b) for b in sources if b not in barred and b not in factors)
