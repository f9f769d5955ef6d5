"""The forward pass. A task takes one head, MR queries at a time, so memory is linear in the
sequence, and keys that a causal mask hides from all of those queries are never touched."""

import math

from gradsmith.backends.cpu.attention.backward import AttentionBackwardSpec
from gradsmith.backends.cpu.attention.heads import Head, Inputs
from gradsmith.backends.cpu.gemm.packing import MrBlock, Sums
from gradsmith.backends.cpu.operands import Operand, addressed, operand, stored
from gradsmith.ir import Call, Dim
from gradsmith.ir.dims import ceil_divide, dim_max, dim_min
from gradsmith.ir.types import tensor_types
from gradsmith.loops.nests import across_lanes, bind, loop, padded_loop
from gradsmith.loops.scalars import Local, Scalar, apply, number, select
from gradsmith.loops.statements import Assign, Pointer, Statement, Store
from gradsmith.lower.kernel import TASK, WORKERS, Kernel, KernelContext, KernelSpec, clamp
from gradsmith.lower.nests.stages import StageBuilder
from gradsmith.lower.tensors import Tensor
from gradsmith.ops.nn.attention import attention_forward

_TASKS_PER_WORKER = 2
_LEAST_QUERIES, _MOST_SHARES = 48, 16  # that repay packing the keys and the values again


def lower_attention(call: Call, stages: StageBuilder) -> list[Tensor]:
    given = {
        name: (addressed if name in ("q", "dout") else operand)(stages, node)
        for name, node in call.operands().items()
        if node is not None
    }
    inputs = Inputs(*map(given.get, Inputs._fields[:5]), **call.attrs)  # type: ignore[arg-type]
    types = list(tensor_types(call.type))
    results = [stages.allocate(each.shape, each.dtype) for each in types]
    output = tuple(stored(tensor, each.shape) for tensor, each in zip(results, types, strict=True))
    if call.op is attention_forward:
        stages.add(AttentionSpec(inputs, output))
    else:
        saved = given["dout"], given["out"], given["stats"]
        stages.add(AttentionBackwardSpec(inputs, *saved, output))
    return results


class AttentionSpec(KernelSpec):
    inputs: Inputs
    output: tuple[Operand, ...]  # the result, and the statistics of each row

    def generate(self, context: KernelContext) -> Kernel:
        (q, k, v, *_), (out, stats) = self.inputs, self.output
        dtype = out.value.dtype
        # With more workers than heads, each task takes every so many MR blocks of a head.
        heads = dim_max(q.shape[0] * q.shape[2], 1)
        shares = clamp(
            dim_min(_TASKS_PER_WORKER * WORKERS.dim // heads, q.shape[1] // _LEAST_QUERIES),
            1,
            _MOST_SHARES,
        )
        h = Head(self.inputs, context, dtype, q.shape[2], TASK.dim % heads)
        tiles, lanes = h.tiles, h.tiles.lanes
        keys, values = h.panels("keys", h.features, h.keys), h.panels("values", h.keys, h.values)
        scores = context.workspace("scores", dtype, tiles.mr * h.score_row)
        sums, sums_row = h.matrix("sums", 1, h.values)
        batch, head, key_head = h.batch, h.head, h.head // dim_max(h.group, 1)
        padding = h.find_padding(head, 1)
        best, total, value = (Local(name, dtype, lanes) for name in ("best", "total", "value"))
        row_value = Local("row_value", dtype, 1)

        def mr_block(number_: Dim) -> list[Statement]:
            body: list[Statement] = []
            first = bind(body, "block", number_, ceil_divide(h.queries, tiles.mr)) * tiles.mr
            height = dim_min(h.queries - first, tiles.mr)
            limit = h.seen(body, "limit", first + height - 1)

            def find_maximum(r: Dim) -> list[Statement]:
                row = list[Statement]()
                seen = h.seen(row, "seen", first + r)

                def each(j: Dim) -> list[Statement]:
                    score = h.score(scores[r * h.score_row + j], (batch, head, first + r, j), seen)
                    # A NaN need not win here: it reaches the sum of exponentials anyway.
                    higher = Assign(best, select(value > best, value, best))
                    return [Assign(value, score), higher, Store(scores, r * h.score_row + j, value)]

                row += [
                    Assign(best, number(-math.inf, dtype)),
                    *padded_loop("j", limit, lanes, each),
                ]
                maximum = across_lanes("max", best)
                finite = select(maximum.eq(-math.inf), 0, maximum)
                return [*row, stats.store(finite, batch, head, first + r, 0)]

            def exponentiate(r: Dim) -> list[Statement]:
                def each(j: Dim) -> list[Statement]:
                    at = r * h.score_row + j
                    kept = h.dropped(value, (batch, head, first + r, j))
                    exponential = Assign(value, apply("exp", scores[at] - row_value))
                    return [exponential, Assign(total, total + value), Store(scores, at, kept)]

                whole = across_lanes("add", total)
                return [
                    Assign(row_value, stats(batch, head, first + r, 0)),
                    Assign(total, number(0, dtype)),
                    *padded_loop("j", limit, lanes, each),
                    stats.store(select(whole.eq(0), 0, 1 / whole), batch, head, first + r, 1),
                ]

            def mean(r: Dim, d: Dim) -> Scalar:
                return sums[r * sums_row + d] * stats(batch, head, first + r, 1)

            queries = MrBlock(h.query_rows(q, first, head), h.q_offsets, h.features)
            weights = MrBlock(h.rows_of(scores, 0, h.score_row), h.in_order, limit)
            return [
                *body,
                h.multiply(queries, keys, Sums(Pointer(scores), h.score_row), limit),
                *loop("r", height, find_maximum),
                *loop("r", height, exponentiate),
                h.multiply(weights, values, Sums(Pointer(sums), sums_row)),
                *h.copy_out(mean, out, first, height, head),
            ]

        body = [
            *padding,
            *h.pack(keys, h.features, lambda d, j: k(batch, j, key_head, d), h.visible),
            *h.pack(values, h.visible, lambda j, d: v(batch, j, key_head, d)),
        ]
        share, step = (
            bind(body, "share", TASK.dim // heads, _MOST_SHARES),
            bind(body, "shares", shares, _MOST_SHARES + 1),
        )
        blocks = ceil_divide(ceil_divide(h.queries, tiles.mr) - share, dim_max(step, 1))
        body += loop("tile_row", blocks, lambda n: mr_block(share + n * step))
        return h.kernel("attention", body, h.batches * h.heads * shares, h.features + h.values)
