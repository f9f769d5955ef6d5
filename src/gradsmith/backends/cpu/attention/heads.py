"""What both passes of tiled attention share."""

import math
from collections.abc import Callable
from typing import NamedTuple

from gradsmith.backends.cpu.gemm.packing import Matrix, MrBlock, Panels, Sums, Tiles
from gradsmith.backends.cpu.operands import Operand
from gradsmith.ir import Dim
from gradsmith.ir.dims import Counter, ceil_divide, dim_max, round_up
from gradsmith.loops.indexing import linearize
from gradsmith.loops.nests import across_lanes, bind, loop, nest, vector_loop
from gradsmith.loops.scalars import (
    Buffer,
    Local,
    Scalar,
    apply,
    as_index,
    cast,
    guarded,
    index_value,
    nonnegative,
    number,
    select,
)
from gradsmith.loops.statements import Assign, Pointer, Statement
from gradsmith.lower.kernel import TASK, Kernel, KernelContext, clamp
from gradsmith.ops.primitive import broadcast_index
from gradsmith.ops.primitives.random import uniform

_FLOPS_PER_CYCLE = 16  # rough: it only says if threads are worth waking
_LONGEST = 1 << 31  # of a sequence, whose scores could never be computed


class Inputs(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    bias: Operand | None
    key: Operand | None
    scale: float
    diagonal: Dim | None
    rate: float
    floor: float | None


class Packed(NamedTuple):
    """A packed right-hand operand."""

    buffer: Buffer
    step: Dim
    width: Dim


class Head:
    """The sizes, the packed operands and the scores of a task's head, which is one of `heads`."""

    def __init__(
        self, inputs: Inputs, context: KernelContext, dtype: str, heads: Dim, task: Dim = TASK.dim
    ) -> None:
        self.inputs, self.context, self.dtype = inputs, context, dtype
        self.batches, self.queries, self.heads, self.features = inputs.q.shape
        _, self.keys, self.key_heads, self.values = inputs.v.shape
        self.tiles = tiles = Tiles(context, dtype, result=(None, self.features))
        self.group = self.heads // dim_max(self.key_heads, 1)
        # Room for whole MR blocks of keys, and rows that are no power of two apart.
        self.score_row = round_up(self.keys + tiles.mr, 2 * tiles.nr) + tiles.lanes
        self.tables: list[Statement] = []
        self.in_order = self.table("in_order", self.keys, lambda j: j)
        self.q_offsets = self.table("q_offsets", self.features, inputs.q.last_offset)
        self.position: list[Statement] = []
        self.batch = bind(self.position, "batch", task // dim_max(heads, 1), self.batches)
        self.head = bind(self.position, "head", task % dim_max(heads, 1), heads)
        self.visible = self.keys  # the keys from here on are hidden from all of the task's queries
        self.is_padded = inputs.floor == -math.inf and inputs.bias is not None

    def find_padding(self, first_head: Dim, heads: Dim) -> list[Statement]:
        """Set `visible`, for some query heads. It costs a comparison for each entry of the bias."""
        bias, body = self.inputs.bias, list[Statement]()
        if self.is_padded and bias is not None and bias.shape[3] != 1:
            rows = [Counter("of_head", 1 if bias.shape[1] == 1 else heads)]
            rows.append(Counter("of_query", bias.shape[2]))

            def is_hidden(j: Dim) -> Scalar:
                at = (self.batch, first_head + rows[0].dim, rows[1].dim, j)
                return bias(*broadcast_index(at, bias.shape)).eq(-math.inf)

            self.visible = self.last_of(body, "visible", rows, self.keys, is_hidden, lambda j: j)
        return body

    def last_of(
        self,
        body: list[Statement],
        name: str,
        rows: list[Counter],
        columns: Dim,
        is_idle: Callable[[Dim], Scalar],
        place: Callable[[Dim], Dim],
    ) -> Dim:
        """One more than the greatest `place(column)` that is not idle, in any of `rows`."""
        last, zero = Local(f"{name}_end", "int32", self.tiles.lanes), number(0, "int32")

        def note(column: Dim) -> list[Statement]:
            end = select(is_idle(column), zero, cast(index_value(place(column) + 1), "int32"))
            return [Assign(last, apply("max", last, end))]

        body += [Assign(last, zero), *nest(rows, vector_loop("j", columns, self.tiles.lanes, note))]
        return bind(body, name, as_index(cast(across_lanes("max", last), "int64")), _LONGEST)

    def table(self, name: str, count: Dim, offset: Callable[[Dim], Dim]) -> Pointer:
        buffer = self.context.workspace(name, "int64", count)
        self.tables += self.tiles.fill_offsets(buffer, count, offset)
        return Pointer(buffer)

    def panels(self, name: str, depth: Dim, width: Dim) -> Packed:
        step = self.tiles.whole_panel_step(depth)
        size = step * ceil_divide(width, self.tiles.nr)
        return Packed(self.context.workspace(name, self.dtype, size), step, width)

    def matrix(self, name: str, rows: Dim, columns: Dim) -> tuple[Buffer, Dim]:
        """A row-major buffer with room for whole tiles, and the distance between its rows."""
        row = round_up(columns, self.tiles.nr)
        return self.context.workspace(name, self.dtype, round_up(rows, self.tiles.mr) * row), row

    def pack(
        self, into: Packed, depth: Dim, read: Matrix, width: Dim | None = None
    ) -> list[Statement]:
        width = into.width if width is None else width
        return self.tiles.pack(Pointer(into.buffer), into.step, depth, width, read)

    def multiply(
        self, a: MrBlock, b: Packed, c: Sums, width: Dim | None = None, accumulate: bool = False
    ) -> Statement:
        panels = ceil_divide(b.width if width is None else width, self.tiles.nr)
        return self.tiles.multiply(a, Panels(Pointer(b.buffer), b.step, panels), c, int(accumulate))

    def rows_of(self, buffer: Buffer, start: Dim, step: Dim) -> list[Pointer]:
        return [Pointer(buffer, start + r * step) for r in range(self.tiles.mr)]

    def query_rows(self, x: Operand, first: Dim, head: Dim) -> list[Pointer]:
        return self.tiles.mr_block(first, self.queries, lambda i: x.address(self.batch, i, head, 0))

    def copy_out(
        self, read: Matrix, into: Operand, first: Dim, count: Dim, head: Dim
    ) -> list[Statement]:
        def each(r: Dim) -> list[Statement]:
            def copy(d: Dim) -> list[Statement]:
                return [into.store(read(r, d), self.batch, first + r, head, d)]

            return vector_loop("d", into.shape[3], self.tiles.lanes, copy)

        return loop("r", count, each)

    def seen(self, body: list[Statement], name: str, query: Dim) -> Dim:
        """How many keys `query` sees."""
        if self.inputs.diagonal is None:
            return self.visible
        seen = clamp(query + self.inputs.diagonal + 1, 0, self.visible)
        return bind(body, name, seen, self.keys + 1)

    def score(self, product: Scalar, at: tuple[Dim, Dim, Dim, Dim], seen: Dim) -> Scalar:
        """The score at (batch, head, query, key), which is -inf from key `seen` on."""
        bias, visible = self.inputs.bias, nonnegative(seen - 1 - at[3])
        scaled = product * self.inputs.scale
        if bias is None:
            return select(visible, scaled, -math.inf)
        added = bias(*broadcast_index(at, bias.shape))
        return guarded(visible, self.unless_replaced(scaled, at) + added, -math.inf)

    def unless_replaced(self, value: Scalar, at: tuple[Dim, Dim, Dim, Dim]) -> Scalar:
        """`value`, or 0 where the bias stands in the product's place. The key must exist."""
        bias, floor = self.inputs.bias, self.inputs.floor
        if bias is None or floor is None:
            return value
        return select(bias(*broadcast_index(at, bias.shape)) <= floor, 0, value)

    def dropped(self, value: Scalar, at: tuple[Dim, Dim, Dim, Dim]) -> Scalar:
        key, rate = self.inputs.key, self.inputs.rate
        if key is None or rate == 0:
            return value
        position = linearize(at, (self.batches, self.heads, self.queries, self.keys))
        kept = uniform(key(), index_value(position)) >= rate
        return select(kept, value * (1 / (1 - rate) if rate < 1 else 0), 0)

    def kernel(self, name: str, body: list[Statement], tasks: Dim, products: Dim) -> Kernel:
        pairs = self.batches * self.heads * self.queries * self.keys
        flops = (2 if self.inputs.diagonal is None else 1) * pairs * products
        cycles = flops // _FLOPS_PER_CYCLE + pairs
        return Kernel(name, self.tables + self.position + body, tasks, cycles, flops)
