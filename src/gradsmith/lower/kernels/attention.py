"""Tiled attention. A task takes one head and a few queries at a time, so memory is linear in the
sequence, and keys that a causal mask hides from all of those queries are never touched."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from gradsmith.ir import Call, Dim
from gradsmith.ir.dims import ceil_divide, dim_max, dim_min, round_up
from gradsmith.ir.types import tensor_types
from gradsmith.loops.indexing import linearize
from gradsmith.loops.nests import across_lanes, bind, loop, padded_loop, vector_loop
from gradsmith.loops.scalars import (
    Buffer,
    Local,
    Scalar,
    apply,
    guarded,
    index_value,
    nonnegative,
    number,
    select,
)
from gradsmith.loops.statements import Assign, Pointer, Statement, Store
from gradsmith.lower.kernel import TASK, Context, Kernel, clamp
from gradsmith.lower.kernels.operands import Operand, addressed, operand, stored
from gradsmith.lower.kernels.tiles import Matrix, Tiles
from gradsmith.lower.stages import Stages, family
from gradsmith.lower.tensors import Tensor
from gradsmith.ops.nn.attention import attention_backward, attention_forward
from gradsmith.ops.primitive import broadcast_index
from gradsmith.ops.primitives.random import uniform

_BLOCK_STRIPS = 8  # of queries, summed at a time into the gradients of keys and values


class Inputs(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    bias: Operand | None
    key: Operand | None
    scale: float
    diagonal: Dim | None
    rate: float


@family(attention_backward)
@family(attention_forward)
def _attention(call: Call, stages: Stages) -> list[Tensor]:
    nodes = call.operands()
    given = {
        name: None
        if node is None
        else (addressed if name in ("q", "dout") else operand)(stages, node)
        for name, node in nodes.items()
    }
    inputs = Inputs(*(given[name] for name in Inputs._fields[:5]), **call.attrs)  # type: ignore[arg-type]
    types = list(tensor_types(call.type))
    results = [stages.allocate(each.shape, each.dtype) for each in types]
    outputs = [stored(tensor, each.shape) for tensor, each in zip(results, types, strict=True)]
    recipe: Forward | Backward
    if call.op is attention_forward:
        recipe = Forward(inputs, *outputs)
    else:
        recipe = Backward(inputs, given["dout"], given["out"], given["stats"], *outputs)  # type: ignore[arg-type]
    stages.add(recipe, [tensor.buffer for tensor in results])
    return results


class _Panels(NamedTuple):
    """A packed right-hand operand."""

    buffer: Buffer
    step: Dim
    width: Dim


class _Head:
    """What both passes share: sizes, packed operands and the scores of one head."""

    def __init__(self, inputs: Inputs, context: Context, dtype: str) -> None:
        self.inputs, self.context, self.dtype = inputs, context, dtype
        self.tiles = tiles = Tiles(context, dtype)
        self.batches, self.queries, self.heads, self.features = inputs.q.shape
        _, self.keys, self.key_heads, self.values = inputs.v.shape
        self.group = self.heads // dim_max(self.key_heads, 1)
        # Room for whole strips of keys, and rows that are no power of two apart.
        self.score_row = round_up(self.keys + tiles.rows, 2 * tiles.columns) + tiles.lanes
        self.start: list[Statement] = []
        self.in_order = self.table("in_order", self.keys, lambda j: j)
        self.q_offsets = self.table("q_offsets", self.features, inputs.q.last_offset)

    def table(self, name: str, count: Dim, offset: Callable[[Dim], Dim]) -> Pointer:
        buffer = self.context.workspace(name, "int64", count)
        self.start += self.tiles.fill_offsets(buffer, count, offset)
        return Pointer(buffer)

    def panels(self, name: str, depth: Dim, width: Dim) -> _Panels:
        step = (round_up(depth, 8) + 1) * self.tiles.columns
        size = step * ceil_divide(width, self.tiles.columns)
        return _Panels(self.context.workspace(name, self.dtype, size), step, width)

    def matrix(self, name: str, rows: Dim, columns: Dim) -> tuple[Buffer, Dim]:
        """A row-major buffer with room for whole tiles, and the distance between its rows."""
        row = round_up(columns, self.tiles.columns)
        return self.context.workspace(name, self.dtype, round_up(rows, self.tiles.rows) * row), row

    def pack(self, into: _Panels, depth: Dim, read: Matrix) -> list[Statement]:
        return self.tiles.pack(Pointer(into.buffer), into.step, depth, into.width, read)

    def multiply(
        self,
        rows: list[Pointer],
        offsets: Pointer,
        depth: Dim,
        b: _Panels,
        c: Pointer,
        c_row: Dim,
        width: Dim | None = None,
        accumulate: bool = False,
    ) -> Statement:
        panels = ceil_divide(b.width if width is None else width, self.tiles.columns)
        packed = Pointer(b.buffer)
        return self.tiles.multiply(
            rows, offsets, depth, packed, b.step, panels, c, c_row, int(accumulate)
        )

    def strip_of(self, buffer: Buffer, start: Dim, step: Dim) -> list[Pointer]:
        return [Pointer(buffer, start + r * step) for r in range(self.tiles.rows)]

    def seen(self, body: list[Statement], name: str, query: Dim) -> Dim:
        """How many keys `query` sees."""
        if self.inputs.diagonal is None:
            return self.keys
        return bind(
            body, name, clamp(query + self.inputs.diagonal + 1, 0, self.keys), self.keys + 1
        )

    def score(self, product: Scalar, at: tuple[Dim, Dim, Dim, Dim], seen: Dim) -> Scalar:
        """The score at (batch, head, query, key), which is -inf from key `seen` on."""
        bias, visible = self.inputs.bias, nonnegative(seen - 1 - at[3])
        scaled = product * self.inputs.scale
        if bias is None:
            return select(visible, scaled, -math.inf)
        return guarded(visible, scaled + bias(*broadcast_index(at, bias.shape)), -math.inf)

    def dropped(self, value: Scalar, at: tuple[Dim, Dim, Dim, Dim]) -> Scalar:
        key, rate = self.inputs.key, self.inputs.rate
        if key is None or rate == 0:
            return value
        position = linearize(at, (self.batches, self.heads, self.queries, self.keys))
        kept = uniform(key(), index_value(position)) >= rate
        return select(kept, value * (1 / (1 - rate) if rate < 1 else 0), 0)

    def position(self, heads: Dim) -> tuple[Dim, Dim]:
        """The batch and the head of this task."""
        count = dim_max(heads, 1)
        batch = bind(self.start, "batch", TASK.dim // count, self.batches)
        return batch, bind(self.start, "head", TASK.dim % count, heads)

    def kernel(self, name: str, body: list[Statement], tasks: Dim, products: Dim) -> Kernel:
        pairs = self.batches * self.heads * self.queries * self.keys
        flops = (2 if self.inputs.diagonal is None else 1) * pairs * products
        return Kernel(name, self.start + body, tasks, flops // 16 + pairs, flops)


class Forward(NamedTuple):
    inputs: Inputs
    out: Operand
    stats: Operand

    def generate(self, context: Context) -> Kernel:
        (q, k, v, *_), dtype = self.inputs, self.out.value.dtype
        h = _Head(self.inputs, context, dtype)
        tiles, lanes = h.tiles, h.tiles.lanes
        keys, values = h.panels("keys", h.features, h.keys), h.panels("values", h.keys, h.values)
        scores = context.workspace("scores", dtype, tiles.rows * h.score_row)
        sums, sums_row = h.matrix("sums", 1, h.values)
        batch, head = h.position(h.heads)
        key_head = head // dim_max(h.group, 1)
        best, total, value = (Local(name, dtype, lanes) for name in ("best", "total", "value"))
        row_value = Local("row_value", dtype, 1)

        def strip(number_: Dim) -> list[Statement]:
            first, body = number_ * tiles.rows, list[Statement]()
            height = dim_min(h.queries - first, tiles.rows)
            limit = h.seen(body, "limit", first + height - 1)

            def find_peak(r: Dim) -> list[Statement]:
                row = list[Statement]()
                seen = h.seen(row, "seen", first + r)

                def each(j: Dim) -> list[Statement]:
                    score = h.score(scores[r * h.score_row + j], (batch, head, first + r, j), seen)
                    # A NaN need not win here: it reaches the sum of powers anyway.
                    higher = Assign(best, select(value > best, value, best))
                    return [Assign(value, score), higher, Store(scores, r * h.score_row + j, value)]

                row += [
                    Assign(best, number(-math.inf, dtype)),
                    *padded_loop("j", limit, lanes, each),
                ]
                peak = across_lanes("max", best)
                return [
                    *row,
                    self.stats.store(
                        select(peak.eq(-math.inf), 0, peak), batch, head, first + r, 0
                    ),
                ]

            def exponentiate(r: Dim) -> list[Statement]:
                def each(j: Dim) -> list[Statement]:
                    at = r * h.score_row + j
                    kept = h.dropped(value, (batch, head, first + r, j))
                    power = Assign(value, apply("exp", scores[at] - row_value))
                    return [power, Assign(total, total + value), Store(scores, at, kept)]

                whole = across_lanes("add", total)
                return [
                    Assign(row_value, self.stats(batch, head, first + r, 0)),
                    Assign(total, number(0, dtype)),
                    *padded_loop("j", limit, lanes, each),
                    self.stats.store(select(whole.eq(0), 0, 1 / whole), batch, head, first + r, 1),
                ]

            def finish(r: Dim) -> list[Statement]:
                def each(d: Dim) -> list[Statement]:
                    mean = sums[r * sums_row + d] * self.stats(batch, head, first + r, 1)
                    return [self.out.store(mean, batch, first + r, head, d)]

                return vector_loop("d", h.values, lanes, each)

            rows = tiles.strip(first, h.queries, lambda i: q.address(batch, i, head, 0))
            weights = h.strip_of(scores, 0, h.score_row)
            return [
                *body,
                h.multiply(
                    rows, h.q_offsets, h.features, keys, Pointer(scores), h.score_row, limit
                ),
                *loop("r", height, find_peak),
                *loop("r", height, exponentiate),
                h.multiply(weights, h.in_order, limit, values, Pointer(sums), sums_row),
                *loop("r", height, finish),
            ]

        body = [
            *h.pack(keys, h.features, lambda d, j: k(batch, j, key_head, d)),
            *h.pack(values, h.keys, lambda j, d: v(batch, j, key_head, d)),
            *loop("strip", ceil_divide(h.queries, tiles.rows), strip),
        ]
        return h.kernel("attention", body, h.batches * h.heads, h.features + h.values)


class Backward(NamedTuple):
    inputs: Inputs
    dout: Operand
    out: Operand
    stats: Operand
    dq: Operand
    dk: Operand
    dv: Operand

    def generate(self, context: Context) -> Kernel:
        return _Backward(self, context).generate()


class _Backward(_Head):
    """A task takes a key head, with all the query heads that share it."""

    def __init__(self, recipe: Backward, context: Context) -> None:
        super().__init__(recipe.inputs, context, recipe.dq.value.dtype)
        self.recipe = recipe
        self.block = block = self.tiles.rows * _BLOCK_STRIPS
        self.dout_offsets = self.table("dout_offsets", self.values, recipe.dout.last_offset)
        self.by_query = self.table("by_query", block, lambda i: i * self.score_row)
        self.keys_across = self.panels("keys_across", self.features, self.keys)
        self.values_across = self.panels("values_across", self.values, self.keys)
        self.keys_down = self.panels("keys_down", self.keys, self.features)
        self.q_block = self.panels("q_block", block, self.features)
        self.dout_block = self.panels("dout_block", block, self.values)
        self.weights = context.workspace("weights", self.dtype, block * self.score_row)
        self.slopes = context.workspace("slopes", self.dtype, block * self.score_row)
        self.dq = self.matrix("dq", 1, self.features)
        self.dk = self.matrix("dk", self.keys, self.features)
        self.dv = self.matrix("dv", self.keys, self.values)
        self.batch, self.key_head = self.position(self.key_heads)

    def generate(self) -> Kernel:
        recipe, (_, k, v, *_), batch, head = self.recipe, self.inputs, self.batch, self.key_head
        lanes, zero = self.tiles.lanes, number(0, self.dtype)
        body = [
            *self.pack(self.keys_across, self.features, lambda d, j: k(batch, j, head, d)),
            *self.pack(self.values_across, self.values, lambda d, j: v(batch, j, head, d)),
            *self.pack(self.keys_down, self.keys, lambda j, d: k(batch, j, head, d)),
        ]

        def clear(buffer: Buffer, row: Dim) -> list[Statement]:
            size = round_up(self.keys, self.tiles.rows) * row
            return vector_loop("n", size, lanes, lambda n: [Store(buffer, n, zero)])

        def each_head(member: Dim) -> list[Statement]:
            blocks = ceil_divide(self.queries, self.block)
            return loop(
                "block",
                blocks,
                lambda n: self.queries_from(n * self.block, head * self.group + member),
            )

        body += [*clear(*self.dk), *clear(*self.dv), *loop("member", self.group, each_head)]
        body += self.copy_out(self.dk, recipe.dk, 0, self.keys, head)
        body += self.copy_out(self.dv, recipe.dv, 0, self.keys, head)
        products = 3 * self.features + 2 * self.values
        return self.kernel("attention_backward", body, self.batches * self.key_heads, products)

    def copy_out(
        self, source: tuple[Buffer, Dim], into: Operand, first: Dim, count: Dim, head: Dim
    ) -> list[Statement]:
        buffer, row = source

        def each(r: Dim) -> list[Statement]:
            def copy(d: Dim) -> list[Statement]:
                return [into.store(buffer[r * row + d], self.batch, first + r, head, d)]

            return vector_loop("d", into.shape[3], self.tiles.lanes, copy)

        return loop("r", count, each)

    def queries_from(self, start: Dim, head: Dim) -> list[Statement]:
        q, dout, batch, tiles = self.inputs.q, self.recipe.dout, self.batch, self.tiles
        body: list[Statement] = []
        count = bind(body, "count", dim_min(self.queries - start, self.block), self.block + 1)
        key_strips = ceil_divide(self.seen(body, "block_limit", start + count - 1), tiles.rows)

        def query_strip(number_: Dim) -> list[Statement]:
            offset, body = number_ * tiles.rows, list[Statement]()
            first, height, corner = (
                start + offset,
                dim_min(count - offset, tiles.rows),
                offset * self.score_row,
            )
            limit = self.seen(body, "limit", first + height - 1)
            for x, offsets, across, into in (
                (q, self.q_offsets, self.keys_across, self.weights),
                (dout, self.dout_offsets, self.values_across, self.slopes),
            ):
                rows = [
                    x.address(batch, dim_min(first + r, self.queries - 1), head, 0)
                    for r in range(tiles.rows)
                ]
                body.append(
                    self.multiply(
                        rows,
                        offsets,
                        x.shape[3],
                        across,
                        Pointer(into, corner),
                        self.score_row,
                        limit,
                    )
                )
            filled = key_strips * tiles.rows
            body += loop(
                "r",
                height,
                lambda r: self.one_query(
                    first + r, head, corner + r * self.score_row, limit, filled
                ),
            )
            slopes = self.strip_of(self.slopes, corner, self.score_row)
            body.append(
                self.multiply(
                    slopes, self.in_order, limit, self.keys_down, Pointer(self.dq[0]), self.dq[1]
                )
            )
            return body + self.copy_out(self.dq, self.recipe.dq, first, height, head)

        def key_strip(number_: Dim) -> list[Statement]:
            first = number_ * tiles.rows
            return [
                self.multiply(
                    self.strip_of(a, first, 1),
                    self.by_query,
                    count,
                    b,
                    Pointer(c, first * row),
                    row,
                    accumulate=True,
                )
                for a, b, (c, row) in (
                    (self.weights, self.dout_block, self.dv),
                    (self.slopes, self.q_block, self.dk),
                )
            ]

        return [
            *body,
            *self.pack(self.q_block, count, lambda i, d: q(batch, start + i, head, d)),
            *self.pack(self.dout_block, count, lambda i, d: dout(batch, start + i, head, d)),
            *loop("strip", ceil_divide(count, tiles.rows), query_strip),
            *loop("strip", key_strips, key_strip),
        ]

    def one_query(
        self, query: Dim, head: Dim, row: Dim, limit: Dim, filled: Dim
    ) -> list[Statement]:
        """Turn a row of products into probabilities and slopes, then zeros up to `filled`."""
        recipe, batch, lanes, zero = (
            self.recipe,
            self.batch,
            self.tiles.lanes,
            number(0, self.dtype),
        )
        dot, weight, slope = (Local(name, self.dtype, lanes) for name in ("dot", "weight", "slope"))
        expected = Local("expected", self.dtype, 1)
        body: list[Statement] = [Assign(dot, zero)]
        seen = self.seen(body, "seen", query)

        def add_product(d: Dim) -> list[Statement]:
            at = (batch, query, head, d)
            return [Assign(dot, apply("fma", recipe.dout(*at), recipe.out(*at), dot))]

        def each(j: Dim) -> list[Statement]:
            at, (peak, inverse) = (
                (batch, head, query, j),
                (recipe.stats(batch, head, query, n) for n in (0, 1)),
            )
            score = self.score(self.weights[row + j], at, seen)
            change = self.dropped(self.slopes[row + j], at) - expected
            return [
                Assign(weight, apply("exp", score - peak) * inverse),
                Assign(slope, weight * change * self.inputs.scale),
                Store(self.weights, row + j, self.dropped(weight, at)),
                Store(self.slopes, row + j, slope),
            ]

        def fill(j: Dim) -> list[Statement]:
            return [Store(self.weights, row + j, zero), Store(self.slopes, row + j, zero)]

        body += vector_loop("d", self.values, lanes, add_product)
        body += [Assign(expected, across_lanes("add", dot)), *padded_loop("j", limit, lanes, each)]
        return body + vector_loop(
            "j", round_up(filled, lanes), lanes, fill, ceil_divide(limit, lanes)
        )
