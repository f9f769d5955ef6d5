"""A linear layer tiled together with its logsumexp, and with that one's gradients.

Rows go a chunk at a time. The chunk's logits are computed transposed, in blocks of classes, so the
weights are read in place and every reduction runs across whole vectors. Each block keeps its powers
relative to its own peak; once all peaks are known, one factor turns them into gradients, and the
logits are not computed a second time. A backward pass that must wait for the value does compute
them again, unless the forward one was told to keep every chunk's powers.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from gradsmith.backends.cpu.cross_entropy.backward import SUMMED_ROWS, Gradients
from gradsmith.backends.cpu.cross_entropy.forward import FIRST_ROW, ROWS, Buffers, ChunkSizes
from gradsmith.backends.cpu.operands import Operand, addressed, operand
from gradsmith.ir import Call, Dim, TupleItem
from gradsmith.ir.dims import ceil_divide, dim_min
from gradsmith.loops.nests import loop
from gradsmith.loops.scalars import TRUE, Buffer, cast
from gradsmith.loops.statements import Launch, Let, Pointer, Statement
from gradsmith.lower.kernel import HOST, Kernel, KernelContext, KernelSpec
from gradsmith.lower.nests.stages import StageBuilder
from gradsmith.lower.tensors import Tensor
from gradsmith.ops.nn.linear_logsumexp import linear_logsumexp, linear_logsumexp_backward

_BOTH_PASSES = {linear_logsumexp, linear_logsumexp_backward}
_KEPT = ("powers", "statistics")


def lower_logsumexp(call: Call, stages: StageBuilder) -> Tensor | list[Tensor | None]:
    nodes = call.operands()
    (rows, features), classes, dtype = nodes["x"].shape, nodes["weight"].shape[0], nodes["x"].dtype
    sizes = ChunkSizes(stages.target, dtype, rows, classes, features)
    used = {user.index for user in stages.users[call] if isinstance(user, TupleItem)}
    shapes = [(rows,), (rows, features), (sizes.padded_classes, sizes.padded_features), (classes,)]
    results = [stages.allocate(s, dtype) if n in used | {0} else None for n, s in enumerate(shapes)]

    twins = _twins(call, stages)
    saves = bool(twins) and call.op is linear_logsumexp
    saved = next((stages.kept[twin] for twin in twins if twin in stages.kept), ())
    wanted = {"down": 2 in used, "powers": saves or bool(used - {0}), "partial_dx": 1 in used}
    temporaries: dict[str, Buffer | None] = dict(zip(_KEPT, saved, strict=False))
    for name, size in sizes.temporaries.items():
        if name not in temporaries:
            shape = (sizes.chunks if saves and name in _KEPT else 1, size)
            is_wanted = wanted.get(name, True)
            temporaries[name] = stages.allocate(shape, dtype).buffer if is_wanted else None
    if saves:
        stages.kept[call] = tuple(filter(None, map(temporaries.get, _KEPT)))

    buffers: list[Any] = [tensor and tensor.buffer for tensor in results]
    buffers += map(temporaries.get, sizes.temporaries)
    spec = CrossEntropySpec(
        Buffers(*_operands(call, stages), *buffers),
        call.attrs.rounded,
        keeps=saves or bool(saved),
        has_powers=bool(saved),
    )
    stages.add(spec)
    assert results[0] is not None
    return results[0] if call.op is linear_logsumexp else results


def _twins(call: Call, stages: StageBuilder) -> list[Call]:
    """The calls of the other pass on the same operands, where the forward one keeps its logits."""
    found = []
    for other in stages.users[call.operands()["x"]]:
        if isinstance(other, Call) and {call.op, other.op} == _BOTH_PASSES:
            forward, backward = (call, other) if call.op is linear_logsumexp else (other, call)
            same = (forward.args, forward.attrs.rounded) == (
                backward.args[1:],
                backward.attrs.rounded,
            )
            found += [other] if same and forward.attrs.keep else []
    return found


def _operands(call: Call, stages: StageBuilder) -> list[Any]:
    """`x`, `weight`, `bias` and `dy`."""
    nodes = call.operands()
    rest = [None if (x := nodes.get(n)) is None else operand(stages, x) for n in ("bias", "dy")]
    if not call.attrs.rounded:
        return [operand(stages, nodes["x"]), addressed(stages, nodes["weight"]), *rest]
    factors = (operand(stages, nodes[name]) for name in ("x", "weight"))
    return [*(Operand(cast(x.value, "bfloat16"), x.counters) for x in factors), *rest]


@dataclass(frozen=True)
class CrossEntropySpec(KernelSpec):
    """With `keeps`, each chunk has its own powers, which a forward kernel may have filled."""

    buffers: Buffers
    rounded: bool
    keeps: bool
    has_powers: bool

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(each for each in self.buffers if isinstance(each, Buffer))

    @property
    def reads(self) -> tuple[Buffer, ...]:
        saved = (getattr(self.buffers, name) for name in _KEPT if self.has_powers)
        return (*super().reads, *saved)

    def generate(self, context: KernelContext) -> Kernel:
        spec, work = self.buffers, Gradients(self.buffers, context, self.rounded)
        sizes = work.sizes
        phases: list[tuple[str, list[Statement], Dim]] = [("pack", work.pack(), 2)]
        if not self.has_powers:
            phases.append(("logits", work.logits(), sizes.blocks))
        phases.append(("logsumexp", work.combine(), work.row_panels))
        if spec.powers and spec.dy is not None:
            phases.append(("gradients", work.gradients(spec.powers), sizes.parts))
        if spec.dx and spec.partial_dx:
            statements = work.sum_parts(spec.dx, spec.partial_dx)
            phases.append(("sum_parts", statements, ceil_divide(work.rows, SUMMED_ROWS)))
        steps = {getattr(spec, name): sizes.temporaries[name] for name in _KEPT if self.keeps}

        def chunk(index: Dim) -> list[Statement]:
            first = index * sizes.chunk
            args = [
                Pointer(x.buffer, index * steps.get(x.buffer, 0)) if isinstance(x, Pointer) else x
                for x in context.arguments()
            ]
            body: list[Statement] = [Let(ROWS, dim_min(work.all_rows - first, sizes.chunk))]
            for name, statements, tasks in phases:
                function = context.function(name, statements)
                function = replace(function, params=(*function.params, FIRST_ROW, ROWS))
                body.append(Launch(function, tasks, (*args, first, work.rows), HOST, TRUE))
            return body

        products = (not self.has_powers) + bool(spec.dx) + bool(spec.dweight)
        flops = 2 * products * work.all_rows * work.classes * work.features
        return Kernel("linear_logsumexp", loop("chunk", sizes.chunks, chunk), flops=flops)
