"""Grouped products: one launch runs a GEMM for each group, over that group's rows alone.

Nothing is padded and no token is dropped, as in MegaBlocks (Gale et al., 2022). The rows are the
result's in a forward product, and the terms of the sum in the gradient of the weights.
"""

from dataclasses import replace

from gradsmith.backends.cpu.gemm.kernel import GemmSpec
from gradsmith.backends.cpu.rows import lanes_for, one_turn
from gradsmith.ir import Call, Dim
from gradsmith.ir.dims import (
    Atom,
    Bounded,
    Counter,
    Symbol,
    ceil_divide,
    dim_max,
    dim_min,
    exact_quotient,
    substitute,
)
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.loops.nests import bind, loop, vector_loop, when
from gradsmith.loops.scalars import (
    Buffer,
    Rewriter,
    Scalar,
    apply,
    as_index,
    index_value,
    nonnegative,
    number,
    select,
)
from gradsmith.loops.statements import CallFunction, For, Let, Pointer, Statement
from gradsmith.lower.kernel import TASK, WORKER, Kernel, KernelContext
from gradsmith.lower.nests.nest import Nest
from gradsmith.lower.nests.stages import StageBuilder
from gradsmith.lower.sizes import SizeHints
from gradsmith.lower.tensors import Tensor
from gradsmith.ops.primitives.grouped import grouped_product

_GROUP, _START, _ROWS = Symbol("$group"), Symbol("$group_start"), "$group_rows"
_SKEW = 2  # a group with this many times the mean of rows still has all the tasks that it can use
_ANY_SIZE = 1 << 62


def lower_grouped(call: Call, stages: StageBuilder) -> Tensor:
    (x1, x2, ends), (first, second, end) = call.args, stages.readers(call)
    if 0 in (*x1.shape, *call.shape):
        return stages.map(call.shape, lambda _: number(0, call.dtype), call.dtype)
    tensor = stages.allocate(call.shape, compute_dtype(call.dtype))
    group = Counter("group", ends.shape[0])
    m, n = Counter("m", call.shape[-2]), Counter("n", call.shape[-1])
    if call.op is grouped_product:
        k = Counter("k", x1.shape[1])
        a, b = first((m.dim, k.dim)), second((group.dim, k.dim, n.dim))
        place, batch, ragged = tensor.place((m.dim, n.dim)), Counter("batch", 1), m
    else:
        k = Counter("k", x2.shape[0])
        a, b = first((k.dim, m.dim)), second((k.dim, n.dim))
        place, batch, ragged = tensor.place((group.dim, m.dim, n.dim)), group, k
    groups = (group, ragged, end((group.dim,)))
    stages.add(GroupedSpec(a, b, place, batch, m, n, k, groups=groups))
    return tensor._replace(dtype=call.dtype)


class GroupedSpec(GemmSpec):
    """A contraction in which `m` or `k` runs over the rows of one group at a time.

    `groups` has the counter of groups, the one of `m` and `k` that is cut, and a group's end.
    """

    groups: tuple[Counter, Counter, Scalar] = ()  # type: ignore[assignment]  # always given

    def generate(self, context: KernelContext) -> Kernel:
        group, ragged, _ = self.groups
        groups, total = group.extent, ragged.extent
        rows, mean = Bounded(_ROWS, total), ceil_divide(total, groups)
        context.hints = SizeHints((*context.hints.values, (_ROWS, context.hints.size(mean))))
        gemm = self._of_one_group(rows.dim).generate(context)
        function = context.function(gemm.name, gemm.body)
        function = replace(function, params=(*function.params, _GROUP, _START, rows))
        tasks = exact_quotient(gemm.tasks or 0, groups)
        assert tasks is not None
        # The launch cannot know a group's tasks, so each group deals its own out in equal shares.
        shares = dim_max(substitute(tasks, {rows: dim_min(_SKEW * mean, total)}), 1)

        body: list[Statement] = []
        count = bind(body, "shares", shares, _ANY_SIZE)
        which = bind(body, "which", TASK.dim // count, _ANY_SIZE)
        start = bind(body, "start", self._start_of(which), total + 1)
        stop = dim_max(self._start_of(which + 1), start)
        work: list[Statement] = [Let(rows, stop - start)]
        own, share = bind(work, "own_tasks", tasks, _ANY_SIZE), TASK.dim - which * count
        task = Counter("task", own)
        args = [Pointer(x) if isinstance(x, Buffer) else x.dim for x in context.params]
        call = CallFunction(function, (task.dim, WORKER.dim, *args, which, start, rows.dim))
        each = For(task, own * share // count, own * (share + 1) // count, [call])
        if ragged is self.m:
            work += when(nonnegative(rows.dim - 1), [each])
            body += when(nonnegative(groups - 1 - which), work, self._zeros(start, context))
        else:
            body += [*work, each]
        cycles, flops = (substitute(x, {rows: mean}) for x in (gemm.cycles, gemm.flops))
        launched = groups * shares + (ragged is self.m)
        return Kernel("grouped_contraction", body, launched, cycles, flops)

    def _of_one_group(self, rows: Dim) -> GemmSpec:
        """Its batch only tells the blocking how many products share the workers."""
        group, ragged, _ = self.groups
        own = Counter(ragged.name, rows)
        values: dict[Atom, Dim] = {group: _GROUP.dim, ragged: _START.dim + own.dim}
        rewrite = Rewriter(values)
        m, k = (own if each is ragged else each for each in (self.m, self.k))
        return GemmSpec(
            rewrite(self.a),
            rewrite(self.b),
            self.place.buffer[rewrite.index(self.place.index)],
            Counter("batch", group.extent),
            m,
            self.n,
            k,
            epilogue=tuple(each.over((), values) for each in self.epilogue),
            private=self.private,
        )

    def _start_of(self, which: Dim) -> Dim:
        group, ragged, end = self.groups
        before = Rewriter({group: dim_max(which - 1, 0)})(end)
        clamped = apply("max", apply("min", before, index_value(ragged.extent)), 0)
        return as_index(select(nonnegative(which - 1), clamped, 0))

    def _zeros(self, start: Dim, context: KernelContext) -> list[Statement]:
        """The epilogue on the rows that no group has, which one last task takes."""
        nests = [Nest(self.place, number(0, self.place.dtype), ()), *self.epilogue]
        lanes = lanes_for(context, nests, self.n.extent)

        def row(m: Dim) -> list[Statement]:
            def element(n: Dim) -> list[Statement]:
                return one_turn(nests, {self.m: m, self.n: n}, lanes, self.private)

            return vector_loop("n", self.n.extent, lanes, element)

        return loop("spare_row", self.m.extent, row, start)
