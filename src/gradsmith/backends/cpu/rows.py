"""Map and row kernels: elementwise, reindexing and reduction nests that share their rows."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence

from gradsmith.backends.cpu.long_sums import in_runs, in_stored_runs, is_long, with_totals
from gradsmith.backends.cpu.lookahead import fetch_ahead
from gradsmith.ir import Dim
from gradsmith.ir.dims import Atom, Counter, ceil_divide, dim_min
from gradsmith.ir.dtypes import is_float
from gradsmith.loops.nests import (
    across_lanes,
    bind,
    combine,
    identity,
    in_lanes,
    loop,
    nest,
    vector_loop,
)
from gradsmith.loops.opcodes import OPCODES
from gradsmith.loops.scalars import (
    Apply,
    Buffer,
    Load,
    Local,
    Rewriter,
    Scalar,
    apply,
    loads_of,
    walk,
)
from gradsmith.loops.statements import Assign, For, Statement, Store
from gradsmith.lower.kernel import TASK, WORKERS, Kernel, KernelContext, KernelSpec, clamp
from gradsmith.lower.nests.nest import Axis, Nest, read_in_place, row_counter

_MOST_LANES = 32  # more would spill registers
_LIGHT = 16  # the cost of a turn that waits on its sum, not on its own instructions
_FEWEST_TURNS = 8  # of a widened loop, so that its tail hardly counts
_COST_PER_CYCLE = 16  # in one element's instructions: about the lanes times the issue width
_TASK_CYCLES = 8000  # the least work that repays taking a task
_TASKS_PER_WORKER = 8  # enough to even out workers that run at different speeds
_FLAT_BLOCK = 64  # elements: tasks on a flat loop start on a vector and on a cache line
_TALLEST = 40  # a taller expression is passed on in a register, which bounds recursion
_ACCUMULATORS = 4  # enough independent sums to hide the latency of an addition


def cost_of(*values: Scalar) -> int:
    """Roughly the instructions for one vector of `values`."""
    nodes = [node for node in walk(values) if isinstance(node, Apply | Load)]
    return sum(OPCODES[node.op].cost if isinstance(node, Apply) else 2 for node in nodes)


def lanes_for(context: KernelContext, nests: Sequence[Nest], extent: Dim) -> int:
    """The elements to take at a time in a loop of `extent`.

    That is several vectors where one alone would wait on its own long line of instructions, or on
    loads from far apart. It never changes a result, so reductions across lanes take one.
    """
    nodes = list(walk(value for each in nests for value in (each.place, each.value)))
    lanes = context.lanes("float64" if any(n.dtype == "float64" for n in nodes) else "float32")
    if lanes == 1 or any(each.reduces for each in nests):
        return lanes
    most = 2 if any(isinstance(node, Apply) and OPCODES[node.op].latent for node in nodes) else 1
    if any(each.terms for each in nests) and cost_of(*(each.value for each in nests)) <= _LIGHT:
        most = _ACCUMULATORS
    widths = (lanes * count for count in (4, 2) if count <= most and lanes * count <= _MOST_LANES)
    return next(
        (n for n in widths if extent % n == 0 or context.hints.size(extent) >= _FEWEST_TURNS * n),
        lanes,
    )


def one_turn(
    nests: Sequence[Nest],
    values: dict[Atom, Dim],
    lanes: int,
    unstored: Container[Buffer],
    finish: Callable[[int, Load, Scalar], Statement] | None = None,
) -> list[Statement]:
    """One element of every nest. Values pass between them in registers, and stores come last.

    `finish(number, place, value)` makes the statement for a nest that reduces.
    """
    known: dict[Load, Scalar] = {}
    computing: list[Statement] = []
    storing: list[Statement] = []
    for number, each in enumerate(nests):
        # Anew for each nest, since a load means something else once its place is overwritten.
        rewrite = Rewriter(values, on_load=lambda load: known.get(load, load))
        place, value = Load(each.place.buffer, rewrite.index(each.place.index)), rewrite(each.value)
        if each.reduces:
            assert finish is not None
            computing.append(finish(number, place, value))
            continue
        local = Local(f"value{number}_{lanes}", value.dtype, lanes)
        if each.terms:
            step = Assign(local, combine(each.reducer, local, value), whole=True)
            computing.append(Assign(local, identity(each.reducer, value.dtype), whole=True))
            computing += nest(each.terms, [step])
            value = local
        elif place.buffer not in unstored or value.height > _TALLEST:
            computing.append(Assign(local, value, whole=True))
        if place.buffer not in unstored:
            storing.append(Store(place.buffer, place.index, local))
        known[place] = local if value.height > _TALLEST else value
    return computing + storing


class RowsSpec(KernelSpec):
    """`nests` one after another for each of `rows` rows.

    `stretches` has the number of elements in a row of each buffer in `private`.
    """

    rows: Dim
    nests: tuple[Nest, ...]
    private: tuple[Buffer, ...] = ()
    stretches: tuple[Dim, ...] = ()

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(each.place.buffer for each in self.nests)

    def in_place(self) -> Iterable[tuple[Buffer, Buffer]]:
        return read_in_place(self.nests)

    def generate(self, context: KernelContext) -> Kernel:
        rows, row = self.rows, row_counter(self.rows)
        flat = rows != 1 and not any(each.axes for each in self.nests)
        cost = sum(each.work * (cost_of(each.value) + 2) for each in self.nests)
        cycles = rows * cost // _COST_PER_CYCLE
        part = next((each.part for each in self.nests if each.part), None)
        blocks = ceil_divide(rows, _FLAT_BLOCK) if flat else rows
        tasks = (
            part.extent
            if part
            else clamp(dim_min(cycles // _TASK_CYCLES, blocks), 1, _TASKS_PER_WORKER * WORKERS.dim)
        )

        body: list[Statement] = []
        nests = list(self.nests)
        if part:
            nests = [each.over(each.axes, {part: TASK.dim}) for each in nests]
            body += [s for each in nests if each.part for s in _clear(each, context)]
        count = bind(body, "tasks", tasks, tasks + 1)
        start, stop = (
            blocks * (TASK.dim + n) // count if count != 1 else blocks * n for n in (0, 1)
        )
        if flat:
            # A row owns one element of each result, so every load of one is of that element.
            places = {each.place.buffer: each.place for each in nests}
            own = Rewriter(on_load=lambda load: places.get(load.buffer, load))
            nests = [each._replace(value=own(each.value)) for each in nests]
            first = bind(body, "first", start, blocks + 1) * _FLAT_BLOCK
            length = dim_min(stop * _FLAT_BLOCK, rows) - first
            if not isinstance(length, int):
                # Whole vectors need no tail, and that should stay visible.
                unit = next(n for n in (_FLAT_BLOCK, 16, 8, 1) if rows % n == 0)
                length = bind(body, "length", clamp(length, 0, rows) // unit, rows + 1) * unit
            inner = Counter("j0", length)
            nests = [
                each.over([Axis(inner, each.part is not None)], {row: first + inner.dim})
                for each in nests
            ]
        each_row = self._row(nests, context)
        if not flat and rows != 1:
            each_row = [For(row, start, stop, fetch_ahead(nests, row, context) + each_row)]
        body += each_row
        name = "reduce" if any(each.reducer for each in nests) else "map"
        flops = rows * sum(each.work * _operations(each) for each in self.nests)
        return Kernel(name, body, tasks, cycles, flops)

    def _row(self, nests: list[Nest], context: KernelContext) -> list[Statement]:
        passes = _passes(nests)
        unstored, scratch = set(), {}
        stretches = dict(zip(self.private, self.stretches, strict=True))
        for buffer, stretch in stretches.items():
            users = [each for each in passes if any(buffer in _touched(n) for n in each)]
            writer = next(n for n in nests if n.place.buffer is buffer)
            if len(users) == 1 and not writer.reduces:
                unstored.add(buffer)
            else:
                scratch[buffer] = context.workspace(f"row_{buffer.name}", buffer.dtype, stretch)
        row = row_counter(self.rows).dim if self.rows != 1 else 0

        def localize(load: Load) -> Load:
            if load.buffer not in scratch:
                return load
            return scratch[load.buffer][load.index - row * stretches[load.buffer]]

        rewrite = Rewriter(on_load=localize)
        body: list[Statement] = []
        for number, each in enumerate(passes):
            local = [n._replace(place=localize(n.place), value=rewrite(n.value)) for n in each]
            body += _pass(f"p{number}", local, unstored, context)
        return body


def _operations(each: Nest) -> int:
    arithmetic = (n for n in walk([each.value]) if isinstance(n, Apply) and "float" in n.dtype)
    return sum(1 for _ in arithmetic) + bool(each.reducer)


def _touched(each: Nest) -> set[Buffer]:
    return {load.buffer for load in loads_of(each.place, each.value)}


def _passes(nests: Sequence[Nest]) -> list[list[Nest]]:
    """Gather nests into passes over a row, each nest in the earliest pass that it can join."""
    passes: list[list[Nest]] = []
    for later in nests:
        chosen = None
        for each in reversed(passes):
            pairs = [pair for earlier in each for pair in ((earlier, later), (later, earlier))]
            linked = [(w, r) for w, r in pairs if w.place.buffer in _touched(r)]
            same_loops = [a.counter for a in each[0].axes] == [a.counter for a in later.axes]
            if same_loops and all(_in_step(writer, reader) for writer, reader in linked):
                chosen = each
            if linked:
                break
        if chosen is None:
            passes.append([later])
        else:
            chosen.append(later)
    return passes


def _in_step(writer: Nest, reader: Nest) -> bool:
    loads = (load for load in loads_of(reader.value) if load.buffer is writer.place.buffer)
    return not writer.reduces and all(load is writer.place for load in loads)


def _clear(each: Nest, context: KernelContext) -> list[Statement]:
    """Set a reduction's result to the identity, for terms to be combined into it in memory."""
    kept = tuple(axis for axis in each.axes if not axis.reduced)
    start = Nest(each.place, identity(each.reducer, each.place.dtype), kept)
    return _pass("clear", [start], (), context)


