"""The kernel of a sequential algorithm. Tasks share out the items of its batch.

Where the loops do not depend on the data, each lane of a vector takes an item, as in ISPC (Pharr
and Mark, 2012).
"""

import itertools

from gradsmith.backends.cpu.operands import Operand, operand, stored
from gradsmith.ir import Call, Dim, Expr, Shape
from gradsmith.ir.attrs import Attrs
from gradsmith.ir.dims import Counter, ceil_divide, dim_min, product
from gradsmith.loops.indexing import delinearize, linearize
from gradsmith.loops.nests import in_lanes
from gradsmith.loops.scalars import Index, Load
from gradsmith.loops.statements import Body, For
from gradsmith.loops.writer import Elements, LoopWriter
from gradsmith.lower.kernel import TASK, WORKERS, Kernel, KernelContext, KernelSpec, clamp
from gradsmith.lower.nests.stages import StageBuilder
from gradsmith.lower.tensors import Tensor
from gradsmith.ops.primitive import broadcast_index
from gradsmith.ops.serial import Serial, item_of

_TASKS_PER_WORKER = 4


def lower_serial(call: Call, stages: StageBuilder) -> Tensor:
    rules, tensor = Serial.of(call), stages.allocate(call.shape, call.dtype)
    if call.tensor_type.size != 0:
        out, operands = stored(tensor, call.shape), tuple(_loaded(stages, x) for x in call.args)
        batches = rules.batch(), tuple(rules.batches())
        stages.add(SerialSpec(out, operands, *batches, type(rules), call.attrs, rules.cycles()))
    return tensor


def _loaded(stages: StageBuilder, x: Expr) -> Operand:
    """Loops read an element many times, so one that takes any computing is stored first."""
    found = operand(stages, x)
    return found if isinstance(found.value, Load) else stored(stages.dense(x), x.shape)


class SerialSpec(KernelSpec):
    output: Operand
    operands: tuple[Operand, ...]
    batch: Shape
    batches: tuple[Shape, ...]  # of each operand
    rules: type[Serial]
    attrs: Attrs
    cycles: Dim  # for one item

    def generate(self, context: KernelContext) -> Kernel:
        items = product(self.batch)
        lanes = context.lanes(self.output.value.dtype) if self.rules.in_step and items != 1 else 1
        group = Counter("group", ceil_divide(items, lanes))

        def solve(lane: Dim) -> Body:
            def array(name: str, dtype: str, shape: Shape) -> Elements:
                buffer = context.workspace(name, dtype, product(shape) * lanes)
                return Elements(
                    shape, dtype, lambda at: buffer[linearize(at, shape) * lanes + lane]
                )

            numbers = itertools.count()
            code = LoopWriter(lambda name: f"${name}{next(numbers)}", array, lanes)
            # Spare lanes repeat the last item, so that no access needs a mask.
            at = delinearize(dim_min(group.dim * lanes + lane, items - 1), self.batch)
            pairs = zip(self.operands, self.batches, strict=True)
            operands = [_item(x, broadcast_index(at, batch)) for x, batch in pairs]
            self.rules((), self.attrs).write(code, _item(self.output, at), *operands)
            return code.body

        tasks = clamp(group.extent, 1, _TASKS_PER_WORKER * WORKERS.dim)
        start, stop = (group.extent * (TASK.dim + n) // tasks for n in (0, 1))
        body = [For(group, start, stop, in_lanes(lanes, solve))]
        return Kernel(self.rules.__name__.lower(), body, tasks, group.extent * self.cycles)


def _item(x: Operand, at: Index) -> Elements:
    return item_of(lambda index: x(*index), at, x.shape, x.value.dtype)
