"""Software prefetching: asking for memory before it is needed."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gradsmith.ir import Dim
from gradsmith.ir.dims import Counter, ceil_divide, substitute
from gradsmith.ir.dtypes import itemsize
from gradsmith.loops.nests import loop
from gradsmith.loops.scalars import Buffer, Load, Local, Scalar, apply, as_index, loads_of, number
from gradsmith.loops.statements import Assign, Pointer, Statement, StoreAddress
from gradsmith.lower.kernel import KernelContext
from gradsmith.lower.sizes import nominal_stride
from gradsmith.target import Target

LINE_BYTES = 64
_CAPACITY = 511  # with a spare entry that takes the overflow, the queue is one page of 4 KiB
_ENTRY_VECTORS = 4  # about as much as memory delivers in one turn of the micro-kernel


class CounterRange(NamedTuple):
    """So many values of a counter."""

    counter: Counter
    start: Dim
    length: Dim


class Upcoming(NamedTuple):
    """Memory that will be used after a product: `width` elements for each of its rows."""

    start: Load
    step: Dim
    width: Dim


class PrefetchQueue:
    """Addresses for the next product to prefetch, a few at a time, while it computes.

    Asked for all at once, they would stall the core almost as long as the misses themselves.
    An address may lie outside its buffer, since it is never read. Scalar targets queue none.
    """

    def __init__(self, context: KernelContext) -> None:
        self._bytes = entry_bytes(context.target)
        self.table = context.workspace("queue", "int64", _CAPACITY + 1 if self._bytes else 0)
        self._count = Local("queued", "int64", 1)
        self.count = as_index(self._count)

    def clear(self) -> Statement:
        return Assign(self._count, number(0, "int64"))

    def add(self, start: Pointer, width: Dim, rows: Dim = 1, step: Dim = 0) -> list[Statement]:
        """Queue `rows` runs of `width` elements, `step` apart."""
        return self._add(start.buffer, rows, width, lambda row: start.index + row * step)

    def add_block(self, value: Scalar, rows: CounterRange, run: CounterRange) -> list[Statement]:
        """Queue what `value` reads in a block, of the buffers that `run` walks along.

        A quantized weight has two, with less than an element for each step.
        """

        def first(load: Load, row: Dim) -> Dim:
            return substitute(load.index, {rows.counter: rows.start + row, run.counter: run.start})

        loads, body = loads_of(value), []
        if len({load.buffer for load in loads}) < len(loads) or any(x.children for x in loads):
            return []  # an index that is itself loaded may not exist ahead
        for load in loads:
            if 0 < (stride := nominal_stride(load.index, run.counter)) <= 1:
                width = ceil_divide(run.length, round(1 / stride))
                body += self._add(load.buffer, rows.length, width, partial(first, load))
        return body

    def _add(
        self, buffer: Buffer, rows: Dim, width: Dim, first: Callable[[Dim], Dim]
    ) -> list[Statement]:
        if not self._bytes:
            return []
        size = self._bytes // itemsize(buffer.dtype)

        def entry(row: Dim, number: Dim) -> list[Statement]:
            return [
                StoreAddress(self.table, self.count, Pointer(buffer, first(row) + number * size)),
                Assign(self._count, apply("min", self._count + 1, _CAPACITY)),
            ]

        count = ceil_divide(width, size)
        return loop("wanted_row", rows, lambda row: loop("wanted", count, partial(entry, row)))


def entry_bytes(target: Target) -> int:
    """What is fetched from each address in the queue."""
    return _ENTRY_VECTORS * target.vector_bytes
