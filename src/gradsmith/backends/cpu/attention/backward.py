"""The backward pass of tiled attention."""

import math

from gradsmith.backends.cpu.attention.heads import Head, Inputs
from gradsmith.backends.cpu.gemm.packing import Matrix, MrBlock, Sums
from gradsmith.backends.cpu.operands import Operand
from gradsmith.ir import Dim
from gradsmith.ir.dims import Counter, ceil_divide, dim_min, round_up
from gradsmith.loops.nests import across_lanes, bind, loop, padded_loop, vector_loop
from gradsmith.loops.scalars import Buffer, Local, Scalar, apply, guarded, nonnegative, number
from gradsmith.loops.statements import Assign, Pointer, Statement, Store
from gradsmith.lower.kernel import Kernel, KernelContext, KernelSpec

# MR blocks of queries that go into dk and dv at a time. More make fewer passes over those, but
# hold more rows of scores in cache.
_QUERY_BLOCKS = 8


class AttentionBackwardSpec(KernelSpec):
    inputs: Inputs
    dout: Operand
    out: Operand
    stats: Operand
    output: tuple[Operand, ...]  # the gradients of q, k and v

    def generate(self, context: KernelContext) -> Kernel:
        return _Backward(self, context).generate()


def _elements(buffer: Buffer, row: Dim) -> Matrix:
    return lambda r, d: buffer[r * row + d]


