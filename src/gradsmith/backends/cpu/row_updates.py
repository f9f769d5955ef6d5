"""The kernel of `assign_rows`: each row is read, updated and written in one visit."""

from gradsmith.backends.cpu.lookahead import fetch_ahead
from gradsmith.ir import Call, Dim, Expr, TupleItem
from gradsmith.ir.dims import Counter, product
from gradsmith.loops.nests import nest, vector_loop, when
from gradsmith.loops.scalars import Buffer, Load, Local, Rewriter, Scalar, index_value, loads_of
from gradsmith.loops.statements import Assign, For, Statement, Store
from gradsmith.lower.kernel import TASK, WORKERS, Kernel, KernelContext, KernelSpec, clamp
from gradsmith.lower.nests.nest import Axis, Nest
from gradsmith.lower.nests.stages import StageBuilder
from gradsmith.lower.tensors import Tensor
from gradsmith.ops.primitives.distinct import AssignRows

_FETCH_CYCLES = 100  # what a row of one table waits for memory, even when it is asked for ahead
_TASK_ROWS = 256  # the fewest that repay taking a task


def lower_row_update(call: Call, stages: StageBuilder) -> tuple[Tensor, ...]:
    rules = AssignRows.of(call)
    tensors = tuple(_destination(call, n, stages) for n in range(len(rules.tables)))
    shape = rules.values[0].shape
    if product(shape) == 0:
        return tensors
    row, *columns = (Counter(f"a{axis}", size) for axis, size in enumerate(shape))
    at = tuple(0 if each.extent == 1 else each.dim for each in (row, *columns))
    index = stages.element(rules.rows, at[:1])
    if any(load.buffer in stages.overwritten for load in loads_of(index)):
        index = stages.map(shape[:1], stages.reader(rules.rows), "int64").read(at[:1])
    position = rules.position(index)
    places = tuple(tensor.place((position, *at[1:])) for tensor in tensors)

    def ready(x: Expr) -> Scalar:
        """Of the state that is overwritten, the kernel may read only what it writes."""
        value = stages.element(x, at)
        changing = (load for load in loads_of(value) if load.buffer in stages.overwritten)
        return (
            value
            if set(changing) <= set(places)
            else stages.map(shape, stages.reader(x), x.dtype).read(at)
        )

    values = tuple(map(ready, rules.values))
    is_first = stages.element(rules.first, at[:1]).eq(index_value(at[0]))
    stages.add(RowUpdateSpec(places, values, is_first, row, tuple(columns)))
    return tensors


def _destination(call: Call, position: int, stages: StageBuilder) -> Tensor:
    """The table itself if the result only replaces it in the state, and else a copy."""
    table = call.args[position]
    tensor: Tensor | None = stages.tensors.get(table)
    items = [x for x in stages.users[call] if isinstance(x, TupleItem) and x.index == position]
    if tensor is not None and [stages.only_sink(x) for x in items] == [tensor]:
        return tensor
    return stages.map(table.shape, stages.reader(table), table.dtype)


class RowUpdateSpec(KernelSpec):
    """Stores `values`, which may read the old ones, in `places`, for each `row` that `is_first`.

    Those rows are distinct, so tasks can share them out in any way.
    """

    places: tuple[Load, ...]
    values: tuple[Scalar, ...]
    is_first: Scalar
    row: Counter
    columns: tuple[Counter, ...]

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(place.buffer for place in self.places)

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (*super().reads, *self.writes)

    def generate(self, context: KernelContext) -> Kernel:
        lanes = context.lanes(self.values[0].dtype) if self.columns else 1

        def store(column: Dim) -> list[Statement]:
            rewrite = Rewriter(dict.fromkeys(self.columns[-1:], column))
            new = [Local(f"value{n}", x.dtype, lanes) for n, x in enumerate(self.values)]
            pairs, places = zip(new, self.values, strict=True), zip(self.places, new, strict=True)
            return [
                *(Assign(local, rewrite(value), whole=True) for local, value in pairs),
                *(Store(x.buffer, rewrite.index(x.index), local) for x, local in places),
            ]

        body = store(0)
        if self.columns:
            *outer, last = self.columns
            body = nest(outer, vector_loop("column", last.extent, lanes, store))
        axes = tuple(map(Axis, self.columns))
        hints = fetch_ahead([Nest(x, x, axes) for x in self.places], self.row, context)
        count, width = self.row.extent, product(each.extent for each in self.columns)
        cycles = count * len(self.places) * (width + _FETCH_CYCLES)
        tasks = clamp(count // _TASK_ROWS, 1, 4 * WORKERS.dim)
        start, stop = (count * (TASK.dim + n) // tasks for n in (0, 1))
        loop = For(self.row, start, stop, hints + when(self.is_first, body))
        return Kernel("update_rows", [loop], tasks, cycles, count * width)
