"""A linear layer tiled together with its logsumexp, and with that one's gradients.

Rows go a chunk at a time. The chunk's logits are computed transposed, in blocks of classes, so the
weights are read in place and every reduction runs across whole vectors. Each block stores its
exponentials relative to its own row maxima, and the blocks are merged as in the online softmax
(Milakov and Gimelshein, 2018). One factor for each row and block then turns the exponentials into
gradients, so the logits are computed once.
"""

from dataclasses import replace
from typing import Any

from gradsmith.backends.cpu.cross_entropy.backward import SUMMED_ROWS, BackwardPhases
from gradsmith.backends.cpu.cross_entropy.forward import FIRST_ROW, ROWS, Buffers, ChunkSizes
from gradsmith.backends.cpu.operands import Operand, operand
from gradsmith.ir import Call, Dim, TupleItem
from gradsmith.ir.dims import ceil_divide, dim_min
from gradsmith.loops.nests import loop
from gradsmith.loops.scalars import TRUE, Buffer, cast
from gradsmith.loops.statements import Launch, Let, Pointer, Statement
from gradsmith.lower.kernel import HOST, Kernel, KernelContext, KernelSpec
from gradsmith.lower.nests.stages import StageBuilder
from gradsmith.ops.nn import linear_logsumexp as ops

LOGSUMEXP_OPS = (
    ops.linear_logsumexp,
    ops.linear_logsumexp_backward,
    ops.logsumexp_and_logits,
    ops.backward_from_logits,
)
# The buffers that stand for a value of logits. Each has a part for every chunk.
_LOGITS = ("exponentials", "statistics")


def lower_logsumexp(call: Call, stages: StageBuilder) -> Any:
    nodes = call.operands()
    (rows, features), classes, dtype = nodes["x"].shape, nodes["weight"].shape[0], nodes["x"].dtype
    sizes = ChunkSizes(stages.target, dtype, rows, classes, features)
    read = {user.index for user in stages.users[call] if isinstance(user, TupleItem)}
    gives_logits = call.op is ops.logsumexp_and_logits and 1 in read
    used = read if "dy" in nodes else set()
    shapes = [(rows,), (rows, features), (sizes.padded_classes, sizes.padded_features), (classes,)]
    results = [stages.allocate(s, dtype) if n in used | {0} else None for n, s in enumerate(shapes)]

    wanted = {"down": 2 in used, "exponentials": gives_logits or any(used), "partial_dx": 1 in used}
    temporaries = dict(stages.tensors[nodes["logits"]]) if "logits" in nodes else {}
    for name, size in sizes.temporaries.items():
        if name not in temporaries and wanted.get(name, True):
            chunks = sizes.chunks if gives_logits and name in _LOGITS else 1
            temporaries[name] = stages.allocate((chunks, size), dtype).buffer

    buffers: list[Any] = [tensor and tensor.buffer for tensor in results]
    buffers += map(temporaries.get, sizes.temporaries)
    operands = Buffers(*_operands(call, stages), *buffers)
    stages.add(CrossEntropySpec(operands, call.attrs.rounded, gives_logits, "logits" in nodes))
    if gives_logits:
        return results[0], {name: temporaries[name] for name in _LOGITS}
    return results[0] if call.op is ops.linear_logsumexp else results


def _operands(call: Call, stages: StageBuilder) -> list[Any]:
    """`x`, `weight`, `bias` and `dy`."""
    nodes = call.operands()
    rest = [None if (x := nodes.get(n)) is None else operand(stages, x) for n in ("bias", "dy")]
    factors = [operand(stages, nodes[name]) for name in ("x", "weight")]
    if call.attrs.rounded:
        factors = [Operand(cast(x.value, "bfloat16"), x.counters) for x in factors]
    return [*factors, *rest]


class CrossEntropySpec(KernelSpec):
    """Any of `LOGSUMEXP_OPS`. Unless it gives or takes logits, the chunks reuse one's memory."""

    buffers: Buffers
    rounded: bool
    gives_logits: bool
    takes_logits: bool

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(each for each in self.buffers if isinstance(each, Buffer))

    @property
    def reads(self) -> tuple[Buffer, ...]:
        saved = (getattr(self.buffers, name) for name in _LOGITS if self.takes_logits)
        return (*super().reads, *saved)

    def generate(self, context: KernelContext) -> Kernel:
        spec, work = self.buffers, BackwardPhases(self.buffers, context, self.rounded)
        sizes = work.sizes
        phases: list[tuple[str, list[Statement], Dim]] = [("pack", work.pack(), 2)]
        if not self.takes_logits:
            phases.append(("logits", work.logits(), sizes.blocks))
        phases.append(("logsumexp", work.combine(), work.row_panels))
        if spec.exponentials and spec.dy is not None:
            tasks = sizes.parts * sizes.shares
            phases.append(("gradients", work.gradients(spec.exponentials), tasks))
        if spec.dx and spec.partial_dx:
            statements = work.sum_parts(spec.dx, spec.partial_dx)
            phases.append(("sum_parts", statements, ceil_divide(work.rows, SUMMED_ROWS)))
        kept = _LOGITS if self.gives_logits or self.takes_logits else ()
        steps = {getattr(spec, name): sizes.temporaries[name] for name in kept}

        def chunk(index: Dim) -> list[Statement]:
            first = index * sizes.chunk
            args = [
                Pointer(x, index * steps.get(x, 0)) if isinstance(x, Buffer) else x.dim
                for x in context.params
            ]
            body: list[Statement] = [Let(ROWS, dim_min(work.all_rows - first, sizes.chunk))]
            for name, statements, tasks in phases:
                function = context.function(name, statements)
                function = replace(function, params=(*function.params, FIRST_ROW, ROWS))
                body.append(Launch(function, tasks, (*args, first, work.rows), HOST, TRUE))
            return body

        products = (not self.takes_logits) + bool(spec.dx) + bool(spec.dweight)
        flops = 2 * products * work.all_rows * work.classes * work.features
        return Kernel("linear_logsumexp", loop("chunk", sizes.chunks, chunk), flops=flops)
