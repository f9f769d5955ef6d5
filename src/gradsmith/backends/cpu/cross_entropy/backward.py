"""The gradients that a chunk of logits adds to. See `logits`."""

from __future__ import annotations

from gradsmith.backends.cpu.cross_entropy.forward import Blocks, Buffers
from gradsmith.backends.cpu.gemm.packing import Matrix, Panels, Strip, Sums
from gradsmith.ir import Dim
from gradsmith.ir.dims import ceil_divide, dim_min
from gradsmith.loops.nests import across_lanes, loop, padded_loop, vector_loop, when
from gradsmith.loops.scalars import (
    Buffer,
    Local,
    Scalar,
    apply,
    cast,
    guarded,
    nonnegative,
    number,
)
from gradsmith.loops.statements import Assign, Pointer, Statement, Store
from gradsmith.lower.kernel import TASK, KernelContext

SUMMED_ROWS = 32  # of dx, in a task that adds up its parts


class Gradients(Blocks):
    """The phases that turn a chunk's powers into gradients."""

    def __init__(self, spec: Buffers, context: KernelContext, rounded: bool) -> None:
        super().__init__(spec, context, rounded)
        # A block's slopes as the left operand of the sum over rows, and of that over classes.
        self.over_rows, self.over_classes = (
            context.workspace(name, self.dtype, self.sizes.block_size)
            if self.tiles.paired
            else self.local
            for name in ("row_pairs", "class_pairs")
        )

    def gradients(self, powers: Buffer) -> list[Statement]:
        spec, sizes, tiles = self.spec, self.sizes, self.tiles
        body = tiles.fill_offsets(self.by_row, tiles.word_count(self.rows), self.place_of)
        body += tiles.fill_offsets(self.by_class, sizes.block, lambda c: c * tiles.columns)
        if (partial := spec.partial_dx) is not None:
            zero, start = number(0, self.dtype), TASK.dim * sizes.part_size
            body += vector_loop(
                "n", sizes.part_size, tiles.lanes, lambda n: [Store(partial, start + n, zero)]
            )
        first, stop = (sizes.blocks * (TASK.dim + n) // sizes.parts for n in (0, 1))
        return body + loop("block", stop, lambda block: self.block_gradients(powers, block), first)

    def place_of(self, row: Dim) -> Dim:
        """Where a row's value for a block's first class is."""
        return row // self.tiles.columns * self.sizes.panel_step + row % self.tiles.columns

    def block_gradients(self, powers: Buffer, block: Dim) -> list[Statement]:
        sizes, tiles, statistics = self.sizes, self.tiles, self.spec.statistics
        body: list[Statement] = []
        first_class, height = block * sizes.block, self.height(body, block)
        whole, span = self.peaks(sizes.blocks), self.group * tiles.columns

        def scale(rows: list[Dim], places: list[Dim]) -> list[Statement]:
            factors = [
                apply("exp", statistics[self.peaks(block) + r] - statistics[whole + r])
                * statistics[whole + sizes.chunk + r]
                for r in rows
            ]

            def each(c: Dim) -> list[Statement]:
                at = [place + c * tiles.columns for place in places]
                dtype = "bfloat16" if self.rounded else self.dtype
                return [
                    Store(self.local, n, cast(powers[block * sizes.block_size + n] * f, dtype))
                    for n, f in zip(at, self.locals("factor"), strict=True)
                ]

            return [*map(Assign, self.locals("factor"), factors), *loop("class", height, each)]

        def features(index: Dim) -> list[Statement]:
            part = (first_class, height, index * span, dim_min(self.features - index * span, span))
            following = Pointer(powers, (block + 1) * sizes.block_size)
            return self.into_dweight(*part) + self.into_dx(*part, following)

        body += loop("panel", self.row_panels, lambda panel: self.each_vector(panel, scale))
        if tiles.paired:
            body += self.pair_up(height)
        if self.spec.dbias:
            body += loop("class", height, lambda c: self.into_dbias(first_class, c))
        return body + loop("group", ceil_divide(self.features, span), features)

    def pair_up(self, height: Dim) -> list[Statement]:
        spec, tiles = self.spec, self.tiles

        def slope(r: Dim, c: Dim) -> Scalar:
            return self.local[self.place_of(r) + c * tiles.columns]

        def fill(into: Buffer, rows: Dim, classes: Dim, word: Matrix) -> list[Statement]:
            def each(r: Dim, c: Dim) -> list[Statement]:
                return [Store(into, self.place_of(r) + c * tiles.columns, word(r, c))]

            return padded_loop(
                "row", rows, tiles.lanes, lambda r: loop("class", classes, lambda c: each(r, c))
            )

        def of_rows(k: Dim, c: Dim) -> Scalar:
            return tiles.words(lambda r: slope(r, c), self.rows, k)

        def of_classes(r: Dim, k: Dim) -> Scalar:
            return tiles.words(lambda c: slope(r, c), height, k)

        body: list[Statement] = []
        if spec.dweight:
            body += fill(self.over_rows, tiles.word_count(self.rows), height, of_rows)
        if spec.dx:
            body += fill(self.over_classes, self.rows, tiles.word_count(height), of_classes)
        return body

    def into_dbias(self, first_class: Dim, c: Dim) -> list[Statement]:
        dbias, tiles = self.spec.dbias, self.tiles
        assert dbias is not None
        total = Local("bias_total", self.dtype, tiles.lanes)

        def add(row: Dim) -> list[Statement]:
            return [Assign(total, total + self.local[self.place_of(row) + c * tiles.columns])]

        earlier = guarded(nonnegative(self.first - 1), dbias[first_class + c], 0)
        return [
            Assign(total, number(0, self.dtype)),
            *vector_loop("row", self.rows, tiles.lanes, add),
            Store(dbias, first_class + c, earlier + across_lanes("add", total)),
        ]

    def into_dweight(
        self, first_class: Dim, height: Dim, first: Dim, width: Dim
    ) -> list[Statement]:
        sizes, tiles, dweight, down = self.sizes, self.tiles, self.spec.dweight, self.spec.down
        if dweight is None or down is None:
            return []
        start, row = Pointer(down, first // tiles.columns * sizes.down_step), sizes.padded_features
        b = Panels(start, sizes.down_step, ceil_divide(width, tiles.columns))

        def strip(n: Dim) -> list[Statement]:
            top = n * tiles.rows
            rows = [Pointer(self.over_rows, (top + r) * tiles.columns) for r in range(tiles.rows)]
            a = Strip(rows, Pointer(self.by_row), tiles.word_count(self.rows))
            c = Sums(Pointer(dweight, (first_class + top) * row + first), row)
            below = Pointer(dweight, c.start.index + tiles.rows * row)
            return [
                self.wishes.clear(),
                *self.wishes.add(below, width, tiles.rows, row),
                *when(nonnegative(-first), self.wish_weights(first_class + top, tiles.rows)),
                tiles.multiply(a, b, c, self.first, self.wishes),
            ]

        return loop("strip", ceil_divide(height, tiles.rows), strip)

    def into_dx(
        self, first_class: Dim, height: Dim, first: Dim, width: Dim, following: Pointer
    ) -> list[Statement]:
        """Meanwhile the powers of the next block, at `following`, are fetched."""
        sizes, tiles, partial = self.sizes, self.tiles, self.spec.partial_dx
        if partial is None:
            return []
        depth, row = tiles.word_count(height), sizes.padded_features
        b = Panels(Pointer(self.packed), self.weight_step, ceil_divide(width, tiles.columns))

        def weight(k: Dim, d: Dim) -> Scalar:
            return tiles.words(lambda c: self.spec.weight(first_class + c, first + d), height, k)

        def slopes(r: Dim) -> Pointer:
            return Pointer(self.over_classes, self.place_of(r))

        def strip(n: Dim) -> list[Statement]:
            top = n * tiles.rows
            a = Strip(tiles.strip(top, self.rows, slopes), Pointer(self.by_class), depth)
            c = Sums(Pointer(partial, TASK.dim * sizes.part_size + top * row + first), row)
            share = ceil_divide(sizes.block_size, ceil_divide(sizes.chunk, tiles.rows))
            powers = Pointer(following.buffer, following.index + n * share)
            return [
                self.wishes.clear(),
                *when(nonnegative(-first), self.wishes.add(powers, share)),
                tiles.multiply(a, b, c, 1, self.wishes),
            ]

        pack = tiles.pack(b.start, b.step, depth, width, weight)
        return pack + loop("strip", ceil_divide(self.rows, tiles.rows), strip)

    def sum_parts(self, dx: Buffer, partial: Buffer) -> list[Statement]:
        sizes, total = self.sizes, Local("dx_total", self.dtype, self.tiles.lanes)

        def row(r: Dim) -> list[Statement]:
            def each(d: Dim) -> list[Statement]:
                at = r * sizes.padded_features + d

                def add(part: Dim) -> list[Statement]:
                    return [Assign(total, total + partial[part * sizes.part_size + at], whole=True)]

                return [
                    Assign(total, number(0, self.dtype), whole=True),
                    *loop("part", sizes.parts, add),
                    Store(dx, (self.first + r) * self.features + d, total),
                ]

            return vector_loop("d", self.features, self.tiles.lanes, each)

        first = SUMMED_ROWS * TASK.dim
        return loop("row", dim_min(first + SUMMED_ROWS, self.rows), row, first)
