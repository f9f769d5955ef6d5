"""Kernels whose turns depend on earlier ones: scatters and running sums."""

import math

from gradsmith.backends.cpu.gemm.prefetch import LINE_BYTES
from gradsmith.backends.cpu.lookahead import BYTES_AHEAD, ROWS_AHEAD
from gradsmith.ir import Call, Dim
from gradsmith.ir.dims import Atom, Counter, dim_min, product, split_linear, variables_of
from gradsmith.ir.dtypes import HALVES, compute_dtype, is_float, itemsize
from gradsmith.loops.indexing import linearize
from gradsmith.loops.nests import bind, nest, vector_loop, when
from gradsmith.loops.scalars import (
    Buffer,
    Load,
    Local,
    Rewriter,
    Scalar,
    apply,
    as_index,
    cast,
    index_value,
    known_index,
    loads_of,
    number,
    select,
    within,
)
from gradsmith.loops.statements import Assign, For, Pointer, Prefetch, Statement, Store
from gradsmith.lower.kernel import TASK, WORKERS, Kernel, KernelContext, KernelSpec, clamp
from gradsmith.lower.nests.nest import spread
from gradsmith.lower.nests.stages import StageBuilder
from gradsmith.lower.tensors import Tensor, counters_for
from gradsmith.ops.primitives.guards import finite_scatter
from gradsmith.ops.primitives.indexed import Scatter


def lower_scatter(call: Call, stages: StageBuilder) -> Tensor:
    rules, base = Scatter.of(call), call.args[0]
    _, *indices, updates = stages.readers(call)
    counters, at = counters_for("a", rules.selection())
    where, value = rules.place(at, indices), updates(at)
    read = {load.buffer for load in loads_of(value, *map(index_value, where))}
    tensor: Tensor | None = stages.tensors.get(base)
    in_state = tensor == stages.only_sink(call) and read.isdisjoint(stages.overwritten)
    if tensor is None or call.dtype in HALVES or not (in_state or stages.is_spent_by(base, call)):
        tensor = stages.map(call.shape, stages.reader(base), compute_dtype(call.dtype))
    if product(rules.selection()) != 0 and call.tensor_type.size != 0:
        axis = next((n for n, size in enumerate(call.shape) if size != 1), 0)
        place = tensor.place(where)
        update = apply(rules.reduction, place, value)
        if call.op is finite_scatter:
            ok, was_finite = (apply("abs", x) < math.inf for x in (update, place))
            update = select(stages.reported(ok, was_finite, call.attrs.name), update, place)
        position = index_value(where[axis])
        stages.add(ScatterSpec(place, update, counters, position, call.shape[axis]))
    return tensor._replace(dtype=call.dtype)


class ScatterSpec(KernelSpec):
    """Stores `update`, which reads the old value, in `place` over `counters`, in order.

    Each task owns a range of the destination's first axis, of `size`, on which the place is at
    `position`. So tasks cannot collide, and every element gets its updates in the same order.
    """

    place: Load
    update: Scalar
    counters: tuple[Counter, ...]
    position: Scalar
    size: Dim

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.place.buffer,)

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (*super().reads, self.place.buffer)

    def generate(self, context: KernelContext) -> Kernel:
        outer, position = list(self.counters), known_index(self.position) or 0
        work = product(counter.extent for counter in outer)

        def store(values: dict[Atom, Dim]) -> list[Statement]:
            rewrite = Rewriter(values)
            return [Store(self.place.buffer, rewrite.index(self.place.index), rewrite(self.update))]

        body = store({})
        parts = split_linear(self.place.index, outer[-1]) if outer else None
        in_rows = bool(parts and parts[0] != 0 and outer[-1] not in variables_of(position))
        if in_rows:
            last = outer.pop()
            lanes = context.lanes(self.place.dtype)
            # Rows are short, so a loop's branches count: take two vectors at a time if they fit.
            lanes *= 2 if lanes > 1 and last.extent % (2 * lanes) == 0 else 1
            body = vector_loop("column", last.extent, lanes, lambda n: store({last: n}))
        owned = next((counter for counter in outer if counter.dim == position), None)
        if owned is None and not in_rows:
            return Kernel("scatter", nest(outer, body), 1, work, work)
        tasks = clamp(self.size, 1, WORKERS.dim)
        start: list[Statement] = []
        low, high = (
            bind(start, name, self.size * (TASK.dim + n) // tasks, self.size + 1)
            for n, name in enumerate(("low", "high"))
        )
        if owned is None:
            is_own = within(position - low, high - low)
            hints = self._fetch_later_row(context, is_own) if parts and parts[0] == 1 else []
            body = nest(outer, hints + when(is_own, body))
        else:
            inner = nest([counter for counter in outer if counter is not owned], body)
            body = [For(owned, low, dim_min(high, owned.extent), inner)]
        return Kernel("scatter", start + body, tasks, work, work)

    def _fetch_later_row(self, context: KernelContext, is_own: Scalar) -> list[Statement]:
        """Ask for the row that a later turn will change, if it is this task's."""
        *outer, last = self.counters
        width, size = context.hints.size(last.extent), itemsize(self.place.buffer.dtype)
        if context.hints.size(self.size) * width * size <= context.target.l2_bytes:
            return []
        body: list[Statement] = []
        extents = [counter.extent for counter in outer]
        turn, turns = linearize([counter.dim for counter in outer], extents), product(extents)
        later = bind(body, "later", dim_min(turn + ROWS_AHEAD, turns - 1), turns)
        at = Rewriter(spread(later, outer) | {last: 0})
        start = as_index(select(at(is_own), index_value(at.index(self.place.index)), 0))
        lines = range(0, min(width, BYTES_AHEAD // size), LINE_BYTES // size)
        return [*body, *(Prefetch(Pointer(self.place.buffer, start + n)) for n in lines)]


def lower_scan(call: Call, stages: StageBuilder) -> Tensor:
    axis, length = call.attrs.axis, call.shape[call.attrs.axis]
    others, at = counters_for("a", (*call.shape[:axis], 1, *call.shape[axis + 1 :]))
    line, step = Counter("line", product(c.extent for c in others)), Counter("step", length)
    along = length - 1 - step.dim if call.attrs.reverse else step.dim
    at = (*at[:axis], along, *at[axis + 1 :])
    tensor, rewrite = stages.allocate(call.shape, call.dtype), Rewriter(spread(line.dim, others))
    place = tensor.buffer[rewrite.index(tensor.place(at).index)]
    stages.add(ScanSpec(place, rewrite(stages.element(call.args[0], at)), line, step))
    return tensor


class ScanSpec(KernelSpec):
    """The running sum of `value` along `step`, for each `line`."""

    output: Load
    value: Scalar
    line: Counter
    step: Counter

    def generate(self, context: KernelContext) -> Kernel:
        # In float32, a total would soon be too coarse for its terms.
        wide = "float64" if is_float(self.value.dtype) else self.value.dtype
        lines, total = self.line.extent, Local("total", wide, 1)
        tasks, work = clamp(lines, 1, 4 * WORKERS.dim), lines * self.step.extent
        add: list[Statement] = [
            Assign(total, total + cast(self.value, wide)),
            Store(self.output.buffer, self.output.index, cast(total, self.value.dtype)),
        ]
        each = [Assign(total, number(0, total.dtype)), *nest([self.step], add)]
        start, stop = (lines * (TASK.dim + n) // tasks for n in (0, 1))
        return Kernel("running_sum", [For(self.line, start, stop, each)], tasks, 4 * work, work)
