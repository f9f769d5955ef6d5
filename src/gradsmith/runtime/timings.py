"""The marks that a profiled call leaves, as the time and the work of each kernel."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradsmith.ir.dims import Atom, Dim, substitute
from gradsmith.lower.descriptions import KernelInfo
from gradsmith.lower.kernel import WORKERS

MANY_WORKERS = (16, 64)


class Mark(NamedTuple):
    seconds: float
    word: int  # the first of the scratch memory: after a kernel that defines a count, its value


class KernelTime(NamedTuple):
    name: str
    layers: tuple[str, ...]
    start: float  # seconds from the start of the call
    seconds: float
    flops: int
    bytes: int
    kind: str = ""
    phase: str = ""
    tasks: tuple[int, ...] = ()  # on each of `MANY_WORKERS`, or 0 if it launches work of its own
    threads: int = 1


def kernel_times(
    kernels: Sequence[KernelInfo], marks: Sequence[Mark], sizes: Mapping[Atom, Dim], workers: int
) -> list[KernelTime]:
    known, times = {**sizes, WORKERS: workers}, []
    for kernel, start, stop in zip(kernels, marks, marks[1:], strict=False):
        if (count := kernel.defines) is not None:
            known[count] = stop.word
        dims = kernel.flops, kernel.nbytes, kernel.spare_cycles
        flops, nbytes, spare = (int(substitute(each, known)) for each in dims)
        tasks = [int(substitute(kernel.tasks, {**known, WORKERS: n})) for n in MANY_WORKERS]
        time = KernelTime(
            kernel.name, kernel.layers, start.seconds - marks[0].seconds,
            stop.seconds - start.seconds, flops, nbytes, kernel.kind, kernel.phase,
            tuple(n if spare >= 0 else min(n, 1) for n in tasks), workers,
        )  # fmt: skip
        times.append(time)
    return times
