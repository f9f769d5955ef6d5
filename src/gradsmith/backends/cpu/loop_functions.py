"""The kernel that calls a loop function of the module."""

from __future__ import annotations

from typing import NamedTuple

from gradsmith.backends.cpu.loop_calls import sizes_of, steps_of
from gradsmith.ir import Call, Dim
from gradsmith.ir.dims import substitute
from gradsmith.ir.types import tensor_types
from gradsmith.loops.scalars import TRUE, Buffer
from gradsmith.loops.statements import Launch, LoopFunction, Pointer
from gradsmith.lower.kernel import HOST, Kernel, KernelContext
from gradsmith.lower.nests.stages import Stages, family
from gradsmith.lower.tensors import Tensor
from gradsmith.ops.definition import find_op
from gradsmith.ops.primitive import rules_of


@family(find_op("run_loops"))
def _run_loops(call: Call, stages: Stages) -> list[Tensor]:
    rules = rules_of(call)
    sizes = rules.sizes()
    inputs = [stages.dense(arg).buffer for arg in call.args]
    results = [stages.allocate(each.shape, each.dtype) for each in tensor_types(call.type)]
    written = [each.buffer for each in results]
    steps = tuple((step.function, substitute(step.tasks, sizes)) for step in steps_of(rules.func))
    dims = tuple(sizes[symbol] for symbol in sizes_of(rules.func))
    stages.add(LoopCalls(steps, (*inputs, *written), dims), written)
    return results


class LoopCalls(NamedTuple):
    """Launches each function, with its number of tasks, on `buffers` and `sizes`."""

    steps: tuple[tuple[LoopFunction, Dim], ...]
    buffers: tuple[Buffer, ...]
    sizes: tuple[Dim, ...]

    def generate(self, context: KernelContext) -> Kernel:
        args = (*map(Pointer, self.buffers), *self.sizes)
        return Kernel("loops", [Launch(*step, args, HOST, TRUE) for step in self.steps])