def _sums_in_registers(each: Nest) -> int:
    """How many of the innermost loops are reduced."""
    return next((n for n, axis in enumerate(each.axes[::-1]) if not axis.reduced), len(each.axes))


def _pass(
    name: str, nests: Sequence[Nest], unstored: Container[Buffer], context: KernelContext
) -> list[Statement]:
    """The loops that `nests` share."""
    counters = [axis.counter for axis in nests[0].axes]
    depth = {n: _sums_in_registers(each) for n, each in enumerate(nests) if each.reduces}
    extent = counters[-1].extent if counters else 1
    lanes, unroll = lanes_for(context, nests, extent) if counters else 1, 1
    if any(depth.values()) and cost_of(*(each.value for each in nests)) <= _LIGHT and lanes > 1:
        unroll = _ACCUMULATORS if isinstance(extent, int) and extent >= _FEWEST_TURNS * lanes else 1
    sums = {
        n: [Local(f"{name}_sum{n}_{u}", nests[n].value.dtype, lanes) for u in range(unroll)]
        for n in depth
        if depth[n]
    }

    def turn(index: Dim, which: int = 0) -> list[Statement]:
        def finish(number: int, place: Load, value: Scalar) -> Statement:
            reducer = nests[number].reducer
            if number in sums:
                return Assign(sums[number][which], combine(reducer, sums[number][which], value))
            return Store(place.buffer, place.index, combine(reducer, place, value))

        return one_turn(nests, {counters[-1]: index} if counters else {}, lanes, unstored, finish)

    def unrolled(step: Dim) -> list[Statement]:
        def turns(lane: Dim) -> list[Statement]:
            return [s for u in range(unroll) for s in turn((step * unroll + u) * lanes + lane, u)]

        return in_lanes(lanes, turns)

    groups = extent // (lanes * unroll) if unroll > 1 else 0
    body = loop(f"{name}_u", groups, unrolled)
    body += vector_loop(f"{name}_v", extent, lanes, turn, groups * unroll)
    terms: list[Dim] = [1, ceil_divide(extent, lanes * unroll)]  # for a lane, inside each level
    for counter in counters[-2::-1]:
        terms.append(terms[-1] * counter.extent)
    long = [n for n in sums if _adds_floats(nests[n]) and is_long(terms[depth[n]])]
    starts = [each for each in nests if each.part is None and _adds_in_memory(each)]
    stored = list(filter(_adds_floats, starts))
    for level in range(1, len(counters) + 1):
        if level > 1:
            body = nest([counters[-level]], body)
            summing = [each for each in stored if each.axes[-level].reduced]
            body = in_stored_runs(name, body, summing, level, context)
        if is_long(terms[level]):
            carried = [local for n in long if depth[n] >= level for local in sums[n]]
            body = in_runs(body, carried, terms[level - 1])
        for number in (n for n in sums if depth[n] == level):
            if number in long:
                body = with_totals(body, sums[number])
            body = _around(nests[number], sums[number], body, _adds_in_memory(nests[number]))
    return [*(s for each in starts for s in _clear(each, context)), *body]


def _adds_floats(each: Nest) -> bool:
    return each.reducer == "add" and is_float(each.value.dtype)


def _adds_in_memory(each: Nest) -> bool:
    outer = each.axes[: len(each.axes) - _sums_in_registers(each)]
    return each.part is not None or any(axis.reduced for axis in outer)


def _around(each: Nest, sums: list[Local], body: list[Statement], adds: bool) -> list[Statement]:
    """`body` between the start of a sum in registers and its store."""
    reducer, place, total = each.reducer, each.place, sums[0]
    before = [Assign(local, identity(reducer, local.dtype)) for local in sums]
    after = [Assign(total, apply(reducer, total, other)) for other in sums[1:]]
    value = across_lanes(reducer, total)
    store = Store(place.buffer, place.index, apply(reducer, place, value) if adds else value)
    return [*before, *body, *after, store]
