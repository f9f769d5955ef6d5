"""Stages, which are what lowering makes of a graph, and the kernels that they are fused into."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gradsmith.ir import Dim, Expr
from gradsmith.ir.dims import Bounded
from gradsmith.ir.dtypes import itemsize
from gradsmith.loops.scalars import Buffer
from gradsmith.lower.kernel import KernelSpec, Ordering
from gradsmith.lower.nests.nest import Nest
from gradsmith.lower.templates import Template


@dataclass(eq=False)
class Stage:
    template: Template[Nest | KernelSpec]  # over the buffers that it writes, then those it reads
    writes: tuple[Buffer, ...]
    reads: tuple[Buffer, ...]
    source: Expr
    ordering: Ordering

    @staticmethod
    def of(
        work: Nest | KernelSpec, reads: Sequence[Buffer], source: Expr, ordering: Ordering
    ) -> Stage:
        writes = (work.place.buffer,) if isinstance(work, Nest) else work.writes
        reads = tuple(dict.fromkeys(reads))
        return Stage(Template(work, writes + reads), writes, reads, source, ordering)

    @property
    def is_nest(self) -> bool:
        return isinstance(self.template.work, Nest)

    @cached_property
    def work(self) -> Nest | KernelSpec:
        return self.template.on(self.writes + self.reads)


@dataclass
class Stages:
    """The stages of a routine, each after those that it reads, and their buffers."""

    stages: list[Stage] = field(default_factory=list)
    sizes: dict[Buffer, Dim] = field(default_factory=dict)  # in elements
    temporaries: set[Buffer] = field(default_factory=set)
    constants: dict[Buffer, bytes] = field(default_factory=dict)
    flags: dict[str, Buffer] = field(default_factory=dict)  # a byte for each name to report
    counts: dict[Buffer, Bounded] = field(default_factory=dict)  # where each is stored

    def nbytes(self, buffer: Buffer) -> Dim:
        return self.sizes[buffer] * itemsize(buffer.dtype)

    def temporary(self, size: Dim, dtype: str) -> Buffer:
        buffer = Buffer(f"t{len(self.sizes)}", dtype)
        self.sizes[buffer] = size
        self.temporaries.add(buffer)
        return buffer

    def flag(self, name: str) -> Buffer:
        if name not in self.flags:
            self.flags[name] = Buffer(f"flag{len(self.flags)}", "uint8")
            self.sizes[self.flags[name]] = 1
        return self.flags[name]


class Fused(NamedTuple):
    """The kernel that runs `stages`: `template` on `buffers`."""

    template: Template[KernelSpec]
    buffers: tuple[Buffer, ...]
    stages: list[Stage]

    @property
    def spec(self) -> KernelSpec:
        return self.template.on(self.buffers)
