"""The contraction kernel: matmul, convolution and their gradients, with a fused epilogue."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from gradsmith.backends.cpu.epilogues import WithEpilogue
from gradsmith.backends.cpu.gemm.blocking import Blocking
from gradsmith.backends.cpu.gemm.packing import (
    ANYWHERE,
    FLOPS_PER_CYCLE,
    SHUFFLE_LANES,
    MrBlock,
    Panels,
    Sums,
    Tiles,
    is_contiguous,
)
from gradsmith.backends.cpu.gemm.prefetch import CounterRange, PrefetchQueue, Upcoming
from gradsmith.backends.cpu.rows import lanes_for, one_turn
from gradsmith.ir import Dim
from gradsmith.ir.dims import (
    Atom,
    Counter,
    ceil_divide,
    dim_max,
    dim_min,
    round_up,
    substitute,
    variables_of,
)
from gradsmith.ir.dims.polynomial import from_terms, terms_of
from gradsmith.ir.dtypes import itemsize
from gradsmith.loops.nests import bind, loop, vector_loop, when
from gradsmith.loops.scalars import Buffer, Load, Rewriter, Scalar, loads_of, nonnegative
from gradsmith.loops.statements import Pointer, Statement
from gradsmith.lower.kernel import TASK, Kernel, KernelContext, KernelSpec
from gradsmith.lower.nests.nest import Nest
from gradsmith.lower.sizes import nominal_stride

_PACKED_TOGETHER = 8  # MR blocks of a column-major A, so that the cache lines read are used up
_FAR = 256  # bytes between columns of A, from which too few cache sets would hold them
_DISTANT = 1024  # bytes between runs, from which hardware prefetching is not counted on
_STREAMED = 4  # times the size of L2, from which an operand is taken to come from memory
_FEW_USES = 256
_BLOCKS_AHEAD = 2  # MR blocks of a streamed A: one may take less time than a fetch does
_LEAST_PREFETCH_DEPTH = 16  # a shorter sum is over before it could ask for much
_C_PADDING = 16  # elements after a row of sums: whole vectors, and at least a cache line
_RESULTS_PER_CYCLE = 4


def index_of(value: Scalar) -> Dim:
    return next((load.index for load in loads_of(value)), 0)


class GemmSpec(WithEpilogue, KernelSpec):
    """`place = sum(a * b)` over `k`, then `epilogue` on each element while it is in cache.

    With several `parts`, each sums a share of `k` into a result of its own. With `paired`, the
    operands are words of two bfloat16 terms: see `Tiles.words`. If `prepacked`, `b` lies in panels
    already.
    """

    a: Scalar
    b: Scalar
    place: Load
    batch: Counter
    m: Counter
    n: Counter
    k: Counter
    parts: Dim = 1
    paired: bool = False
    epilogue: tuple[Nest, ...] = ()
    private: tuple[Buffer, ...] = ()
    prepacked: bool = False
    upcoming: tuple[Upcoming, ...] = ()

    def factors(self) -> set[Buffer]:
        return {load.buffer for load in loads_of(self.a, self.b)}

    def finished_over(self) -> tuple[Counter, ...] | None:
        return (self.batch, self.m, self.n) if self.parts == 1 else None

    def generate(self, context: KernelContext) -> Kernel:
        return _Generator(self, context).kernel()


def split_address(value: Scalar, row: Counter, column: Counter) -> tuple[Dim, Dim] | None:
    """A plain load's offset as a part without `column` and a part without `row`, if it splits."""
    if not isinstance(value, Load) or value.dtype != value.buffer.dtype:
        return None
    terms = terms_of(value.index)
    by_column = from_terms(t for t in terms if column in variables_of(from_terms([t])))
    return None if row in variables_of(by_column) else (value.index - by_column, by_column)


def _named(body: list[Statement], name: str, value: Dim) -> Dim:
    return bind(body, name, value, 1 << 62)


