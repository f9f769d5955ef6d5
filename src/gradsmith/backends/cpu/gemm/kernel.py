"""The contraction kernel: matmul, convolution and their gradients, with a fused epilogue."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gradsmith.backends.cpu.gemm.blocking import Blocking
from gradsmith.backends.cpu.gemm.packing import Panels, Strip, Sums, Tiles, is_contiguous
from gradsmith.backends.cpu.gemm.prefetch import CounterRange, PrefetchQueue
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
from gradsmith.lower.nests.nest import Nest, read_in_place
from gradsmith.lower.sizes import nominal_stride

_PACKED_STRIPS = 8
_FAR = 256  # bytes between columns of A, from which too few cache sets would hold them


def index_of(value: Scalar) -> Dim:
    return next((load.index for load in loads_of(value)), 0)


@dataclass(frozen=True)
class GemmSpec(KernelSpec):
    """`place = sum(a * b)` over `k`, then `epilogue` on each element while it is in cache.

    With several `parts`, each sums a share of `k` into a result of its own. Buffers in `private`
    are read by the epilogue alone and are never stored. With `paired`, the operands are words of
    two bfloat16 terms: see `Tiles.words`.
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

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.place.buffer, *(each.place.buffer for each in self.epilogue))

    def in_place(self) -> Iterable[tuple[Buffer, Buffer]]:
        factors = {load.buffer for load in loads_of(self.a, self.b)}
        return (pair for pair in read_in_place(self.epilogue) if pair[1] not in factors)

    def with_private(self, buffers: tuple[Buffer, ...]) -> GemmSpec:
        return replace(self, private=buffers)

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


class _Sweep(NamedTuple):
    """Where a task is: in one slice of the sum, on one run of panels."""

    earlier: Dim  # slices already summed
    is_last: Scalar
    first_k: Dim
    depth: Dim
    number: Dim
    first_column: Dim
    panels: Dim
    width: Dim
    following: tuple[Dim, Dim]  # the first term and column of the block of B after this one


