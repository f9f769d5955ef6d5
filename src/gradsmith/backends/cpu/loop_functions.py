"""The kernel that calls a loop function of the module."""

from __future__ import annotations

from dataclasses import dataclass

from gradsmith.backends.cpu.loop_calls import sizes_of, steps_of
from gradsmith.ir import Call, Dim
from gradsmith.ir.dims import substitute
from gradsmith.ir.types import tensor_types
from gradsmith.loops.scalars import TRUE, Buffer
from gradsmith.loops.statements import Launch, LoopFunction, Pointer
from gradsmith.lower.kernel import HOST, Kernel, KernelContext, KernelSpec
from gradsmith.lower.nests.stages import StageBuilder
from gradsmith.lower.tensors import Tensor
from gradsmith.ops.primitive import rules_of


def lower_loop_call(call: Call, stages: StageBuilder) -> list[Tensor]:
    rules = rules_of(call)
    sizes = rules.sizes()
    inputs = tuple(stages.dense(arg).buffer for arg in call.args)
    results = [stages.allocate(each.shape, each.dtype) for each in tensor_types(call.type)]
    written = tuple(each.buffer for each in results)
    steps = tuple((step.function, substitute(step.tasks, sizes)) for step in steps_of(rules.func))
    dims = tuple(sizes[symbol] for symbol in sizes_of(rules.func))
    stages.add(LoopCalls(steps, inputs, written, dims))
    return results


@dataclass(frozen=True)
class LoopCalls(KernelSpec):
    """Launches each function, with its number of tasks, on the buffers and `sizes`."""

    steps: tuple[tuple[LoopFunction, Dim], ...]
    inputs: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    sizes: tuple[Dim, ...]

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.results

    def generate(self, context: KernelContext) -> Kernel:
        args = (*map(Pointer, self.inputs + self.results), *self.sizes)
        return Kernel("loops", [Launch(*step, args, HOST, TRUE) for step in self.steps])
