"""Kernel specs, which describe kernels, and the context in which kernels are generated."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, dataclass_transform

from gradsmith.ir import Dim
from gradsmith.ir.dims import Atom, Symbol, dim_max, dim_min, round_up
from gradsmith.ir.dims.bounds import upper_bound
from gradsmith.ir.dtypes import itemsize
from gradsmith.loops.scalars import Buffer, Load, Rewriter, Scalar, loads_of
from gradsmith.loops.statements import Body, LoopFunction, Pointer, Statement, View
from gradsmith.lower.nests.nest import Nest
from gradsmith.lower.sizes import NO_HINTS, SizeHints
from gradsmith.lower.tensors import ALIGNMENT
from gradsmith.target import Target

# Their names cannot be those of users' dimensions, which are identifiers.
TASK, WORKER, WORKERS, STATUS = (Symbol(f"${n}") for n in ("task", "worker", "workers", "status"))
HOST = Buffer("host", "uint8")
WORKSPACE = Buffer("workspace", "uint8")
FAILURE = Buffer("failure", "uint8")  # a failed check leaves its value and its bound here


class Kernel(NamedTuple):
    """`body` runs for each `TASK` below `tasks`, on some `WORKER`.

    With `tasks` None it runs once on the calling thread, and may launch work through `HOST`, or
    write `FAILURE` and return `STATUS`.
    """

    name: str
    body: Body
    tasks: Dim | None = None
    cycles: Dim = 0  # a rough cost
    flops: Dim = 0


@dataclass
class KernelContext:
    """What a generator knows besides its spec, and the workspace that it has asked for."""

    target: Target
    params: tuple[Buffer | Atom, ...]  # of the kernel, after TASK and WORKER
    shared: dict[Any, LoopFunction]  # helpers that many kernels call
    hints: SizeHints = NO_HINTS  # only for choices that cannot change a result
    workspace_bytes: Dim = 0  # for each worker
    _offsets: dict[Buffer, Dim] = field(default_factory=dict)

    def workspace(self, name: str, dtype: str, elements: Dim) -> Buffer:
        """A buffer that is each worker's own. It holds nothing when a task starts."""
        buffer = Buffer(name, dtype)
        self._offsets[buffer] = self.workspace_bytes
        self.workspace_bytes += round_up(upper_bound(elements) * itemsize(dtype), ALIGNMENT)
        return buffer

    def function(self, name: str, body: Body, returns_status: bool = False) -> LoopFunction:
        """`body` as a function of the task, the worker and the kernel's parameters."""
        start = WORKER.dim * self.workspace_bytes
        views: list[Statement] = [
            View(buffer, Pointer(WORKSPACE, start + offset))
            for buffer, offset in self._offsets.items()
        ]
        return LoopFunction(name, (TASK, WORKER, *self.params), [*views, *body], returns_status)

    def lanes(self, dtype: str) -> int:
        return self.target.lanes(itemsize(dtype))


class Ordering(NamedTuple):
    """When a stage may run, apart from the buffers that it reads."""

    can_fail: bool = False  # it may end the call: such stages run in order, before any update
    turn: int = 0  # if not 0, it starts background work, after those with earlier turns
    waits: bool = False  # for background work, so it runs as late as it can
    commits: bool = False  # that work follows every check; other work is over before any


@dataclass_transform(frozen_default=True)
class KernelSpec(ABC):
    """A frozen dataclass of scalars, buffers, indices and tuples of them that describes a kernel.

    Specs with one canonical form are generated and compiled once, however many layers use them.
    """

    output: Any  # the field that mentions the buffers it writes, unless it overrides `writes`
    private: tuple[Buffer, ...] = ()  # results that it alone reads, which get no memory

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    @abstractmethod
    def generate(self, context: KernelContext) -> Kernel: ...

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(buffers_in(self.output))

    @property
    def reads(self) -> tuple[Buffer, ...]:
        """The buffers whose earlier contents it needs: by default, all that it does not write."""
        writes = self.writes
        return tuple(b for b in buffers_in(tuple(vars(self).values())) if b not in writes)

    def in_place(self) -> Iterable[tuple[Buffer, Buffer]]:
        """Results, each with an input that it could overwrite as it goes."""
        return ()

    def with_private(self, buffers: tuple[Buffer, ...]) -> KernelSpec:
        """The spec, given that no other kernel reads `buffers`."""
        return self

    def with_epilogue(self, nest: Nest) -> KernelSpec | None:
        """The spec followed by `nest`, which reads its result, if one kernel can do both."""
        return None


Work = TypeVar("Work", bound=Nest | KernelSpec)


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return dim_max(dim_min(dim, high), low)


def buffers_in(part: Any) -> Iterator[Buffer]:
    """The buffers that a part of a spec mentions, in a fixed order and with repeats."""
    if isinstance(part, Buffer):
        yield part
    elif isinstance(part, Scalar):
        yield from (load.buffer for load in loads_of(part))
    elif isinstance(part, tuple):
        for each in part:
            yield from buffers_in(each)


def _mapped(part: Any, scalars: Rewriter, buffers: Callable[[Buffer], Buffer]) -> Any:
    if isinstance(part, Buffer):
        return buffers(part)
    if isinstance(part, Scalar):
        return scalars(part)
    if not isinstance(part, tuple):
        return part
    parts = [_mapped(each, scalars, buffers) for each in part]
    return tuple(parts) if type(part) is tuple else type(part)(*parts)


def renamed(work: Work, rename: Callable[[Buffer], Buffer]) -> Work:
    """`work` on other buffers."""
    scalars = Rewriter(on_load=lambda load: Load(rename(load.buffer), load.index))
    fields = work if isinstance(work, Nest) else vars(work).values()
    return type(work)(*_mapped(tuple(fields), scalars, rename))


def canonical_form(
    spec: KernelSpec, aliases: Mapping[Buffer, Buffer]
) -> tuple[KernelSpec, dict[Buffer, Buffer]]:
    """`spec` with its buffers, or their `aliases`, named by position, and the new name of each."""
    names: dict[Buffer, Buffer] = {}

    def rename(buffer: Buffer) -> Buffer:
        buffer = aliases.get(buffer, buffer)
        if buffer not in names:
            names[buffer] = Buffer(f"b{len(names)}", buffer.dtype)
        return names[buffer]

    return renamed(spec, rename), names