class _Backward(Head):
    """A task takes a key head, with all the query heads that share it."""

    def __init__(self, spec: AttentionBackwardSpec, context: KernelContext) -> None:
        super().__init__(spec.inputs, context, spec.output[0].value.dtype, spec.inputs.v.shape[2])
        self.spec = spec
        self.block = block = self.tiles.mr * _QUERY_BLOCKS
        self.dout_offsets = self.table("dout_offsets", self.values, spec.dout.last_offset)
        self.by_query = self.table("by_query", block, lambda i: i * self.score_row)
        self.keys_across = self.panels("keys_across", self.features, self.keys)
        self.values_across = self.panels("values_across", self.values, self.keys)
        self.keys_down = self.panels("keys_down", self.keys, self.features)
        self.q_block = self.panels("q_block", block, self.features)
        self.dout_block = self.panels("dout_block", block, self.values)
        self.weights = context.workspace("weights", self.dtype, block * self.score_row)
        self.dscores = context.workspace("dscores", self.dtype, block * self.score_row)
        self.dq = self.matrix("dq", 1, self.features)
        self.dk = self.matrix("dk", self.keys, self.features)
        self.dv = self.matrix("dv", self.keys, self.values)

    def generate(self) -> Kernel:
        spec, (_, k, v, *_), batch, head = self.spec, self.inputs, self.batch, self.head
        lanes, zero = self.tiles.lanes, number(0, self.dtype)
        body, keys = self.find_padding(head * self.group, self.group), self.visible
        body += [
            *self.pack(self.keys_across, self.features, lambda d, j: k(batch, j, head, d), keys),
            *self.pack(self.values_across, self.values, lambda d, j: v(batch, j, head, d), keys),
            *self.pack(self.keys_down, keys, lambda j, d: k(batch, j, head, d)),
        ]

        def clear(buffer: Buffer, row: Dim) -> list[Statement]:
            size = round_up(self.keys, self.tiles.mr) * row
            return vector_loop("n", size, lanes, lambda n: [Store(buffer, n, zero)])

        def each_head(member: Dim) -> list[Statement]:
            body, own = list[Statement](), head * self.group + member
            end = self.queries_with_gradient(body, own)
            blocks = ceil_divide(end, self.block)
            return body + loop(
                "block", blocks, lambda n: self.queries_from(n * self.block, end, own)
            )

        body += [*clear(*self.dk), *clear(*self.dv), *loop("member", self.group, each_head)]
        for sums, into in zip((self.dk, self.dv), spec.output[1:], strict=True):
            body += self.copy_out(_elements(*sums), into, 0, self.keys, head)
        products = 3 * self.features + 2 * self.values
        return self.kernel("attention_backward", body, self.batches * self.key_heads, products)

    def queries_with_gradient(self, body: list[Statement], head: Dim) -> Dim:
        """How many queries come before the padding, whose gradient is zero and gives zeros."""
        if not self.is_padded:
            return self.queries
        query, zero = Counter("query", self.queries), number(0, self.dtype)

        def is_zero(d: Dim) -> Scalar:
            return self.spec.dout(self.batch, query.dim, head, d).eq(0)

        end = self.last_of(body, "live", [query], self.values, is_zero, lambda _: query.dim)
        body += self.copy_out(lambda r, d: zero, self.spec.output[0], end, self.queries - end, head)
        return end

    def queries_from(self, start: Dim, end: Dim, head: Dim) -> list[Statement]:
        q, dout, batch, tiles = self.inputs.q, self.spec.dout, self.batch, self.tiles
        body: list[Statement] = []
        count = bind(body, "count", dim_min(end - start, self.block), self.block + 1)
        key_blocks = ceil_divide(self.seen(body, "block_limit", start + count - 1), tiles.mr)

        def query_block(number_: Dim) -> list[Statement]:
            offset, body = number_ * tiles.mr, list[Statement]()
            first, height = start + offset, dim_min(count - offset, tiles.mr)
            corner = offset * self.score_row
            limit = self.seen(body, "limit", first + height - 1)
            for x, offsets, across, into in (
                (q, self.q_offsets, self.keys_across, self.weights),
                (dout, self.dout_offsets, self.values_across, self.dscores),
            ):
                rows = self.query_rows(x, first, head)
                scores = Sums(Pointer(into, corner), self.score_row)
                body.append(
                    self.multiply(MrBlock(rows, offsets, x.shape[3]), across, scores, limit)
                )

            def each(r: Dim) -> list[Statement]:
                row = corner + r * self.score_row
                return self.one_query(first + r, head, row, limit, key_blocks * tiles.mr)

            a = MrBlock(self.rows_of(self.dscores, corner, self.score_row), self.in_order, limit)
            return [
                *body,
                *loop("r", height, each),
                self.multiply(a, self.keys_down, Sums(Pointer(self.dq[0]), self.dq[1])),
                *self.copy_out(_elements(*self.dq), self.spec.output[0], first, height, head),
            ]

        def key_block(number_: Dim) -> list[Statement]:
            first, body = number_ * tiles.mr, list[Statement]()
            for factors, b, (c, row) in (
                (self.weights, self.dout_block, self.dv),
                (self.dscores, self.q_block, self.dk),
            ):
                a = MrBlock(self.rows_of(factors, first, 1), self.by_query, count)
                body.append(
                    self.multiply(a, b, Sums(Pointer(c, first * row), row), accumulate=True)
                )
            return body

        return [
            *body,
            *self.pack(self.q_block, count, lambda i, d: q(batch, start + i, head, d)),
            *self.pack(self.dout_block, count, lambda i, d: dout(batch, start + i, head, d)),
            *loop("tile_row", ceil_divide(count, tiles.mr), query_block),
            *loop("tile_row", key_blocks, key_block),
        ]

    def one_query(
        self, query: Dim, head: Dim, row: Dim, limit: Dim, filled: Dim
    ) -> list[Statement]:
        """Turn a row of products into probabilities and their gradients, zero up to `filled`."""
        spec, batch, lanes = self.spec, self.batch, self.tiles.lanes
        zero = number(0, self.dtype)
        dot, weight, dscore = (Local(n, self.dtype, lanes) for n in ("dot", "weight", "dscore"))
        expected = Local("expected", self.dtype, 1)
        body: list[Statement] = [Assign(dot, zero)]
        seen = self.seen(body, "seen", query)

        def add_product(d: Dim) -> list[Statement]:
            at = (batch, query, head, d)
            return [Assign(dot, apply("fma", spec.dout(*at), spec.out(*at), dot))]

        def each(j: Dim) -> list[Statement]:
            at = (batch, head, query, j)
            maximum, inverse = (spec.stats(batch, head, query, n) for n in (0, 1))
            score = self.score(self.weights[row + j], at, seen)
            change = self.dropped(self.dscores[row + j], at) - expected
            gradient = weight * change * self.inputs.scale
            if self.inputs.floor not in (None, -math.inf):  # a replaced score can have weight
                gradient = guarded(nonnegative(seen - 1 - j), self.unless_replaced(gradient, at), 0)
            return [
                Assign(weight, apply("exp", score - maximum) * inverse),
                Assign(dscore, gradient),
                Store(self.weights, row + j, self.dropped(weight, at)),
                Store(self.dscores, row + j, dscore),
            ]

        def fill(j: Dim) -> list[Statement]:
            return [Store(self.weights, row + j, zero), Store(self.dscores, row + j, zero)]

        body += vector_loop("d", self.values, lanes, add_product)
        body += [Assign(expected, across_lanes("add", dot)), *padded_loop("j", limit, lanes, each)]
        return body + vector_loop(
            "j", round_up(filled, lanes), lanes, fill, ceil_divide(limit, lanes)
        )
