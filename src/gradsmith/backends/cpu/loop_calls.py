"""The kernels that run a loop function of a module."""

from typing import NamedTuple

from gradsmith.ir import Dim
from gradsmith.ir.dims import Atom, Counter, Symbol, ceil_divide, dim_max, dim_min, symbols_of
from gradsmith.loops.guards import Guard
from gradsmith.loops.nests import nest
from gradsmith.loops.scalars import Buffer, number
from gradsmith.loops.statements import Body, For, LoopFunction, Store
from gradsmith.loops.tensor_function import LoopStage, TensorBuffer, TensorFunction

_MOST_TASKS = 64
# No identifier in a script can be one of these.
_TASK, _WORKER, _ELEMENT = Symbol("task#"), Symbol("worker#"), "element#"


class LoopCallSpec(NamedTuple):
    """`function(task, worker, *inputs, *allocated, *sizes)`, for each task below `tasks`."""

    function: LoopFunction
    tasks: Dim  # in the loop function's own dimensions


def sizes_of(function: TensorFunction) -> list[Symbol]:
    """Every dimension of `function`, in the order in which its steps take them."""
    shapes = (dim for each in function.inputs for dim in each.type.shape)
    return symbols_of([*(each.dim for each in function.sizes), *shapes])


def steps_of(function: TensorFunction) -> list[LoopCallSpec]:
    """What to launch, in order: zeros for the allocated buffers, then each stage behind guards."""
    guard = Guard(function)
    buffers = (each.buffer for each in function.inputs + function.allocated)
    params: tuple[Buffer | Atom, ...] = (_TASK, _WORKER, *buffers, *sizes_of(function))
    stages = [_zero_fill(each) for each in function.allocated]
    stages += [LoopStage(parallel, guard.body(body)) for parallel, body in function.stages]
    shared = map(_share_out, stages)
    return [
        LoopCallSpec(LoopFunction(function.name, params, body), tasks) for body, tasks in shared
    ]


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
