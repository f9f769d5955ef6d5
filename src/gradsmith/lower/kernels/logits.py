"""A linear layer tiled together with its logsumexp, and with that one's gradients.

Rows go a chunk at a time. The chunk's logits are computed transposed, in blocks of classes, so the
weights are read in place and every reduction runs across whole vectors. Each block keeps its powers
relative to its own peak; once all peaks are known, one factor turns them into gradients, and the
logits are not computed a second time.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from gradsmith.ir import Call, Dim, TupleItem
from gradsmith.ir.dims import ceil_divide, dim_max, dim_min
from gradsmith.loops.nests import loop
from gradsmith.loops.scalars import (
    TRUE,
)
from gradsmith.loops.statements import Launch, Let, Statement
from gradsmith.lower.kernel import HOST, Context, Kernel
from gradsmith.lower.kernels.logit_blocks import FIRST_ROW, ROWS, Buffers, Sizes
from gradsmith.lower.kernels.logit_gradients import Gradients
from gradsmith.lower.kernels.operands import addressed, operand
from gradsmith.lower.stages import Stages, family
from gradsmith.lower.tensors import Tensor
from gradsmith.ops.nn.linear_logsumexp import linear_logsumexp, linear_logsumexp_backward


@family(linear_logsumexp_backward)
@family(linear_logsumexp)
def _logsumexp(call: Call, stages: Stages) -> Tensor | list[Tensor | None]:
    nodes = call.operands()
    (rows, features), classes, dtype = nodes["x"].shape, nodes["weight"].shape[0], nodes["x"].dtype
    sizes = Sizes(stages.target, dtype, rows, classes, features)
    used = {user.index for user in stages.users[call] if isinstance(user, TupleItem)}
    shapes = [(rows,), (rows, features), (sizes.padded_classes, sizes.padded_features), (classes,)]
    results = [stages.allocate(s, dtype) if n in used | {0} else None for n, s in enumerate(shapes)]
    wanted = {"down": 2 in used, "powers": bool(used - {0}), "partial_dx": 1 in used}
    buffers = [tensor and tensor.buffer for tensor in results] + [
        stages.allocate((size,), dtype).buffer if wanted.get(name, True) else None
        for name, size in sizes.temporaries.items()
    ]
    bias, dy = (None if (x := nodes.get(n)) is None else operand(stages, x) for n in ("bias", "dy"))
    fields: list[Any] = [operand(stages, nodes["x"]), addressed(stages, nodes["weight"]), bias, dy]
    recipe = Logits(Buffers(*fields + buffers))
    stages.add(recipe, filter(None, buffers))
    assert results[0] is not None
    return results[0] if dy is None else results


class Logits(NamedTuple):
    buffers: Buffers

    def generate(self, context: Context) -> Kernel:
        recipe, work = self.buffers, Gradients(self.buffers, context)
        sizes = work.sizes
        phases = [
            ("pack", work.pack(), 2),
            ("logits", work.logits(), sizes.blocks),
            ("logsumexp", work.combine(), work.row_panels),
        ]
        if recipe.powers:
            phases.append(("gradients", work.gradients(recipe.powers), sizes.parts))
        if recipe.dx and recipe.partial_dx:
            phases.append(
                (
                    "sum_parts",
                    work.sum_parts(recipe.dx, recipe.partial_dx),
                    ceil_divide(work.rows, 32),
                )
            )

        def chunk(index: Dim) -> list[Statement]:
            first = index * sizes.chunk
            body: list[Statement] = [Let(ROWS, dim_min(work.all_rows - first, sizes.chunk))]
            for name, statements, tasks in phases:
                function = context.function(name, statements)
                function = replace(function, params=(*function.params, FIRST_ROW, ROWS))
                body.append(
                    Launch(function, tasks, (*context.arguments(), first, work.rows), HOST, TRUE)
                )
            return body

        # Even without rows there is one chunk, which zeroes the gradients.
        body = loop("chunk", dim_max(ceil_divide(work.all_rows, sizes.chunk), 1), chunk)
        products = 1 + bool(recipe.dx) + bool(recipe.dweight)
        flops = 2 * products * work.all_rows * work.classes * work.features
        return Kernel("linear_logsumexp", body, flops=flops)
