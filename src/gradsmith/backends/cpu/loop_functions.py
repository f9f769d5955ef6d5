"""The kernel that calls a loop function of the module."""

from gradsmith.ir import Call, Dim
from gradsmith.ir.dims import (
    Atom,
    Counter,
    Symbol,
    ceil_divide,
    dim_max,
    dim_min,
    substitute,
    symbols_of,
)
from gradsmith.ir.types import tensor_types
from gradsmith.loops.guards import Guard
from gradsmith.loops.nests import nest
from gradsmith.loops.scalars import TRUE, Buffer, number
from gradsmith.loops.statements import Body, For, Launch, LoopFunction, Pointer, Store
from gradsmith.loops.tensor_function import LoopStage, TensorBuffer
from gradsmith.lower.kernel import HOST, Kernel, KernelContext, KernelSpec
from gradsmith.lower.nests.stages import StageBuilder
from gradsmith.lower.tensors import Tensor
from gradsmith.ops.call_tir import RunLoops

_MOST_TASKS = 64  # several for each worker, since the cost of a turn is unknown
# No identifier in a script can be one of these.
_TASK, _WORKER, _ELEMENT = Symbol("task#"), Symbol("worker#"), "element#"


def lower_loop_call(call: Call, stages: StageBuilder) -> list[Tensor]:
    rules = RunLoops.of(call)
    function, sizes = rules.func, rules.sizes()
    inputs = tuple(stages.dense(arg).buffer for arg in call.args)
    results = [stages.allocate(each.shape, each.dtype) for each in tensor_types(call.type)]
    written = tuple(each.buffer for each in results)
    shapes = (dim for each in function.inputs for dim in each.type.shape)
    symbols = symbols_of([*(each.dim for each in function.sizes), *shapes])
    buffers = (each.buffer for each in function.inputs + function.allocated)
    params: tuple[Buffer | Atom, ...] = (_TASK, _WORKER, *buffers, *symbols)
    # Zeros for the allocated buffers, then each stage behind guards.
    guard, parts = Guard(function), [_zero_fill(each) for each in function.allocated]
    parts += [LoopStage(parallel, guard.body(body)) for parallel, body in function.stages]
    steps = tuple(
        (LoopFunction(function.name, params, body), substitute(tasks, sizes))
        for body, tasks in map(_share_out, parts)
    )
    stages.add(LoopCalls(steps, inputs, written, tuple(sizes[symbol] for symbol in symbols)))
    return results


class LoopCalls(KernelSpec):
    """Launches each function, with its number of tasks, on the buffers and `sizes`."""

    steps: tuple[tuple[LoopFunction, Dim], ...]
    inputs: tuple[Buffer, ...]
    output: tuple[Buffer, ...]
    sizes: tuple[Dim, ...]

    def generate(self, context: KernelContext) -> Kernel:
        args = (*map(Pointer, self.inputs + self.output), *self.sizes)
        return Kernel("loops", [Launch(*step, args, HOST, TRUE) for step in self.steps])


def _zero_fill(tensor: TensorBuffer) -> LoopStage:
    element = Counter(_ELEMENT, tensor.type.size)
    return LoopStage((element,), [Store(tensor.buffer, element.dim, number(0, tensor.type.dtype))])


def _share_out(stage: LoopStage) -> tuple[Body, Dim]:
    """One task's share of the outermost parallel loop, and the number of tasks."""
    if not stage.parallel:
        return stage.body, 1
    outermost, *inner = stage.parallel
    extent = dim_max(outermost.extent, 0)
    share = ceil_divide(extent, _MOST_TASKS)
    start = _TASK.dim * share
    loop = For(outermost, start, dim_min(start + share, extent), nest(inner, stage.body))
    return [loop], dim_min(extent, _MOST_TASKS)
