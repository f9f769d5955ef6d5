"""The contraction kernel: matmul, convolution and their gradients, with a fused epilogue."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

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
from gradsmith.ir.dtypes import itemsize
from gradsmith.ir.polynomial import from_terms, terms_of
from gradsmith.loops.nests import bind, loop, vector_loop, when
from gradsmith.loops.scalars import Buffer, Load, Rewriter, Scalar, loads_of, nonnegative
from gradsmith.loops.statements import Pointer, Statement
from gradsmith.lower.kernel import TASK, Context, Kernel
from gradsmith.lower.kernels.blocking import Blocking
from gradsmith.lower.kernels.prefetch import LINE_BYTES, prefetch
from gradsmith.lower.kernels.rows import lanes_for, one_turn
from gradsmith.lower.kernels.tiles import Panels, Strip, Sums, Tiles, is_contiguous
from gradsmith.lower.nests import Nest
from gradsmith.lower.tensors import typical, typical_stride

_PACKED_STRIPS = 8
_FAR = 256  # bytes between columns of A, from which too few cache sets would hold them
_TURN = 2  # tiles between prefetches


def index_of(value: Scalar) -> Dim:
    return next((load.index for load in loads_of(value)), 0)


class Contraction(NamedTuple):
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

    def generate(self, context: Context) -> Kernel:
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


class _Generator:
    """A task takes a block of the result. For each slice of `k` it packs a run of B's panels,
    which then stays in the L2 cache while strips of A pass through L1."""

    def __init__(self, recipe: Contraction, context: Context) -> None:
        self.recipe, self.context = recipe, context
        self.dtype = dtype = recipe.place.dtype
        self.tiles = tiles = Tiles(context, dtype, recipe.paired)
        self.rows, self.columns, self.depth = (c.extent for c in (recipe.m, recipe.n, recipe.k))

        self.address = split_address(recipe.a, recipe.m, recipe.k)
        far = typical_stride(index_of(recipe.a), recipe.k) * itemsize(dtype) >= _FAR
        anywhere = Counter("anywhere", 1 << 40).dim
        by_columns = is_contiguous(lambda m: self.a(0, m, anywhere), tiles.rows)
        reused = typical(self.columns) > tiles.columns
        self.packs_columns = (
            by_columns and tiles.lanes > 1 and ((far and reused) or not self.address)
        )
        in_rows = typical_stride(index_of(recipe.a), recipe.k) == 1
        self.rows_are_distant = in_rows and self.is_distant(recipe.a, recipe.m, self.rows)
        sizes = (self.rows, self.columns, self.depth)
        self.blocks = blocks = Blocking(
            tiles,
            sizes,
            recipe.batch.extent,
            recipe.parts,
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
        self.offsets = context.workspace("offsets", "int64", blocks.slice_depth)
        self.packed = context.workspace("packed_b", dtype, blocks.sweep_panels * self.panel_size)
        self.sums = context.workspace("sums", dtype, summed * tiles.rows * self.c_row)
        self.copied = context.workspace("packed_a", dtype, copies * self.strip_size)

    def a(self, batch: Dim, m: Dim, k: Dim) -> Scalar:
        recipe = self.recipe
        return Rewriter({recipe.batch: batch, recipe.m: m, recipe.k: k})(recipe.a)

    def b(self, k: Dim, n: Dim) -> Scalar:
        recipe = self.recipe
        return Rewriter({recipe.batch: self.batch, recipe.k: k, recipe.n: n})(recipe.b)

    def kernel(self) -> Kernel:
        recipe, tiles, blocks = self.recipe, self.tiles, self.blocks
        body: list[Statement] = []
        rest: Dim = TASK.dim
        places = []
        for name, size in (("n", blocks.across), ("m", blocks.down), ("k", recipe.parts)):
            count = _named(body, f"{name}_blocks", size)
            places.append((_named(body, f"{name}_block", rest % count), count))
            rest = _named(body, f"after_{name}", rest // count)
        matrices, (block, across) = recipe.batch.extent, places[0]
        self.batch = bind(body, "matrix", rest, matrices) if matrices != 1 else 0
        self.part = places[2][0]
        self.first_strip, self.strips = _share(body, "strip", blocks.strips, *places[1])
        self.most_strips = _named(body, "most_strips", blocks.task_strips)
        sweeps = _named(body, "sweeps", blocks.sweeps)
        first, grains = _share(body, "grain", ceil_divide(self.depth, tiles.grain), *places[2])
        start, length = first * tiles.grain, self.depth
        if recipe.parts != 1:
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
            at = _Sweep(index, is_last, first_k, depth, number, column, panels, width)
            return body + self.sweep(at)

        body += loop("slice", slices, lambda i: loop("sweep", sweeps, partial(one_sweep, i)))
        tasks = matrices * recipe.parts * blocks.down * blocks.across
        results = matrices * self.rows * self.columns
        flops = 2 * results * self.depth
        cycles = flops // 24 + results // 4
        return Kernel("contraction", body, tasks, cycles, flops * (2 if recipe.paired else 1))

    def _extent(self, body: list[Statement], name: str, total: Dim, start: Dim, most: Dim) -> Dim:
        """`min(most, total - start)`, still visibly a multiple of what `total` is a multiple of."""
        length = dim_min(most, total - start)
        units = (self.tiles.columns, self.tiles.lanes, 8, 1)
        unit = next(n for n in units if total % n == 0 and most % n == 0 and start % n == 0)
        return _named(body, name, length // unit) * unit

    def sweep(self, at: _Sweep) -> list[Statement]:
        recipe, tiles = self.recipe, self.tiles

        def b(k: Dim, n: Dim) -> Scalar:
            return self.b(at.first_k + k, at.first_column + n)

        def offset(k: Dim) -> Dim:
            if self.packs_columns or not self.address:
                return k * tiles.rows if self.packs_columns else k
            return substitute(self.address[1], {recipe.batch: self.batch, recipe.k: at.first_k + k})

        def strip(number: Dim) -> list[Statement]:
            row = (self.first_strip + number) * tiles.rows
            body, rows = self.rows_of_a(at, number, row)
            place = at.number * self.most_strips + number if self.blocks.sliced else 0
            sums = place * tiles.rows * self.c_row

            def hints(turn: Dim, turns: Dim) -> list[Statement]:
                column = at.first_column + turn * _TURN * tiles.columns
                last, other = self.fetch_epilogue(row, column), self.fetch_b(at, number, column)
                return self.fetch_a(at, number, turn, turns) + when(at.is_last, last, other)

            body += self.multiply(at, rows, sums, hints)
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
        recipe, tiles, copied = self.recipe, self.tiles, self.copied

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
            assert isinstance(recipe.a, Load)
            buffer, by_row = recipe.a.buffer, self.address[0]
            body: list[Statement] = []
            rows = []
            for r in range(tiles.rows):
                m = bind(body, f"m{r}", dim_min(first_row + r, self.rows - 1), self.rows)
                rows.append(
                    Pointer(buffer, substitute(by_row, {recipe.batch: self.batch, recipe.m: m}))
                )
            return body, rows

        into = Pointer(copied, number * self.strip_size if self.blocks.keeps_a else 0)
        copy, rows = tiles.copy_strip(into, self.copy_row, first_row, self.rows, at.depth, a)
        return when(nonnegative(-at.number), copy), rows

    def multiply(
        self,
        at: _Sweep,
        rows: list[Pointer],
        sums: Dim,
        hints: Callable[[Dim, Dim], list[Statement]],
    ) -> list[Statement]:
        """One strip's products, added to the sums of the earlier slices.

        It goes a few tiles at a time, with `hints(turn, turns)` between them: memory that is asked
        for a little at a time arrives while the tiles are computed.
        """
        tiles, a = self.tiles, Strip(rows, Pointer(self.offsets), at.depth)
        turns = ceil_divide(at.panels, _TURN)

        def run(first: Dim, count: Dim) -> Statement:
            b = Panels(Pointer(self.packed, first * self.panel_size), self.panel_size, count)
            c = Sums(Pointer(self.sums, sums + first * tiles.columns), self.c_row)
            return tiles.multiply(a, b, c, at.earlier)

        def one_turn(turn: Dim) -> list[Statement]:
            count = dim_min(at.panels - _TURN * turn, _TURN)
            return [*hints(turn, turns), run(_TURN * turn, count)]

        if tiles.lanes == 1 or not hints(0, 1):
            return [run(0, at.panels)]
        return loop("turn", turns, one_turn)

    def is_distant(self, operand: Scalar, across: Counter, along: Dim) -> bool:
        """Whether an operand is likely to lie outside L2, in runs too far apart to stream."""
        stride = typical_stride(index_of(operand), across) * itemsize(self.dtype)
        return stride >= 1024 and stride * typical(along) > self.context.target.l2_bytes

    def fetch_a(self, at: _Sweep, strip: Dim, turn: Dim, turns: Dim) -> list[Statement]:
        """This turn's share of the part of A that comes next."""
        recipe, height = self.recipe, self.tiles.rows
        if self.packs_columns and self.is_distant(recipe.a, recipe.k, self.depth):
            rows = _PACKED_STRIPS * height
            row = self.first_strip * height + (strip // _PACKED_STRIPS + 1) * rows
            share = ceil_divide(at.depth, _PACKED_STRIPS * turns)
            start = at.first_k + (strip % _PACKED_STRIPS * turns + turn) * share
            ahead = loop(
                "ahead", share, lambda k: prefetch(self.a(self.batch, row, start + k), rows + 1)
            )
            return when(nonnegative(-at.number), ahead)
        if not (self.rows_are_distant and self.blocks.sliced):
            return []
        line = LINE_BYTES // itemsize(self.dtype)
        row, share = (self.first_strip + strip + 1) * height, at.depth // line // turns + 1

        def column(n: Dim) -> list[Statement]:
            k = at.first_k + (turn * share + n) * line
            return [x for r in range(height) for x in prefetch(self.a(self.batch, row + r, k), 1)]

        return when(nonnegative(-at.number), loop("ahead", share, column))

    def fetch_b(self, at: _Sweep, strip: Dim, column: Dim) -> list[Statement]:
        """This turn's share of the next slice of B, for the same run of panels."""
        recipe, blocks = self.recipe, self.blocks
        if not blocks.sliced or not self.is_distant(recipe.b, recipe.k, self.depth):
            return []
        share = ceil_divide(blocks.slice, self.strips)
        start, width = at.first_k + blocks.slice + strip * share, _TURN * self.tiles.columns
        return loop("ahead", share, lambda k: prefetch(self.b(start + k, column), width))

    def fetch_epilogue(self, row: Dim, column: Dim) -> list[Statement]:
        """What the epilogue will touch under this turn's tiles."""
        recipe = self.recipe
        values = [each for nest in recipe.epilogue for each in (nest.place, nest.value)]
        loads = (x for x in loads_of(recipe.place, *values) if x.index == recipe.place.index)
        streams = [load for load in loads if load.buffer not in recipe.private]

        def each_row(r: Dim) -> list[Statement]:
            at = Rewriter({recipe.batch: self.batch, recipe.m: row + r, recipe.n: column})
            return [hint for x in streams for hint in prefetch(at(x), _TURN * self.tiles.columns)]

        return loop("r", self.tiles.rows, each_row) if recipe.epilogue else []

    def finish(self, at: _Sweep, row: Dim, sums: Dim) -> list[Statement]:
        """The epilogue on one finished row."""
        recipe = self.recipe
        size = recipe.batch.extent * self.rows * self.columns
        place = recipe.place.buffer[recipe.place.index + self.part * size]
        column = Counter("column", 1 << 62)
        nests = [Nest(place, self.sums[sums + column.dim], ()), *recipe.epilogue]
        lanes = lanes_for(self.context, nests, at.width)

        def element(n: Dim) -> list[Statement]:
            values: dict[Atom, Dim] = {recipe.batch: self.batch, recipe.m: row, column: n}
            return one_turn(nests, values | {recipe.n: at.first_column + n}, lanes, recipe.private)

        return vector_loop("n", at.width, lanes, element)
