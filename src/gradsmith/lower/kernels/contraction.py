"""The contraction kernel: matmul, convolution and their gradients, with a fused epilogue."""

from __future__ import annotations

from collections.abc import Callable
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
from gradsmith.loops.statements import Pointer, Prefetch, Statement, Store
from gradsmith.lower.kernel import TASK, WORKERS, Context, Kernel
from gradsmith.lower.kernels.rows import lanes_for, one_turn
from gradsmith.lower.kernels.tiles import Tiles, is_contiguous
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
    are read by the epilogue alone and are never stored.
    """

    a: Scalar
    b: Scalar
    place: Load
    batch: Counter
    m: Counter
    n: Counter
    k: Counter
    parts: Dim = 1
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


def _evened(blocks: Dim, most: Dim) -> Dim:
    """`blocks` raised to a multiple of the workers, unless it is 1 or that would pass `most`."""
    even = ceil_divide(blocks, WORKERS.dim) * WORKERS.dim
    return dim_max(blocks, dim_min(dim_min(even, most), 2 * blocks - 1))


class _Generator:
    """A task takes a block of the result. For each slice of `k` it packs that block's part of B,
    which then stays in the L2 cache while strips of A pass through L1."""

    def __init__(self, recipe: Contraction, context: Context) -> None:
        self.recipe, self.context = recipe, context
        self.dtype = dtype = recipe.place.dtype
        self.tiles = tiles = Tiles(context, dtype)
        self.rows, self.columns, self.depth = (c.extent for c in (recipe.m, recipe.n, recipe.k))
        budget = context.target.l2_bytes // 2 // itemsize(dtype)
        usual = min(1024 // itemsize(dtype), budget // 32)
        self.slice, self.sliced = usual, True
        if isinstance(self.depth, int) and recipe.parts == 1:
            count = 1 if self.depth <= usual * 5 // 4 else -(-self.depth // usual)
            self.slice, self.sliced = int(round_up(ceil_divide(self.depth, count), 8)), count > 1
        self.most_panels = max(min(budget // self.slice, 1024) // tiles.columns, 1)
        self.most_strips = max(budget // (64 if self.sliced else 40) // tiles.rows, 1)
        self.strips = ceil_divide(self.rows, tiles.rows)
        self.panels = ceil_divide(self.columns, tiles.columns)

        self.address = split_address(recipe.a, recipe.m, recipe.k)
        far = typical_stride(index_of(recipe.a), recipe.k) * itemsize(dtype) >= _FAR
        anywhere = Counter("anywhere", 1 << 40).dim
        by_columns = is_contiguous(lambda m: self.a(0, m, anywhere), tiles.rows)
        reused = typical(self.columns) > tiles.columns
        self.packs_columns = (
            by_columns and tiles.lanes > 1 and ((far and reused) or not self.address)
        )

        depth = dim_min(round_up(self.depth, 8), self.slice)
        # Each is a little longer than needed: a power of two apart, they would share cache sets.
        self.panel_size = (depth + 1) * tiles.columns
        self.strip_size = (depth + 2) * tiles.strip_width
        width = dim_min(self.panels, self.most_panels)
        self.c_row = width * tiles.columns + (16 if tiles.lanes > 1 else 0)
        self.down, self.across = self.blocks()
        height = ceil_divide(self.strips, self.down) if self.sliced else 1
        self.offsets = context.workspace("offsets", "int64", depth)
        self.packed = context.workspace("packed_b", dtype, width * self.panel_size)
        self.sums = context.workspace("sums", dtype, height * tiles.rows * self.c_row)
        copies = _PACKED_STRIPS if self.packs_columns else 0 if self.address else 1
        self.copied = context.workspace("packed_a", dtype, copies * self.strip_size)

    def a(self, batch: Dim, m: Dim, k: Dim) -> Scalar:
        recipe = self.recipe
        return Rewriter({recipe.batch: batch, recipe.m: m, recipe.k: k})(recipe.a)

    def b(self, k: Dim, n: Dim) -> Scalar:
        """An element of B, with `n` counted within this task's block."""
        recipe = self.recipe
        at = Rewriter({recipe.batch: self.batch, recipe.k: k, recipe.n: self.first_column + n})
        return at(recipe.b)

    def blocks(self) -> tuple[Dim, Dim]:
        """How many blocks each axis is cut into. This never changes the result."""
        workers, outer = WORKERS.dim, self.recipe.batch.extent * self.recipe.parts
        # Every block of rows packs B again, and every block of columns A, if that is packed.
        each = 2 if self.packs_columns and typical(self.depth) >= 256 else 4
        wanted = ceil_divide(dim_min(each * workers, 8 * workers - 7), dim_max(outer, 1))
        across = dim_max(ceil_divide(self.panels, self.most_panels), 1)
        down = dim_max(ceil_divide(self.strips, self.most_strips), 1)
        rows, columns = typical(self.rows), typical(self.columns)
        is_tall = rows >= columns if self.packs_columns else rows > 4 * columns
        if self.packs_columns and not is_tall:
            across = dim_max(across, dim_min(ceil_divide(wanted, down), self.panels // 4))
        down = dim_max(down, dim_min(ceil_divide(wanted, across), self.rows // 128))
        across = dim_max(across, dim_min(ceil_divide(wanted, down), self.panels // 2))
        # The longer axis is cut into a multiple of the workers, so that they finish together.
        if is_tall:
            return _evened(down, self.strips), across
        return down, _evened(across, self.panels)

    def kernel(self) -> Kernel:
        recipe, tiles = self.recipe, self.tiles
        down, across = self.down, self.across
        tasks = recipe.batch.extent * recipe.parts * down * across
        body: list[Statement] = []

        def named(name: str, value: Dim) -> Dim:
            return bind(body, name, value, 1 << 62)

        def share(name: str, total: Dim, index: Dim, count: Dim) -> tuple[Dim, Dim]:
            start = named(f"first_{name}", total * index // count)
            return start, named(
                f"{name}s", total * (index + 1) // count - start
            ) if count != 1 else total

        rest: Dim = TASK.dim
        position = []
        counts = [named("across", across), named("down", down), named("parts", recipe.parts)]
        for name, count in zip(("block_n", "block_m", "share"), counts, strict=True):
            position.append(named(name, rest % count))
            rest = named(f"after_{name}", rest // count)
        self.batch = (
            bind(body, "matrix", rest, recipe.batch.extent) if recipe.batch.extent != 1 else 0
        )
        self.part = position[2]
        panel, self.block_panels = share("panel", self.panels, position[0], counts[0])
        self.first_strip, self.block_strips = share("strip", self.strips, position[1], counts[1])
        self.first_column = panel * tiles.columns
        self.width = self._extent(
            body, "width", self.columns, self.first_column, self.block_panels * tiles.columns
        )
        eights, count = share("eight", ceil_divide(self.depth, 8), self.part, counts[2])
        start = eights * 8
        length = (
            self._extent(body, "length", self.depth, start, count * 8)
            if recipe.parts != 1
            else self.depth
        )
        slices = dim_max(ceil_divide(length, self.slice), 1) if self.sliced else 1
        body += loop("slice", slices, lambda index: self.one_slice(index, slices, start, length))
        flops = 2 * recipe.batch.extent * self.rows * self.columns * self.depth
        cycles = flops // 24 + recipe.batch.extent * self.rows * self.columns // 4
        return Kernel("contraction", body, tasks, cycles, flops)

    def _extent(self, body: list[Statement], name: str, total: Dim, start: Dim, most: Dim) -> Dim:
        """`min(most, total - start)`, still visibly a multiple of what `total` is a multiple of."""
        length = dim_min(most, total - start)
        units = (self.tiles.columns, self.tiles.lanes, 8, 1)
        unit = next(n for n in units if total % n == 0 and most % n == 0 and start % n == 0)
        return bind(body, name, length // unit, 1 << 62) * unit

    def one_slice(self, index: Dim, slices: Dim, start: Dim, length: Dim) -> list[Statement]:
        recipe, tiles = self.recipe, self.tiles
        body: list[Statement] = []
        first_k = start + index * self.slice
        depth = self._extent(body, "depth", length, index * self.slice, self.slice)

        def offset(k: Dim) -> Dim:
            if self.packs_columns or not self.address:
                return k * tiles.strip_width if self.packs_columns else k
            return substitute(self.address[1], {recipe.batch: self.batch, recipe.k: first_k + k})

        def strip(number: Dim) -> list[Statement]:
            first_row = (self.first_strip + number) * tiles.rows
            body, rows = self.rows_of_a(number, first_row, first_k, depth)
            sums = number * tiles.rows * self.c_row if self.sliced else 0
            is_last = nonnegative(index + 1 - slices)

            def hints(turn: Dim, turns: Dim) -> list[Statement]:
                column = turn * _TURN * tiles.columns
                ahead = self.fetch_a(number, turn, turns, first_k, depth)
                next_b = self.fetch_b(number, column, first_k)
                return ahead + when(is_last, self.fetch_epilogue(first_row, column), next_b)

            body += self.multiply(rows, depth, sums, index, hints)
            height = dim_min(self.rows - first_row, tiles.rows)
            finish = loop("r", height, lambda r: self.finish(first_row + r, sums + r * self.c_row))
            return body + when(is_last, finish)

        body += tiles.pack(
            Pointer(self.packed),
            self.panel_size,
            depth,
            self.width,
            lambda k, n: self.b(first_k + k, n),
        )
        body += tiles.fill_offsets(self.offsets, depth, offset)
        return body + loop("strip", self.block_strips, strip)

    def rows_of_a(
        self, number: Dim, first_row: Dim, first_k: Dim, depth: Dim
    ) -> tuple[list[Statement], list[Pointer]]:
        """The statements that prepare a strip of A, and its rows."""
        recipe, tiles, copied = self.recipe, self.tiles, self.copied

        def a(m: Dim, k: Dim) -> Scalar:
            return self.a(self.batch, m, first_k + k)

        if self.packs_columns:
            turn = number % _PACKED_STRIPS
            end = dim_min(self.rows, (self.first_strip + self.block_strips) * tiles.rows)
            pack = tiles.pack_strips(
                copied, self.strip_size, _PACKED_STRIPS, first_row, end, depth, a
            )
            rows = [Pointer(copied, turn * self.strip_size + r) for r in range(tiles.rows)]
            return when(nonnegative(-turn), pack), rows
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
        step = self.strip_size // tiles.strip_width

        def copy(r: Dim) -> list[Statement]:
            m = dim_min(first_row + r, self.rows - 1)
            return vector_loop(
                "k", depth, tiles.lanes, lambda k: [Store(copied, r * step + k, a(m, k))]
            )

        return loop("r", tiles.rows, copy), [Pointer(copied, r * step) for r in range(tiles.rows)]

    def multiply(
        self,
        rows: list[Pointer],
        depth: Dim,
        sums: Dim,
        earlier: Dim,
        hints: Callable[[Dim, Dim], list[Statement]],
    ) -> list[Statement]:
        """One strip's products, added to the sums of the `earlier` slices.

        It goes a few tiles at a time, with `hints(turn, turns)` between them: memory that is asked
        for a little at a time arrives while the tiles are computed.
        """
        tiles, offsets = self.tiles, Pointer(self.offsets)
        turns = ceil_divide(self.block_panels, _TURN)

        def run(first: Dim, count: Dim) -> Statement:
            b = Pointer(self.packed, first * self.panel_size)
            c = Pointer(self.sums, sums + first * tiles.columns)
            step = self.panel_size
            return tiles.multiply(rows, offsets, depth, b, step, count, c, self.c_row, earlier)

        def one_turn(turn: Dim) -> list[Statement]:
            count = dim_min(self.block_panels - _TURN * turn, _TURN)
            return [*hints(turn, turns), run(_TURN * turn, count)]

        if tiles.lanes == 1 or not hints(0, 1):
            return [run(0, self.block_panels)]
        return loop("turn", turns, one_turn)

    def lines(self, value: Scalar, count: int) -> list[Statement]:
        """Prefetch `count` elements from the one that `value` loads."""
        return [
            Prefetch(Pointer(load.buffer, load.index + n))
            for load in loads_of(value)
            for n in range(0, count, 64 // itemsize(load.buffer.dtype))
        ]

    def is_distant(self, operand: Scalar) -> bool:
        """Whether an operand is likely to lie outside L2, in rows too far apart to stream."""
        stride = typical_stride(index_of(operand), self.recipe.k) * itemsize(self.dtype)
        return stride >= 1024 and stride * typical(self.depth) > self.context.target.l2_bytes

    def fetch_a(
        self, strip: Dim, turn: Dim, turns: Dim, first_k: Dim, depth: Dim
    ) -> list[Statement]:
        """This turn's share of the strips of A that will be packed next."""
        if not self.packs_columns or not self.is_distant(self.recipe.a):
            return []
        rows = _PACKED_STRIPS * self.tiles.rows
        row = self.first_strip * self.tiles.rows + (strip // _PACKED_STRIPS + 1) * rows
        share = ceil_divide(depth, _PACKED_STRIPS * turns)
        start = first_k + (strip % _PACKED_STRIPS * turns + turn) * share
        return loop(
            "ahead", share, lambda k: self.lines(self.a(self.batch, row, start + k), rows + 1)
        )

    def fetch_b(self, strip: Dim, column: Dim, first_k: Dim) -> list[Statement]:
        """This turn's share of the next slice of B."""
        if not self.sliced or not self.is_distant(self.recipe.b):
            return []
        share = ceil_divide(self.slice, self.block_strips)
        start, width = first_k + self.slice + strip * share, _TURN * self.tiles.columns
        return loop("ahead", share, lambda k: self.lines(self.b(start + k, column), width))

    def fetch_epilogue(self, row: Dim, column: Dim) -> list[Statement]:
        """What the epilogue will touch under this turn's tiles."""
        recipe = self.recipe
        values = [each for nest in recipe.epilogue for each in (nest.place, nest.value)]
        loads = (x for x in loads_of(recipe.place, *values) if x.index == recipe.place.index)
        streams = [load for load in loads if load.buffer not in recipe.private]

        def each_row(r: Dim) -> list[Statement]:
            n = self.first_column + column
            at = Rewriter({recipe.batch: self.batch, recipe.m: row + r, recipe.n: n})
            return [hint for x in streams for hint in self.lines(at(x), _TURN * self.tiles.columns)]

        return loop("r", self.tiles.rows, each_row) if recipe.epilogue else []

    def finish(self, row: Dim, sums: Dim) -> list[Statement]:
        """The epilogue on one finished row."""
        recipe = self.recipe
        size = recipe.batch.extent * self.rows * self.columns
        place = recipe.place.buffer[recipe.place.index + self.part * size]
        column = Counter("column", 1 << 62)
        nests = [Nest(place, self.sums[sums + column.dim], ()), *recipe.epilogue]
        lanes = lanes_for(self.context, nests)

        def element(n: Dim) -> list[Statement]:
            at: dict[Atom, Dim] = {recipe.batch: self.batch, recipe.m: row, column: n}
            return one_turn(nests, at | {recipe.n: self.first_column + n}, lanes, recipe.private)

        return vector_loop("n", self.width, lanes, element)