class _Generator:
    """A task takes a block of the result. For each slice of `k` it packs a run of B's panels,
    which then stays in the L2 cache while strips of A pass through L1."""

    def __init__(self, spec: GemmSpec, context: KernelContext) -> None:
        self.spec, self.context = spec, context
        self.dtype = dtype = spec.place.dtype
        self.tiles = tiles = Tiles(context, dtype, spec.paired, (spec.m.extent, spec.n.extent))
        self.rows, self.columns, self.depth = (c.extent for c in (spec.m, spec.n, spec.k))

        self.address = split_address(spec.a, spec.m, spec.k)
        far = context.hints.stride(index_of(spec.a), spec.k) * itemsize(dtype) >= _FAR
        anywhere = Counter("anywhere", 1 << 40).dim
        by_columns = is_contiguous(lambda m: self.a(0, m, anywhere), tiles.rows)
        reused = context.hints.size(self.columns) > tiles.columns
        self.packs_columns = (
            by_columns and tiles.lanes > 1 and ((far and reused) or not self.address)
        )
        in_rows = nominal_stride(index_of(spec.a), spec.k) == 1
        self.rows_are_distant = in_rows and self.is_distant(spec.a, spec.m, self.rows)
        sizes = (self.rows, self.columns, self.depth)
        self.blocks = blocks = Blocking(
            tiles,
            sizes,
            spec.batch.extent,
            spec.parts,
            self.packs_columns,
            self.rows_are_distant,
        )
        if blocks.keeps_a:
            self.address = None

        # Each is a little longer than needed: a power of two apart, they would share cache sets.
        self.panel_size = (blocks.slice_depth + 1) * tiles.columns
        self.copy_row = blocks.slice_depth + max(tiles.lanes, 2)
        self.strip_size = self.copy_row * tiles.rows
        self.c_row = blocks.sweep_panels * tiles.columns + (16 if tiles.lanes > 1 else 0)
        summed = blocks.task_strips * blocks.sweeps if blocks.sliced else 1
        copies: Dim = _PACKED_STRIPS if self.packs_columns else 0 if self.address else 1
        if blocks.keeps_a:
            copies = round_up(blocks.task_strips, _PACKED_STRIPS)
        self.wishes = PrefetchQueue(context)
        self.offsets = context.workspace("offsets", "int64", blocks.slice_depth)
        self.packed = context.workspace("packed_b", dtype, blocks.sweep_panels * self.panel_size)
        self.sums = context.workspace("sums", dtype, summed * tiles.rows * self.c_row)
        self.copied = context.workspace("packed_a", dtype, copies * self.strip_size)

    def a(self, batch: Dim, m: Dim, k: Dim) -> Scalar:
        spec = self.spec
        return Rewriter({spec.batch: batch, spec.m: m, spec.k: k})(spec.a)

    def b(self, k: Dim, n: Dim) -> Scalar:
        spec = self.spec
        return Rewriter({spec.batch: self.batch, spec.k: k, spec.n: n})(spec.b)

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
        size = matrices * self.rows * self.columns
        self.place = spec.place.buffer[spec.place.index + places[2][0] * size]
        self.first_strip, self.strips = _share(body, "strip", blocks.strips, *places[1])
        self.most_strips = _named(body, "most_strips", blocks.task_strips)
        sweeps = _named(body, "sweeps", blocks.sweeps)
        first, grains = _share(body, "grain", ceil_divide(self.depth, tiles.grain), *places[2])
        start, length = first * tiles.grain, self.depth
        if spec.parts != 1:
            length = self._extent(body, "length", self.depth, start, grains * tiles.grain)
        slices = dim_max(ceil_divide(length, blocks.slice), 1) if blocks.sliced else 1

        def one_sweep(index: Dim, number: Dim) -> list[Statement]:
            body: list[Statement] = []
            depth = self._extent(body, "depth", length, index * blocks.slice, blocks.slice)
            run = block * sweeps + number
            panel, panels = _share(body, "panel", blocks.panels, run, across * sweeps)
            column = panel * tiles.columns
            width = self._extent(body, "width", self.columns, column, panels * tiles.columns)
            is_last, first_k = nonnegative(index + 1 - slices), start + index * blocks.slice
            # After its last sweep, a worker is likely to take the next task.
            later = index + (number + 1) // sweeps
            next_run = (block + later // slices) * sweeps + (number + 1) % sweeps
            next_panel = blocks.panels * (next_run % (across * sweeps)) // (across * sweeps)
            following = (
                _named(body, "next_k", start + later % slices * blocks.slice),
                _named(body, "next_column", next_panel * tiles.columns),
            )
            at = _Sweep(index, is_last, first_k, depth, number, column, panels, width, following)
            return body + self.sweep(at)

        body += loop("slice", slices, lambda i: loop("sweep", sweeps, partial(one_sweep, i)))
        tasks = matrices * spec.parts * blocks.down * blocks.across
        results = matrices * self.rows * self.columns
        flops = 2 * results * self.depth
        cycles = flops // 24 + results // 4
        return Kernel("contraction", body, tasks, cycles, flops * (2 if spec.paired else 1))

    def _extent(self, body: list[Statement], name: str, total: Dim, start: Dim, most: Dim) -> Dim:
        """`min(most, total - start)`, still visibly a multiple of what `total` is a multiple of."""
        length = dim_min(most, total - start)
        units = (self.tiles.columns, self.tiles.lanes, 8, 1)
        unit = next(n for n in units if total % n == 0 and most % n == 0 and start % n == 0)
        return _named(body, name, length // unit) * unit

    def sweep(self, at: _Sweep) -> list[Statement]:
        spec, tiles = self.spec, self.tiles

        def b(k: Dim, n: Dim) -> Scalar:
            return self.b(at.first_k + k, at.first_column + n)

        def offset(k: Dim) -> Dim:
            if self.packs_columns or not self.address:
                return k * tiles.rows if self.packs_columns else k
            return substitute(self.address[1], {spec.batch: self.batch, spec.k: at.first_k + k})

        def strip(number: Dim) -> list[Statement]:
            row = (self.first_strip + number) * tiles.rows
            body, rows = self.rows_of_a(at, number, row)
            place = at.number * self.most_strips + number if self.blocks.sliced else 0
            sums = place * tiles.rows * self.c_row

            a = Strip(rows, Pointer(self.offsets), at.depth)
            b = Panels(Pointer(self.packed), self.panel_size, at.panels)
            c = Sums(Pointer(self.sums, sums), self.c_row)
            body += [
                self.wishes.clear(),
                *when(at.is_last, self.wish_epilogue(at, row)),
                *self.wish_a(at, number),
                *self.wish_b(at, number),
                tiles.multiply(a, b, c, at.earlier, self.wishes),
            ]
            height = dim_min(self.rows - row, tiles.rows)
            finish = loop("r", height, lambda r: self.finish(at, row + r, sums + r * self.c_row))
            return body + when(at.is_last, finish)

        return [
            *tiles.pack(Pointer(self.packed), self.panel_size, at.depth, at.width, b),
            *tiles.fill_offsets(self.offsets, at.depth, offset),
            *loop("strip", self.strips, strip),
        ]

    def rows_of_a(
        self, at: _Sweep, number: Dim, first_row: Dim
    ) -> tuple[list[Statement], list[Pointer]]:
        """The statements that prepare a strip of A, and its rows."""
        spec, tiles, copied = self.spec, self.tiles, self.copied

        def a(m: Dim, k: Dim) -> Scalar:
            return self.a(self.batch, m, at.first_k + k)

        if self.packs_columns:
            turn = number % _PACKED_STRIPS
            place = (number if self.blocks.keeps_a else turn) * self.strip_size
            into = Pointer(copied, place - turn * self.strip_size)
            end = dim_min(self.rows, (self.first_strip + self.strips) * tiles.rows)
            pack = tiles.pack_strips(
                into, self.strip_size, _PACKED_STRIPS, first_row, end, at.depth, a
            )
            rows = [Pointer(copied, place + r) for r in range(tiles.rows)]
            return when(nonnegative(-turn - at.number), pack), rows
        if self.address:
            assert isinstance(spec.a, Load)
            buffer, by_row = spec.a.buffer, self.address[0]
            body: list[Statement] = []
            rows = []
            for r in range(tiles.rows):
                m = bind(body, f"m{r}", dim_min(first_row + r, self.rows - 1), self.rows)
                rows.append(
                    Pointer(buffer, substitute(by_row, {spec.batch: self.batch, spec.m: m}))
                )
            return body, rows

        into = Pointer(copied, number * self.strip_size if self.blocks.keeps_a else 0)
        copy, rows = tiles.copy_strip(into, self.copy_row, first_row, self.rows, at.depth, a)
        return when(nonnegative(-at.number), copy), rows

    def is_distant(self, operand: Scalar, across: Counter, along: Dim) -> bool:
        """Whether an operand is likely to lie outside L2, in runs too far apart to stream."""
        stride = self.context.hints.stride(index_of(operand), across) * itemsize(self.dtype)
        return (
            stride >= 1024
            and stride * self.context.hints.size(along) > self.context.target.l2_bytes
        )

    def wish_a(self, at: _Sweep, strip: Dim) -> list[Statement]:
        """This strip's share of the part of A that comes next."""
        m, k, height = self.spec.m, self.spec.k, self.tiles.rows
        if self.packs_columns:
            share = ceil_divide(at.depth, _PACKED_STRIPS)
            following = self.first_strip + round_up(strip + 1, _PACKED_STRIPS)
            rows = CounterRange(k, at.first_k + strip % _PACKED_STRIPS * share, share)
            run = CounterRange(m, following * height, _PACKED_STRIPS * height)
        elif self.rows_are_distant and self.blocks.sliced:
            rows = CounterRange(m, (self.first_strip + strip + 1) * height, height)
            run = CounterRange(k, at.first_k, at.depth)
        else:
            return []
        return when(nonnegative(-at.number), self.wish(self.spec.a, rows, run))

    def wish_b(self, at: _Sweep, strip: Dim) -> list[Statement]:
        """This strip's share of the block of B that is packed next."""
        spec, (k, n) = self.spec, at.following
        rows, run = (
            CounterRange(spec.k, k, self.blocks.slice_depth),
            CounterRange(spec.n, n, at.width),
        )
        if nominal_stride(index_of(spec.b), spec.n) != 1:
            rows, run = run, rows
        if not self.is_distant(spec.b, rows.counter, rows.counter.extent):
            return []
        share = ceil_divide(rows.length, self.strips)
        return self.wish(spec.b, CounterRange(rows.counter, rows.start + strip * share, share), run)

    def wish_epilogue(self, at: _Sweep, row: Dim) -> list[Statement]:
        """What the epilogue will touch under this strip."""
        spec = self.spec
        values = [each for nest in spec.epilogue for each in (nest.place, nest.value)]
        loads = (x for x in loads_of(self.place, *values) if x.index == self.place.index)
        rows, run = (
            CounterRange(spec.m, row, self.tiles.rows),
            CounterRange(spec.n, at.first_column, at.width),
        )
        return [s for x in loads if x.buffer not in spec.private for s in self.wish(x, rows, run)]

    def wish(self, value: Scalar, rows: CounterRange, run: CounterRange) -> list[Statement]:
        return self.wishes.add_block(Rewriter({self.spec.batch: self.batch})(value), rows, run)

    def finish(self, at: _Sweep, row: Dim, sums: Dim) -> list[Statement]:
        """The epilogue on one finished row."""
        spec = self.spec
        column = Counter("column", 1 << 62)
        nests = [Nest(self.place, self.sums[sums + column.dim], ()), *spec.epilogue]
        lanes = lanes_for(self.context, nests, at.width)

        def element(n: Dim) -> list[Statement]:
            values: dict[Atom, Dim] = {spec.batch: self.batch, spec.m: row, column: n}
            return one_turn(nests, values | {spec.n: at.first_column + n}, lanes, spec.private)

        return vector_loop("n", at.width, lanes, element)
