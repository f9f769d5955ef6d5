"""Statements and functions of the loop IR.

Vectors are explicit in one construct: the body of `Lanes` is written for one lane and runs for all
of them at once. Code generation turns each access into a broadcast, a contiguous vector or a
gather, by its stride in the lane counter.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gradsmith.ir.dims import Atom, Counter, Dim
from gradsmith.loops.scalars import Buffer, Local, Scalar


class Pointer(NamedTuple):
    """The address of an element."""

    buffer: Buffer
    index: Dim = 0  # type: ignore[assignment]  # hides tuple.index, which nothing needs


@dataclass(frozen=True)
class For:
    """`for counter in range(start, stop, step)`."""

    counter: Atom
    start: Dim
    stop: Dim
    body: Body
    step: int = 1


@dataclass(frozen=True)
class Lanes:
    """`body` for the first `active` values of `lane`, in step.

    Loops and conditions inside must be the same for every lane. An access that all lanes share is
    not masked, so a body with one needs an active lane.
    """

    lane: Counter
    active: Dim
    body: Body


@dataclass(frozen=True)
class If:
    condition: Scalar
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    index: Dim
    value: Scalar


@dataclass(frozen=True)
class StoreAddress:
    """Put an address, which need not be valid, in an int64 buffer, for a `View` to take up."""

    buffer: Buffer
    index: Dim
    address: Pointer


@dataclass(frozen=True)
class Assign:
    """Set a local: in every lane, or in the active ones inside `Lanes` unless `whole` is set."""

    local: Local
    value: Scalar
    whole: bool = False


@dataclass(frozen=True)
class Let:
    """Give `name` the value of an index for the rest of the enclosing body."""

    name: Atom
    value: Dim


@dataclass(frozen=True)
class View:
    """Point `buffer` at an element of another buffer, or at an int64 address."""

    buffer: Buffer
    source: Pointer | Scalar


@dataclass(frozen=True)
class Transpose:
    """Transpose the square of which each of `rows` holds one row across its lanes."""

    rows: tuple[Local, ...]


@dataclass(frozen=True)
class Prefetch:
    """Hint that an address, which need not be valid, is about to be used."""

    address: Pointer


@dataclass(frozen=True)
class CallFunction:
    function: LoopFunction
    args: tuple[Pointer | Dim, ...]


@dataclass(frozen=True)
class Launch:
    """Call `function(task, worker, *args)` for every task below `tasks`, in parallel.

    It goes through the `parallel_for` of the table at `host`, where `parallel` holds.
    """

    function: LoopFunction
    tasks: Dim
    args: tuple[Pointer | Dim, ...]
    host: Buffer
    parallel: Scalar


@dataclass(frozen=True)
class HostCall:
    """Call the function named `slot` in the table at `host`, with the table's pool and `args`."""

    host: Buffer
    slot: str
    args: tuple[Pointer | Dim, ...]


@dataclass(frozen=True)
class Return:
    status: Dim


Statement: TypeAlias = (
    For | Lanes | If | Store | StoreAddress | Assign | Let | View | Transpose | Prefetch
    | CallFunction | Launch | HostCall | Return
)  # fmt: skip
Body: TypeAlias = Sequence[Statement]


@dataclass(frozen=True, eq=False)
class LoopFunction:
    """A function of buffers and indices. Buffers that it writes overlap none of its others.

    A function that returns a status returns 0 when it reaches its end.
    """

    name: str
    params: tuple[Buffer | Atom, ...]
    body: Body
    returns_status: bool = False


def nested(body: Body) -> Iterator[Statement]:
    """Every statement of `body`, at any depth."""
    for statement in body:
        yield statement
        if isinstance(statement, For | Lanes | If):
            yield from nested(statement.body)
        if isinstance(statement, If):
            yield from nested(statement.otherwise)


def written_by(body: Body) -> set[Buffer | Local]:
    """The buffers and locals that `body` may change."""
    written: set[Buffer | Local] = set()
    for statement in nested(body):
        if isinstance(statement, Store | StoreAddress | View):
            written.add(statement.buffer)
        elif isinstance(statement, Assign):
            written.add(statement.local)
        elif isinstance(statement, Transpose):
            written.update(statement.rows)
        elif isinstance(statement, CallFunction | Launch | HostCall):
            written.update(arg.buffer for arg in statement.args if isinstance(arg, Pointer))
    return written
