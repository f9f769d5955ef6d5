"""The kernel that runs the kernels of a body, step after step.

Where rows are independent, a task takes some of them through all the steps, and no thread waits
for another. With too few rows for that, there is one task, and the threads share each kernel of
each step. The kernels are the same either way, so the results are too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gradsmith.backends.cpu.gemm.kernel import GemmSpec
from gradsmith.ir import Dim
from gradsmith.ir.dims import (
    Atom,
    Bounded,
    Extremum,
    Symbol,
    ceil_divide,
    dim_max,
    dim_min,
    round_up,
    substitute,
    variables_of,
)
from gradsmith.ir.dims.bounds import upper_bound
from gradsmith.loops.nests import loop, when
from gradsmith.loops.scalars import Buffer, Computed, IndexValue, Load, nonnegative
from gradsmith.loops.statements import (
    CallFunction,
    Launch,
    Let,
    LoopFunction,
    Pointer,
    Return,
    Statement,
    View,
)
from gradsmith.lower.kernel import (
    FAILURE,
    HOST,
    STATUS,
    TASK,
    WORKERS,
    WORKSPACE,
    Kernel,
    KernelContext,
    KernelSpec,
    clamp,
)
from gradsmith.lower.memory.arena import Lifetime
from gradsmith.lower.memory.slots import plan_slots
from gradsmith.lower.plan import KernelCall, generate_calls, spans_of
from gradsmith.lower.sizes import SizeHints, nominal
from gradsmith.lower.stage import Fused, Stages
from gradsmith.lower.tensors import ALIGNMENT

STEP, FIRST_ROW, ROWS = (Symbol(f"${name}") for name in ("step", "first_row", "rows"))
_MEMORY = Buffer("temporaries", "uint8")
_TILE_ROWS = 6  # fewer would leave part of every register tile of a product empty
_LEAST_BLOCK = 48  # rows that a task takes at least, when it is the cache that limits them
_HEAVY_ROW = 1 << 20  # flops of a row in a step, from which threads lose little by sharing kernels


@dataclass(frozen=True, eq=False)
class LoopBody:
    """The kernels of one step, over `ports` and temporaries. If `stops`, a closed gate stays so."""

    kernels: Sequence[Fused]
    stages: Stages
    ports: tuple[Buffer, ...]
    gate: Buffer | None
    stops: bool
    parallel_cycles: int


class LoopSpec(KernelSpec):
    """`length` steps of `body`, whose ports lie at `places`. It has `rows` rows, if any."""

    body: LoopBody
    places: tuple[Load, ...]  # in terms of STEP and FIRST_ROW
    output: tuple[Buffer, ...]
    updated: tuple[Buffer, ...]  # the outputs that hold something beforehand
    length: Dim
    reverse: bool
    rows: Dim | None
    counts: tuple[Bounded, ...]  # that the body uses

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (*super().reads, *self.updated)

    def generate(self, context: KernelContext) -> Kernel:
        body, rows = self.body, self.rows
        sizes = [x for x in context.params if isinstance(x, Atom) and x not in (STATUS, WORKERS)]
        hints = context.hints
        if rows is not None:
            sizes.append(ROWS)
            hints = SizeHints((*hints.values, (ROWS.name, min(hints.size(rows), _LEAST_BLOCK))))
        calls = generate_calls(
            body.kernels, body.stages, sizes, context.target, hints, context.shared
        )
        spans = spans_of(calls, body.stages).items()
        offsets, memory = plan_slots(
            [
                Lifetime(b, round_up(upper_bound(body.stages.nbytes(b)), ALIGNMENT), *span)
                for b, span in spans
            ]
        )
        flops, cycles = (
            sum(getattr(call.generated.kernel, name) for call in calls)
            for name in ("flops", "cycles")
        )
        outer = tuple(dict.fromkeys(place.buffer for place in self.places))
        params: tuple[Buffer | Atom, ...] = (_MEMORY, FAILURE, HOST, *outer, WORKERS, *sizes)
        steps = self._steps(calls, offsets, memory, sizes)
        function = LoopFunction("steps", (*params, *([] if rows is None else [FIRST_ROW])), steps)

        def run(workspace: Buffer, values: Mapping[Atom, Dim]) -> Statement:
            args = (
                values.get(x, x.dim) if isinstance(x, Atom) else Pointer(x)
                for x in function.params[1:]
            )
            return CallFunction(function, (Pointer(workspace), *args))

        each = [call.generated.workspace_bytes for call in calls]
        if rows is None:
            needed = _greatest(each) + ceil_divide(memory, WORKERS.dim)
            workspace = context.workspace("steps", "uint8", _opaque(needed))
            return Kernel(
                "loop", [run(workspace, {})], 1, self.length * cycles, self.length * flops
            )

        tasks = _opaque(self._tasks(rows, flops, memory, context))
        team = _opaque(dim_max(WORKERS.dim - (tasks - 1) * WORKERS.dim, 1))
        fewest, most = _opaque(rows // tasks), _opaque(ceil_divide(rows, tasks))
        cases = [substitute(x, {ROWS: n, WORKERS: team}) for x in each for n in (fewest, most)]
        needed = _greatest(cases) + ceil_divide(substitute(memory, {ROWS: most}), team)
        workspace = context.workspace("steps", "uint8", _opaque(needed))
        first, end = (rows * (TASK.dim + n) // tasks for n in (0, 1))
        call = run(workspace, {WORKERS: team, ROWS: end - first, FIRST_ROW: first})
        flops, cycles = (self.length * substitute(x, {ROWS: rows}) for x in (flops, cycles))
        return Kernel("loop", [call], tasks, cycles, flops)

    def _tasks(self, rows: Dim, flops: Dim, memory: Dim, context: KernelContext) -> Dim:
        specs = (each.template.work for each in self.body.kernels)
        products = [spec for spec in specs if isinstance(spec, GemmSpec)]
        least = _TILE_ROWS if any(spec.m.extent == ROWS.dim for spec in products) else 1
        workers = WORKERS.dim
        if nominal(substitute(flops, {ROWS: 1})) >= _HEAVY_ROW:
            return 1 + dim_min(rows // (least * workers), 1) * (workers - 1)
        shares = _opaque(clamp(rows // least, 1, workers))
        row_bytes = nominal(memory) // nominal(ROWS.dim) + 1
        block = max(context.target.l2_bytes // 4 // row_bytes, _LEAST_BLOCK)
        return shares * dim_max(ceil_divide(rows, shares * block), 1)

    def _steps(
        self,
        calls: Sequence[KernelCall],
        offsets: Mapping[Buffer, Dim],
        memory: Dim,
        sizes: Sequence[Atom],
    ) -> list[Statement]:
        body = self.body
        fixed: list[Pointer | Dim] = [
            Pointer(WORKSPACE),
            Pointer(FAILURE),
            Pointer(HOST),
            0,
            WORKERS.dim,
        ]
        work: list[Statement] = []
        for generated, buffers, _ in calls:
            args = (*fixed, *(size.dim for size in sizes), *map(Pointer, buffers))
            kernel, function = generated.kernel, generated.function
            tasks = 1 if kernel.tasks is None else kernel.tasks
            alone = loop("task", tasks, lambda n, f=function, a=args: [CallFunction(f, (n, 0, *a))])  # type: ignore[misc]
            shared = nonnegative(kernel.cycles - body.parallel_cycles) & nonnegative(
                WORKERS.dim - 2
            )
            launch = Launch(function, tasks, args, HOST, shared)
            work += alone if tasks == 1 else when(shared, [launch], alone)
        if body.gate is not None:
            work = when(body.gate[0], work, [Return(0)] if body.stops else [])
        ports = [
            View(b, Pointer(x.buffer, x.index))
            for b, x in zip(body.ports, self.places, strict=True)
        ]

        def step(turn: Dim) -> list[Statement]:
            return [Let(STEP, self.length - 1 - turn if self.reverse else turn), *ports, *work]

        return [
            *(View(buffer, Pointer(_MEMORY, offset)) for buffer, offset in offsets.items()),
            View(WORKSPACE, Pointer(_MEMORY, memory)),
            *loop("turn", self.length, step),
        ]


def _opaque(size: Dim) -> Dim:
    """A size that is zero or more, in a form that no proof looks into: that would take long."""
    is_plain = all(isinstance(atom, Symbol) for atom in variables_of(size))
    return size if is_plain else Computed(IndexValue(size)).dim


def _greatest(sizes: Sequence[Dim]) -> Dim:
    best: Dim = max([0, *(size for size in sizes if isinstance(size, int))])
    for size in dict.fromkeys(size for size in sizes if not isinstance(size, int)):
        best = Extremum("max", best, _opaque(size)).dim
    return _opaque(best)
