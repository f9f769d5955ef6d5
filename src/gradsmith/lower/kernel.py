"""What every kernel family provides.

A family describes a kernel with a *spec*: a NamedTuple of scalars, buffers, indices and further
tuples, with a `generate` method. Recipes are compared after their buffers are renamed by position,
so equal kernels are generated and compiled once however many layers use them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from gradsmith.ir import Dim
from gradsmith.ir.dims import Atom, Symbol, dim_max, dim_min, round_up
from gradsmith.ir.dtypes import itemsize
from gradsmith.loops.scalars import Buffer, Load, Rewriter, Scalar, loads_of
from gradsmith.loops.statements import Body, LoopFunction, Pointer, Statement, View
from gradsmith.lower.tensors import ALIGNMENT
from gradsmith.target import Target

# Their names cannot be those of users' dimensions, which are identifiers.
TASK, WORKER, WORKERS, STATUS = (Symbol(f"${n}") for n in ("task", "worker", "workers", "status"))
HOST = Buffer("host", "uint8")
WORKSPACE = Buffer("workspace", "uint8")
FAILURE = Buffer("failure", "uint8")  # a failed check leaves its value and its bound here

PARALLEL_CYCLES = 12_000  # below this, waking other threads costs more than it saves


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
    workspace_bytes: Dim = 0  # for each worker
    _offsets: dict[Buffer, Dim] = field(default_factory=dict)

    def workspace(self, name: str, dtype: str, elements: Dim) -> Buffer:
        """A buffer that is each worker's own. It holds nothing when a task starts."""
        buffer = Buffer(name, dtype)
        self._offsets[buffer] = self.workspace_bytes
        self.workspace_bytes += round_up(elements * itemsize(dtype), ALIGNMENT)
        return buffer

    def function(self, name: str, body: Body, returns_status: bool = False) -> LoopFunction:
        """`body` as a function of the task, the worker and the kernel's parameters."""
        start = WORKER.dim * self.workspace_bytes
        views: list[Statement] = [
            View(buffer, Pointer(WORKSPACE, start + offset))
            for buffer, offset in self._offsets.items()
        ]
        return LoopFunction(name, (TASK, WORKER, *self.params), [*views, *body], returns_status)

    def arguments(self) -> tuple[Pointer | Dim, ...]:
        """The kernel's own parameters, to pass on to a function made by `function`."""
        return tuple(Pointer(p) if isinstance(p, Buffer) else p.dim for p in self.params)

    def lanes(self, dtype: str) -> int:
        return self.target.lanes(itemsize(dtype))


class KernelSpec(Protocol):
    def generate(self, context: KernelContext) -> Kernel: ...


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return dim_max(dim_min(dim, high), low)


def buffers_in(part: Any) -> Iterator[Buffer]:
    """The buffers that a spec mentions, in a fixed order and with repeats."""
    if isinstance(part, Buffer):
        yield part
    elif isinstance(part, Scalar):
        yield from (load.buffer for load in loads_of(part))
    elif isinstance(part, tuple):
        for each in part:
            yield from buffers_in(each)


def map_spec(part: Any, scalars: Rewriter, buffers: Callable[[Buffer], Buffer]) -> Any:
    if isinstance(part, Buffer):
        return buffers(part)
    if isinstance(part, Scalar):
        return scalars(part)
    if not isinstance(part, tuple):
        return part
    parts = [map_spec(each, scalars, buffers) for each in part]
    return tuple(parts) if type(part) is tuple else type(part)(*parts)


def canonical_form(
    spec: KernelSpec, hosts: Mapping[Buffer, Buffer]
) -> tuple[KernelSpec, dict[Buffer, Buffer]]:
    """`spec` with its buffers, or their `hosts`, named by position, and the new name of each."""
    names: dict[Buffer, Buffer] = {}

    def rename(buffer: Buffer) -> Buffer:
        buffer = hosts.get(buffer, buffer)
        if buffer not in names:
            names[buffer] = Buffer(f"b{len(names)}", buffer.dtype)
        return names[buffer]

    scalars = Rewriter(on_load=lambda load: Load(rename(load.buffer), load.index))
    return map_spec(spec, scalars, rename), names
