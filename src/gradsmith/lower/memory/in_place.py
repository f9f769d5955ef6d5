"""Results that take the place of an input which nothing reads again.

Besides the memory, this saves fetching the result's cache lines before they are written.
"""

from collections.abc import Iterator, Sequence

from gradsmith.backends.cpu.gemm.kernel import GemmSpec
from gradsmith.backends.cpu.rows import RowsSpec
from gradsmith.loops.scalars import Buffer, loads_of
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
    hosts: dict[Buffer, Buffer] = {}
    for number, (spec, members) in enumerate(kernels):
        used = stages.temporaries.intersection(b for s in members for b in (*s.reads, *s.writes))
        made = {b for b in used if first[b] == number < last[b]}
        spent = {b for b in used if first[b] < number == last[b]}
        for result, source in _read_in_place(spec) if made and spent else ():
            fits = source in spent and stages.sizes[source] == stages.sizes[result]
            if fits and result in made and result.dtype == source.dtype:
                hosts[result] = hosts.get(source, source)
                made.remove(result)
                spent.remove(source)
    return hosts


def _read_in_place(spec: KernelSpec) -> Iterator[tuple[Buffer, Buffer]]:
    """Results, each with an input whose every element is read last as the result's is computed."""
    if isinstance(spec, RowsSpec):
        nests, factors = spec.nests, set()
    elif isinstance(spec, GemmSpec):
        nests, factors = spec.epilogue, {x.buffer for x in loads_of(spec.a, spec.b)}
    else:
        return
    loads = [(n, load) for n, nest in enumerate(nests) for load in loads_of(nest.value)]
    for number, nest in enumerate(nests):
        if nest.reduces:
            continue
        barred = {x.buffer for n, x in loads if n > number or x.index != nest.place.index}
        sources = dict.fromkeys(load.buffer for _, load in loads)
        yield from ((nest.place.buffer, b) for b in sources if b not in barred and b not in factors)
