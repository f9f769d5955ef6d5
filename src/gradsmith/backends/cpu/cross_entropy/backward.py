"""The gradients that a chunk of logits adds to."""

from gradsmith.backends.cpu.cross_entropy.forward import Buffers, ForwardPhases
from gradsmith.backends.cpu.gemm.packing import Matrix, MrBlock, Panels, Sums
from gradsmith.ir import Dim
from gradsmith.ir.dims import ceil_divide, dim_min, round_up
from gradsmith.loops.nests import across_lanes, loop, padded_loop, vector_loop, when
from gradsmith.loops.scalars import Buffer, Local, Scalar, apply, cast, guarded, nonnegative, number
from gradsmith.loops.statements import Assign, Pointer, Statement, Store
from gradsmith.lower.kernel import TASK, KernelContext

SUMMED_ROWS = 32  # of dx for a task that adds up its parts: few, so that a chunk has many tasks


class BackwardPhases(ForwardPhases):
    """The phases that turn a chunk's exponentials into gradients."""

    def __init__(self, spec: Buffers, context: KernelContext, rounded: bool) -> None:
        super().__init__(spec, context, rounded)
        # A block's gradients as the left operand of the sum over rows, and of that over classes.
        self.over_rows, self.over_classes = (
            context.workspace(name, self.dtype, self.sizes.block_size)
            if self.tiles.paired
            else self.local
            for name in ("row_pairs", "class_pairs")
        )
        shares, nr = self.sizes.shares, self.tiles.nr
        self.part, self.share = TASK.dim // shares, TASK.dim % shares
        most = round_up(ceil_divide(self.features, shares), nr)
        self.first_feature, self.width = self.share * most, self.features
        if shares > 1:
            self.width = dim_min(self.features - self.first_feature, most)

    def gradients(self, exponentials: Buffer) -> list[Statement]:
        spec, sizes, tiles = self.spec, self.sizes, self.tiles
        body = tiles.fill_offsets(self.by_row, tiles.word_count(self.rows), self.place_of)
        body += tiles.fill_offsets(self.by_class, sizes.block, lambda c: c * tiles.nr)
        if (partial := spec.partial_dx) is not None:
            body += self.clear(partial)
        first, stop = (sizes.blocks * (self.part + n) // sizes.parts for n in (0, 1))
        return body + loop("block", stop, lambda n: self.block_gradients(exponentials, n), first)

    def clear(self, partial: Buffer) -> list[Statement]:
        """Zero the task's features of its part's sum."""
        start, zero = self.part * self.sizes.part_size + self.first_feature, number(0, self.dtype)
        width, lanes = round_up(self.width, self.tiles.nr), self.tiles.lanes

        def row(r: Dim) -> list[Statement]:
            at = start + r * self.sizes.padded_features
            return padded_loop("n", width, lanes, lambda n: [Store(partial, at + n, zero)])

        return loop("row", round_up(self.rows, self.tiles.mr), row)

    def place_of(self, row: Dim) -> Dim:
        """Where a row's value for a block's first class is."""
        return row // self.tiles.nr * self.sizes.panel_step + row % self.tiles.nr

    def block_gradients(self, exponentials: Buffer, block: Dim) -> list[Statement]:
        sizes, tiles, statistics = self.sizes, self.tiles, self.spec.statistics
        body: list[Statement] = []
        first_class, height = block * sizes.block, self.height(body, block)
        base = block * sizes.block_size
        whole, span = self.maxima(sizes.blocks), self.group * tiles.nr

        def scale(rows: list[Dim], places: list[Dim]) -> list[Statement]:
            factors = [
                apply("exp", statistics[self.maxima(block) + r] - statistics[whole + r])
                * statistics[whole + sizes.chunk + r]
                for r in rows
            ]

            def each(c: Dim) -> list[Statement]:
                at = [place + c * tiles.nr for place in places]
                dtype = "bfloat16" if self.rounded else self.dtype
                return [
                    Store(self.local, n, cast(exponentials[base + n] * f, dtype))
                    for n, f in zip(at, self.locals("factor"), strict=True)
                ]

            return [*map(Assign, self.locals("factor"), factors), *loop("class", height, each)]

        def features(index: Dim) -> list[Statement]:
            part = (first_class, height, index * span, dim_min(self.width - index * span, span))
            following = Pointer(exponentials, (block + 1) * sizes.block_size)
            return self.into_dweight(*part) + self.into_dx(*part, following)

        body += loop("panel", self.row_panels, lambda panel: self.each_vector(panel, scale))
        if tiles.paired:
            body += self.pair_up(height)
        if self.spec.dbias:
            sums = loop("class", height, lambda c: self.into_dbias(first_class, c))
            body += when(nonnegative(-self.share), sums)
        return body + loop("group", ceil_divide(self.width, span), features)

    def pair_up(self, height: Dim) -> list[Statement]:
        spec, tiles = self.spec, self.tiles

        def gradient(r: Dim, c: Dim) -> Scalar:
            return self.local[self.place_of(r) + c * tiles.nr]

        def fill(into: Buffer, rows: Dim, classes: Dim, word: Matrix) -> list[Statement]:
            def each(r: Dim, c: Dim) -> list[Statement]:
                return [Store(into, self.place_of(r) + c * tiles.nr, word(r, c))]

            return padded_loop(
                "row", rows, tiles.lanes, lambda r: loop("class", classes, lambda c: each(r, c))
            )

        def of_classes(r: Dim, k: Dim) -> Scalar:
            return tiles.words(lambda c: gradient(r, c), height, k)

        body: list[Statement] = []
        if spec.dweight:
            of_rows = tiles.by_words(gradient, self.rows)
            body += fill(self.over_rows, tiles.word_count(self.rows), height, of_rows)
        if spec.dx:
            body += fill(self.over_classes, self.rows, tiles.word_count(height), of_classes)
        return body

    def into_dbias(self, first_class: Dim, c: Dim) -> list[Statement]:
        dbias, tiles = self.spec.dbias, self.tiles
        assert dbias is not None
        total = Local("bias_total", self.dtype, tiles.lanes)

        def add(row: Dim) -> list[Statement]:
            return [Assign(total, total + self.local[self.place_of(row) + c * tiles.nr])]

        earlier = guarded(nonnegative(self.first - 1), dbias[first_class + c], 0)
        return [
            Assign(total, number(0, self.dtype)),
            *vector_loop("row", self.rows, tiles.lanes, add),
            Store(dbias, first_class + c, earlier + across_lanes("add", total)),
        ]

    def into_dweight(
        self, first_class: Dim, height: Dim, first: Dim, width: Dim
    ) -> list[Statement]:
        """`first` counts from the task's first feature, here and in `into_dx`."""
        sizes, tiles, dweight, down = self.sizes, self.tiles, self.spec.dweight, self.spec.down
        if dweight is None or down is None:
            return []
        column, row = self.first_feature + first, sizes.padded_features
        start = Pointer(down, column // tiles.nr * sizes.down_step)
        b = Panels(start, sizes.down_step, ceil_divide(width, tiles.nr))

        def mr_block(n: Dim) -> list[Statement]:
            top = n * tiles.mr
            rows = [Pointer(self.over_rows, (top + r) * tiles.nr) for r in range(tiles.mr)]
            a = MrBlock(rows, Pointer(self.by_row), tiles.word_count(self.rows))
            c = Sums(Pointer(dweight, (first_class + top) * row + column), row)
            below = Pointer(dweight, c.start.index + tiles.mr * row)
            weights = self.prefetch_weights(first_class + top, self.first_feature, self.width)
            return [
                self.queue.clear(),
                *self.queue.add(below, width, tiles.mr, row),
                *when(nonnegative(-first), weights),
                tiles.multiply(a, b, c, self.first, self.queue),
            ]

        return loop("tile_row", ceil_divide(height, tiles.mr), mr_block)

    def into_dx(
        self, first_class: Dim, height: Dim, first: Dim, width: Dim, following: Pointer
    ) -> list[Statement]:
        """Meanwhile the exponentials of the next block, at `following`, are fetched."""
        sizes, tiles, partial = self.sizes, self.tiles, self.spec.partial_dx
        if partial is None:
            return []
        depth, row = tiles.word_count(height), sizes.padded_features
        column = self.first_feature + first
        b = Panels(Pointer(self.packed), self.weight_step, ceil_divide(width, tiles.nr))
        weight = tiles.by_words(lambda c, d: self.spec.weight(first_class + c, column + d), height)

        def gradient_row(r: Dim) -> Pointer:
            return Pointer(self.over_classes, self.place_of(r))

        def mr_block(n: Dim) -> list[Statement]:
            top = n * tiles.mr
            a = MrBlock(tiles.mr_block(top, self.rows, gradient_row), Pointer(self.by_class), depth)
            c = Sums(Pointer(partial, self.part * sizes.part_size + top * row + column), row)
            share = ceil_divide(sizes.block_size, ceil_divide(sizes.chunk, tiles.mr))
            ahead = Pointer(following.buffer, following.index + n * share)
            return [
                self.queue.clear(),
                *when(nonnegative(-first), self.queue.add(ahead, share)),
                tiles.multiply(a, b, c, 1, self.queue),
            ]

        pack = tiles.pack(b.start, b.step, depth, width, weight)
        return pack + loop("tile_row", ceil_divide(self.rows, tiles.mr), mr_block)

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