def _share(body: list[Statement], name: str, total: Dim, index: Dim, count: Dim) -> tuple[Dim, Dim]:
    """The start and the length of share `index`, when `total` is dealt out in `count` runs."""
    if count == 1:
        return 0, total
    start = _named(body, f"first_{name}", total * index // count)
    return start, _named(body, f"{name}s", total * (index + 1) // count - start)


class _Position(NamedTuple):
    """Where a task is: in one KC block of the sum, on one NC block of columns."""

    earlier: Dim  # KC blocks already summed
    is_last: Scalar
    first_k: Dim
    depth: Dim
    number: Dim
    first_column: Dim
    panels: Dim
    width: Dim
    following: tuple[Dim, Dim]  # the first term and column of the block of B after this one


class _Generator:
    """A task takes a block of the result. For each KC block and NC block it packs B, which
    then stays in the L2 cache while MR blocks of A pass through L1."""

    def __init__(self, spec: GemmSpec, context: KernelContext) -> None:
        self.spec, self.context = spec, context
        self.dtype = dtype = spec.place.dtype
        self.tiles = tiles = Tiles(context, dtype, spec.paired, (spec.m.extent, spec.n.extent))
        self.rows, self.columns, self.depth = (c.extent for c in (spec.m, spec.n, spec.k))

        self.address = split_address(spec.a, spec.m, spec.k)
        far = context.hints.stride(index_of(spec.a), spec.k) * itemsize(dtype) >= _FAR
        by_columns = is_contiguous(lambda m: self.a(0, m, ANYWHERE), tiles.mr)
        reused = context.hints.size(self.columns) > tiles.nr
        self.packs_columns = (
            by_columns and tiles.lanes > 1 and ((far and reused) or not self.address)
        )
        in_rows = nominal_stride(index_of(spec.a), spec.k) == 1
        self.rows_are_distant = in_rows and self.is_distant(spec.a, spec.m, self.rows)
        sizes = (self.rows, self.columns, self.depth)
        self.blocks = blocks = Blocking(
            tiles, sizes, spec.batch.extent, spec.parts, self.packs_columns, self.rows_are_distant
        )
        if blocks.keeps_a:
            self.address = None

        # Each is a little longer than needed: a power of two apart, they would share cache sets.
        self.panel_size = tiles.panel_step(blocks.kc_depth)
        self.copy_row = blocks.kc_depth + max(tiles.lanes, 2)
        self.a_step = self.copy_row * tiles.mr
        self.c_row = blocks.nc_panels * tiles.nr + (_C_PADDING if tiles.lanes > 1 else 0)
        summed = blocks.task_mr_blocks * blocks.nc_blocks if blocks.splits_k else 1
        copies: Dim = _PACKED_TOGETHER if self.packs_columns else 0 if self.address else 1
        if blocks.keeps_a:
            copies = round_up(blocks.task_mr_blocks, _PACKED_TOGETHER)
        self.queue = PrefetchQueue(context)
        self.offsets = context.workspace("offsets", "int64", blocks.kc_depth)
        panels = 0 if spec.prepacked else blocks.nc_panels
        self.packed = context.workspace("packed_b", dtype, panels * self.panel_size)
        self.sums = context.workspace("sums", dtype, summed * tiles.mr * self.c_row)
        self.copied = context.workspace("packed_a", dtype, copies * self.a_step)

    def a(self, batch: Dim, m: Dim, k: Dim) -> Scalar:
        spec = self.spec
        return Rewriter({spec.batch: batch, spec.m: m, spec.k: k})(spec.a)

    def kernel(self) -> Kernel:
        spec, tiles, blocks = self.spec, self.tiles, self.blocks
        body: list[Statement] = []
        rest: Dim = TASK.dim
        places = []
        for name, size in (("n", blocks.across), ("m", blocks.down), ("k", spec.parts)):
            count = _named(body, f"{name}_blocks", size)
            places.append((_named(body, f"{name}_block", rest % count), count))
            rest = _named(body, f"after_{name}", rest // count)
        matrices, (block, across) = spec.batch.extent, places[0]
        self.batch = bind(body, "matrix", rest, matrices) if matrices != 1 else 0
        results = matrices * self.rows * self.columns
        self.place = spec.place.buffer[spec.place.index + places[2][0] * results]
        self.first_mr_block, self.mr_blocks = _share(body, "tile_row", blocks.mr_blocks, *places[1])
        self.most_mr_blocks = _named(body, "most_tile_rows", blocks.task_mr_blocks)
        nc_blocks = _named(body, "wide_blocks", blocks.nc_blocks)
        first, units = _share(
            body, "k_unit", ceil_divide(self.depth, tiles.k_alignment), *places[2]
        )
        start, length = first * tiles.k_alignment, self.depth
        if spec.parts != 1:
            length = self._extent(body, "length", self.depth, start, units * tiles.k_alignment)
        kc_blocks = dim_max(ceil_divide(length, blocks.kc), 1) if blocks.splits_k else 1

        def one_block(index: Dim, number: Dim) -> list[Statement]:
            body: list[Statement] = []
            depth = self._extent(body, "depth", length, index * blocks.kc, blocks.kc)
            run = block * nc_blocks + number
            panel, panels = _share(body, "panel", blocks.panels, run, across * nc_blocks)
            column = panel * tiles.nr
            width = self._extent(body, "width", self.columns, column, panels * tiles.nr)
            is_last, first_k = nonnegative(index + 1 - kc_blocks), start + index * blocks.kc
            # After its last NC block, a worker is likely to take the next task.
            later = index + (number + 1) // nc_blocks
            next_run = (block + later // kc_blocks) * nc_blocks + (number + 1) % nc_blocks
            next_panel = blocks.panels * (next_run % (across * nc_blocks)) // (across * nc_blocks)
            following = (
                _named(body, "next_k", start + later % kc_blocks * blocks.kc),
                _named(body, "next_column", next_panel * tiles.nr),
            )
            at = _Position(index, is_last, first_k, depth, number, column, panels, width, following)
            return body + self.macro_kernel(at)

        body += loop(
            "term_block", kc_blocks, lambda i: loop("wide_block", nc_blocks, partial(one_block, i))
        )
        tasks = matrices * spec.parts * blocks.down * blocks.across
        flops = 2 * results * self.depth
        cycles = flops // FLOPS_PER_CYCLE + results // _RESULTS_PER_CYCLE
        return Kernel("contraction", body, tasks, cycles, flops * (2 if spec.paired else 1))

    def _extent(self, body: list[Statement], name: str, total: Dim, start: Dim, most: Dim) -> Dim:
        """`min(most, total - start)`, still visibly a multiple of what `total` is a multiple of."""
        length = dim_min(most, total - start)
        units = (self.tiles.nr, self.tiles.lanes, SHUFFLE_LANES, 1)
        unit = next(n for n in units if total % n == 0 and most % n == 0 and start % n == 0)
        return _named(body, name, length // unit) * unit

    def macro_kernel(self, at: _Position) -> list[Statement]:
        """Pack a block of B, and multiply each of the task's MR blocks by it."""
        spec, tiles = self.spec, self.tiles

        def b(k: Dim, n: Dim) -> Scalar:
            k, n = at.first_k + k, at.first_column + n
            return Rewriter({spec.batch: self.batch, spec.k: k, spec.n: n})(spec.b)

        if spec.prepacked:
            corner = b(0, 0)
            assert isinstance(corner, Load)
            start, step, pack = (
                Pointer(corner.buffer, corner.index),
                tiles.whole_panel_step(self.depth),
                [],
            )
        else:
            start, step = Pointer(self.packed), self.panel_size
            pack = tiles.pack(start, step, at.depth, at.width, b)

        def offset(k: Dim) -> Dim:
            if self.packs_columns or not self.address:
                return k * tiles.mr if self.packs_columns else k
            return substitute(self.address[1], {spec.batch: self.batch, spec.k: at.first_k + k})

        def mr_block(number: Dim) -> list[Statement]:
            row = (self.first_mr_block + number) * tiles.mr
            body, rows = self.rows_of_a(at, number, row)
            place = at.number * self.most_mr_blocks + number if self.blocks.splits_k else 0
            sums = place * tiles.mr * self.c_row

            a = MrBlock(rows, Pointer(self.offsets), at.depth)
            b = Panels(start, step, at.panels)
            c = Sums(Pointer(self.sums, sums), self.c_row)
            height = dim_min(self.rows - row, tiles.mr)
            multiply = [tiles.multiply(a, b, c, at.earlier, self.queue)]
            if spec.prepacked:  # a step of a loop has few rows
                multiply = tiles.multiply_rows(a, b, c, height, at.earlier, self.queue)
            body += [
                self.queue.clear(),
                *when(at.is_last, self.prefetch_epilogue(at, row)),
                *self.prefetch_a(at, number),
                *self.prefetch_b(at, number),
                *self.prefetch_upcoming(at, row, height),
                *multiply,
            ]
            finish = loop("r", height, lambda r: self.finish(at, row + r, sums + r * self.c_row))
            return body + when(at.is_last, finish)

        return [
            *pack,
            *tiles.fill_offsets(self.offsets, at.depth, offset),
            *loop("tile_row", self.mr_blocks, mr_block),
        ]

    def rows_of_a(
        self, at: _Position, number: Dim, first_row: Dim
    ) -> tuple[list[Statement], list[Pointer]]:
        """The statements that prepare an MR block of A, and its rows."""
        spec, tiles, copied = self.spec, self.tiles, self.copied

        def a(m: Dim, k: Dim) -> Scalar:
            return self.a(self.batch, m, at.first_k + k)

        if self.packs_columns:
            turn = number % _PACKED_TOGETHER
            place = (number if self.blocks.keeps_a else turn) * self.a_step
            into = Pointer(copied, place - turn * self.a_step)
            end = dim_min(self.rows, (self.first_mr_block + self.mr_blocks) * tiles.mr)
            pack = tiles.pack_mr_blocks(
                into, self.a_step, _PACKED_TOGETHER, first_row, end, at.depth, a
            )
            rows = [Pointer(copied, place + r) for r in range(tiles.mr)]
            return when(nonnegative(-turn - at.number), pack), rows
        if self.address:
            assert isinstance(spec.a, Load)
            buffer, by_row = spec.a.buffer, self.address[0]
            body: list[Statement] = []
            rows = []
            for r in range(tiles.mr):
                m = bind(body, f"m{r}", dim_min(first_row + r, self.rows - 1), self.rows)
                rows.append(
                    Pointer(buffer, substitute(by_row, {spec.batch: self.batch, spec.m: m}))
                )
            return body, rows

        into = Pointer(copied, number * self.a_step if self.blocks.keeps_a else 0)
        copy, rows = tiles.copy_mr_block(into, self.copy_row, first_row, self.rows, at.depth, a)
        return when(nonnegative(-at.number), copy), rows

    def is_distant(self, operand: Scalar, across: Counter, along: Dim) -> bool:
        """Whether an operand is likely to lie outside L2, in runs too far apart to stream."""
        stride = self.context.hints.stride(index_of(operand), across) * itemsize(self.dtype)
        return (
            stride >= _DISTANT
            and stride * self.context.hints.size(along) > self.context.target.l2_bytes
        )

    def is_streamed(self, operand: Scalar, rows: Counter, columns: Counter, uses: Dim) -> bool:
        """Whether a dense operand far outgrows L2, and has too few `uses` to hide its fetching."""
        hints, index = self.context.hints, index_of(operand)
        size = hints.size(rows.extent * columns.extent)
        span = max(hints.stride(index, x) * hints.size(x.extent) for x in (rows, columns))
        is_large = size * itemsize(self.dtype) > _STREAMED * self.context.target.l2_bytes
        return is_large and span >= size / 2 and hints.size(uses) <= _FEW_USES

    def prefetch_a(self, at: _Position, mr_block: Dim) -> list[Statement]:
        """This MR block's share of the part of A that comes next."""
        m, k, height = self.spec.m, self.spec.k, self.tiles.mr
        if self.packs_columns:
            share = ceil_divide(at.depth, _PACKED_TOGETHER)
            following = self.first_mr_block + round_up(mr_block + 1, _PACKED_TOGETHER)
            rows = CounterRange(k, at.first_k + mr_block % _PACKED_TOGETHER * share, share)
            run = CounterRange(m, following * height, _PACKED_TOGETHER * height)
        elif self.rows_are_distant and self.blocks.splits_k:
            rows = CounterRange(m, (self.first_mr_block + mr_block + 1) * height, height)
            run = CounterRange(k, at.first_k, at.depth)
        elif not self.is_streamed(self.spec.a, m, k, self.columns):
            return []
        elif nominal_stride(index_of(self.spec.a), k) == 1:
            rows = CounterRange(
                m, (self.first_mr_block + mr_block + _BLOCKS_AHEAD) * height, height
            )
            run = CounterRange(k, at.first_k, at.depth)
        else:
            share = ceil_divide(self.blocks.kc_depth, self.mr_blocks)
            rows = CounterRange(k, at.following[0] + mr_block * share, share)
            run = CounterRange(m, self.first_mr_block * height, self.mr_blocks * height)
        return when(nonnegative(-at.number), self.prefetch(self.spec.a, rows, run))

    def prefetch_b(self, at: _Position, mr_block: Dim) -> list[Statement]:
        """This MR block's share of the block of B that is packed next."""
        spec, (k, n) = self.spec, at.following
        if spec.prepacked:
            return []
        rows = CounterRange(spec.k, k, self.blocks.kc_depth)
        run = CounterRange(spec.n, n, at.width)
        if not 0 < nominal_stride(index_of(spec.b), spec.n) <= 1:
            rows, run = run, rows
        is_streamed = self.is_streamed(spec.b, spec.k, spec.n, self.rows)
        if not is_streamed and not self.is_distant(spec.b, rows.counter, rows.counter.extent):
            return []
        share = ceil_divide(rows.length, self.mr_blocks)
        return self.prefetch(
            spec.b, CounterRange(rows.counter, rows.start + mr_block * share, share), run
        )

    def prefetch_upcoming(self, at: _Position, row: Dim, height: Dim) -> list[Statement]:
        """The rows of this MR block, the first time that it is multiplied."""
        body: list[Statement] = []
        for start, step, width in self.spec.upcoming:
            body += self.queue.add(
                Pointer(start.buffer, start.index + row * step), width, height, step
            )
        return when(nonnegative(-at.earlier - at.first_column), body)

    def prefetch_epilogue(self, at: _Position, row: Dim) -> list[Statement]:
        """What the epilogue will touch under this MR block."""
        spec = self.spec
        if spec.prepacked and self.context.hints.size(self.depth) < _LEAST_PREFETCH_DEPTH:
            return []
        values = [each for nest in spec.epilogue for each in (nest.place, nest.value)]
        loads = (x for x in loads_of(self.place, *values) if x.index == self.place.index)
        rows = CounterRange(spec.m, row, self.tiles.mr)
        run = CounterRange(spec.n, at.first_column, at.width)
        stored = (x for x in loads if x.buffer not in spec.private)
        return [each for x in stored for each in self.prefetch(x, rows, run)]

    def prefetch(self, value: Scalar, rows: CounterRange, run: CounterRange) -> list[Statement]:
        return self.queue.add_block(Rewriter({self.spec.batch: self.batch})(value), rows, run)

    def finish(self, at: _Position, row: Dim, sums: Dim) -> list[Statement]:
        """The epilogue on one finished row."""
        spec = self.spec
        column = Counter("column", 1 << 62)
        nests = [Nest(self.place, self.sums[sums + column.dim], ()), *spec.epilogue]
        lanes = lanes_for(self.context, nests, at.width)

        def element(n: Dim) -> list[Statement]:
            values: dict[Atom, Dim] = {spec.batch: self.batch, spec.m: row, column: n}
            return one_turn(nests, values | {spec.n: at.first_column + n}, lanes, spec.private)

        return vector_loop("n", at.width, lanes, element)
