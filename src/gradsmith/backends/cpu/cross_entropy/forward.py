"""A chunk of logits in blocks of classes, and its logsumexp."""

import math
from collections.abc import Callable
from typing import NamedTuple

from gradsmith.backends.cpu.gemm.packing import MrBlock, Panels, Sums, Tiles
from gradsmith.backends.cpu.gemm.prefetch import CounterRange, PrefetchQueue
from gradsmith.backends.cpu.operands import Operand
from gradsmith.ir import Dim
from gradsmith.ir.dims import Symbol, ceil_divide, counts_of, dim_max, dim_min, round_up
from gradsmith.ir.dims.bounds import capped, upper_bound
from gradsmith.ir.dtypes import itemsize
from gradsmith.loops.nests import bind, in_lanes, loop, vector_loop, when
from gradsmith.loops.scalars import Buffer, Local, Scalar, apply, nonnegative, number, select
from gradsmith.loops.statements import Assign, Pointer, Statement, Store
from gradsmith.lower.kernel import TASK, KernelContext, clamp
from gradsmith.lower.sizes import nominal
from gradsmith.target import Target

FIRST_ROW, ROWS = Symbol("$first_row"), Symbol("$rows")
# The gradients' tasks, fixed so that results repeat. Each part of the classes has its own sum for
# dx, so a wide layer has fewer parts, and cuts each into shares of at least `_SHARE` features.
_TASKS, _SHARE, _MOST_SHARES = 16, 512, 4
# Rows of a chunk. A longer one streams the weights less often, but holds more exponentials, so only
# a layer with more than `_WIDE` features gets it. Each is a whole number of most tiles.
_CHUNK, _WIDE_CHUNK, _WIDE = 192, 384, 256
_BLOCK = 192  # classes: more store fewer row maxima, but a block must stay in L2 between its uses
_BARE_METAL_SIZE = 16  # of a chunk and of a block, where memory counts for more than speed
_L2_EIGHTHS = 3  # for the panels in use; the rest is for the block and the weights passing through
# A backward group of panels leaves room for this many of a chunk's depth, and of a block's. Larger
# groups read the block less often, but crowd it out of L2.
_CHUNK_PANELS, _BLOCK_PANELS = 4, 2


def _even_chunks(rows: Dim, most: Dim, nr: int) -> tuple[Dim, Dim]:
    """How many chunks of at `most` panels the rows make, and the panels of each."""
    chunks = dim_max(ceil_divide(rows, most * nr), 1)  # without rows, one zeroes the gradients
    return chunks, dim_max(ceil_divide(rows, chunks * nr), 1)


class ChunkSizes:
    def __init__(self, target: Target, dtype: str, rows: Dim, classes: Dim, features: Dim) -> None:
        tiles = Tiles(KernelContext(target, (), {}), dtype)
        unit, wide = math.lcm(tiles.mr, tiles.nr), nominal(features) > _WIDE
        chunk = (_WIDE_CHUNK if wide else _CHUNK) if target.hosted else _BARE_METAL_SIZE
        most = round_up(chunk, unit) // tiles.nr
        if counts_of([rows]):  # memory is held for the longest chunk, so none exceeds the bound's
            most = _even_chunks(upper_bound(rows), most, tiles.nr)[1]
        self.chunks, panels = _even_chunks(rows, most, tiles.nr)
        self.chunk = capped(panels, most) * tiles.nr
        self.block = int(round_up(_BLOCK if target.hosted else _BARE_METAL_SIZE, tiles.mr))
        self.blocks = ceil_divide(classes, self.block)
        tasks = _TASKS if target.hosted else 1
        known = features if isinstance(features, int) else 0
        self.shares = max(min(known // _SHARE, _MOST_SHARES, tasks), 1)
        self.parts = clamp(self.blocks, 1, tasks // self.shares)
        self.padded_classes = round_up(classes, tiles.mr)
        self.padded_features = round_up(features, tiles.nr)
        self.across_step = round_up(features, tiles.k_alignment) * tiles.nr
        self.down_step = round_up(self.chunk, tiles.k_alignment) * tiles.nr
        self.panel_step = tiles.panel_step(self.block)
        self.block_size = self.chunk // tiles.nr * self.panel_step
        self.part_size = round_up(dim_min(self.chunk, rows), tiles.mr) * self.padded_features
        self.temporaries = {
            "across": self.chunk // tiles.nr * self.across_step,
            "down": self.padded_features // tiles.nr * self.down_step,
            "exponentials": self.blocks * self.block_size,
            "statistics": 2 * (self.blocks + 1) * self.chunk,
            "partial_dx": self.parts * self.part_size,
        }


class Buffers(NamedTuple):
    """The operands, results and temporaries. Results that are None are not computed."""

    x: Operand
    weight: Operand
    bias: Operand | None
    dy: Operand | None
    y: Buffer
    dx: Buffer | None
    dweight: Buffer | None
    dbias: Buffer | None
    across: Buffer  # the chunk of x, packed with its rows as columns
    down: Buffer | None  # the same, packed as it stands
    exponentials: Buffer | None
    statistics: Buffer  # each block's row maxima and sums, then the chunk's maxima and factors
    partial_dx: Buffer | None


def _finite(maximum: Scalar) -> Scalar:
    return select(apply("abs", maximum).eq(math.inf), 0, maximum)


class ForwardPhases:
    """The phases that compute the logsumexp of one chunk of rows."""

    def __init__(self, spec: Buffers, context: KernelContext, rounded: bool) -> None:
        self.spec, self.rounded, self.dtype = spec, rounded, spec.y.dtype
        self.tiles = tiles = Tiles(context, self.dtype, rounded and context.target.dots_bfloat16)
        (self.all_rows, self.features), self.classes = spec.x.shape, spec.weight.shape[0]
        self.sizes = sizes = ChunkSizes(
            context.target, self.dtype, self.all_rows, self.classes, self.features
        )
        self.first, self.rows = FIRST_ROW.dim, ROWS.dim
        self.row_panels = ceil_divide(self.rows, tiles.nr)
        self.budget = context.target.l2_bytes * _L2_EIGHTHS // 8 // itemsize(self.dtype) // tiles.nr
        cost = max(_CHUNK_PANELS * nominal(sizes.chunk), _BLOCK_PANELS * sizes.block)
        self.group = max(self.budget // cost, 1)
        self.weight_step = tiles.whole_panel_step(sizes.block)
        self.depth = tiles.word_count(self.features)
        self.copy_row = round_up(self.depth, tiles.lanes) + tiles.lanes
        # Weights that are rounded, widened or quantized are expanded a block at a time.
        self.copies = not spec.weight.has_plain_rows
        room = self.copies * sizes.block * self.copy_row
        self.copied = context.workspace("packed_a", self.dtype, room)
        self.queue = PrefetchQueue(context)
        self.local = context.workspace("block", self.dtype, sizes.block_size)
        self.packed = context.workspace("weights", self.dtype, self.group * self.weight_step)
        self.by_feature = context.workspace("by_feature", "int64", self.depth)
        self.by_row = context.workspace("by_row", "int64", sizes.chunk)
        self.by_class = context.workspace("by_class", "int64", sizes.block)

    def pack(self) -> list[Statement]:
        spec, sizes, tiles, x = self.spec, self.sizes, self.tiles, self.spec.x
        words = tiles.by_words(lambda d, r: x(self.first + r, d), self.features)
        across = tiles.pack(Pointer(spec.across), sizes.across_step, self.depth, self.rows, words)
        down: list[Statement] = []
        if spec.down is not None:
            words = tiles.by_words(lambda r, d: x(self.first + r, d), self.rows)
            depth = tiles.word_count(self.rows)
            down = tiles.pack(Pointer(spec.down), sizes.down_step, depth, self.features, words)
        return when(nonnegative(-TASK.dim), across, down)

    def maxima(self, block: Dim) -> Dim:
        """Where a block's row maxima are in `statistics`. Its sums follow, a chunk later."""
        return 2 * block * self.sizes.chunk

    def height(self, body: list[Statement], block: Dim) -> Dim:
        size = self.sizes.block
        return bind(body, "height", dim_min(self.classes - block * size, size), size + 1)

    def each_vector(
        self, panel: Dim, body: Callable[[list[Dim], list[Dim]], list[Statement]]
    ) -> list[Statement]:
        """`body(rows, places)` for a panel's vectors: their rows, and their offsets in a block."""
        tiles = self.tiles

        def lanes(lane: Dim) -> list[Statement]:
            columns = [v * tiles.lanes + lane for v in range(tiles.vectors)]
            return body(
                [panel * tiles.nr + c for c in columns],
                [panel * self.sizes.panel_step + c for c in columns],
            )

        return in_lanes(tiles.lanes, lanes)

    def locals(self, name: str) -> list[Local]:
        return [
            Local(f"{name}{v}", self.dtype, self.tiles.lanes) for v in range(self.tiles.vectors)
        ]

    def weight_rows(self, first_class: Dim, n: Dim) -> tuple[list[Statement], list[Pointer]]:
        """The statements that prepare the weights of a block's MR block `n`, and their rows."""
        tiles, weight, start = self.tiles, self.spec.weight, first_class + n * self.tiles.mr
        if not self.copies:
            return [], tiles.mr_block(start, self.classes, lambda c: weight.address(c, 0))

        def word(c: Dim, k: Dim) -> Scalar:
            return tiles.words(lambda d: weight(c, d), self.features, k)

        into = Pointer(self.copied, n * tiles.mr * self.copy_row)
        return tiles.copy_mr_block(into, self.copy_row, start, self.classes, self.depth, word)

    def prefetch_weights(self, start: Dim, first: Dim, width: Dim) -> list[Statement]:
        """Prefetch some features of an MR block's weights, if each class's lie together."""
        c, d = self.spec.weight.counters
        rows, run = CounterRange(c, start, self.tiles.mr), CounterRange(d, first, width)
        return self.queue.add_block(self.spec.weight.value, rows, run)

    def logits(self) -> list[Statement]:
        spec, sizes, tiles, block = self.spec, self.sizes, self.tiles, TASK.dim
        into = spec.exponentials or self.local
        base = block * sizes.block_size if spec.exponentials else 0
        offset = (lambda k: k) if self.copies else spec.weight.last_offset
        body = tiles.fill_offsets(self.by_feature, self.depth, offset)
        first_class, height = block * sizes.block, self.height(body, block)
        group, step = max(self.budget // max(nominal(self.depth), 1), 1), sizes.across_step
        best, total, terms = map(self.locals, ("best", "total", "term"))

        def exponentiate(rows: list[Dim], places: list[Dim]) -> list[Statement]:
            def logit(c: Dim, place: Dim) -> Scalar:
                product = into[base + place + c * tiles.nr]
                return product if spec.bias is None else product + spec.bias(first_class + c)

            def compare(c: Dim) -> list[Statement]:
                # A NaN need not win here: it reaches the sum of exponentials anyway.
                return [
                    Assign(b, select(logit(c, p) > b, logit(c, p), b))
                    for b, p in zip(best, places, strict=True)
                ]

            def add(c: Dim) -> list[Statement]:
                body: list[Statement] = []
                for term, maximum, sum_, place in zip(terms, best, total, places, strict=True):
                    body += [
                        Assign(term, apply("exp", logit(c, place) - _finite(maximum))),
                        Assign(sum_, sum_ + term),
                        Store(into, base + place + c * tiles.nr, term),
                    ]
                return body

            def save(at: Dim, values: list[Local]) -> list[Statement]:
                pairs = zip(rows, values, strict=True)
                return [Store(spec.statistics, at + r, value) for r, value in pairs]

            return [
                *(Assign(each, number(-math.inf, self.dtype)) for each in best),
                *(Assign(each, number(0, self.dtype)) for each in total),
                *loop("class", height, compare),
                *loop("class", height, add),
                *save(self.maxima(block), best),
                *save(self.maxima(block) + sizes.chunk, total),
            ]

        def panels(index: Dim) -> list[Statement]:
            first, count = index * group, dim_min(self.row_panels - index * group, group)

            def mr_block(n: Dim) -> list[Statement]:
                start = first_class + n * tiles.mr
                prepare, rows = self.weight_rows(first_class, n)
                a = MrBlock(rows, Pointer(self.by_feature), self.depth)
                b = Panels(Pointer(spec.across, first * step), step, count)
                corner = base + first * sizes.panel_step + n * tiles.mr * tiles.nr
                c = Sums(Pointer(into, corner), tiles.nr, sizes.panel_step)
                ahead = [self.queue.clear()]
                ahead += self.prefetch_weights(start + tiles.mr, 0, self.features)
                if spec.exponentials:
                    size = tiles.mr * tiles.nr
                    ahead += self.queue.add(
                        Pointer(into, corner + size), size, count, sizes.panel_step
                    )
                once = when(nonnegative(-index), prepare)
                return [*once, *ahead, tiles.multiply(a, b, c, 0, self.queue)]

            body = loop("tile_row", ceil_divide(height, tiles.mr), mr_block)
            return body + loop("panel", count, lambda p: self.each_vector(first + p, exponentiate))

        return body + loop("group", ceil_divide(self.row_panels, group), panels)

    def combine(self) -> list[Statement]:
        """Each row's logsumexp from its blocks, and its factor for the gradients."""
        spec, sizes, lanes = self.spec, self.sizes, self.tiles.lanes
        statistics = spec.statistics
        best, total = (Local(name, self.dtype, lanes) for name in ("best", "total"))
        first, whole = TASK.dim * self.tiles.nr, self.maxima(sizes.blocks)

        def rows(index: Dim) -> list[Statement]:
            r = first + index

            def compare(block: Dim) -> list[Statement]:
                maximum = statistics[self.maxima(block) + r]
                return [Assign(best, apply("max", best, maximum), whole=True)]

            def add(block: Dim) -> list[Statement]:
                at = self.maxima(block) + r
                term = apply("exp", statistics[at] - best) * statistics[at + sizes.chunk]
                return [Assign(total, total + term, whole=True)]

            body: list[Statement] = [
                Assign(best, number(-math.inf, self.dtype), whole=True),
                Assign(total, number(0, self.dtype), whole=True),
                *loop("block", sizes.blocks, compare),
                Assign(best, _finite(best), whole=True),
                *loop("block", sizes.blocks, add),
                Store(spec.y, self.first + r, apply("log", total) + best),
            ]
            if spec.dy is not None:
                factor = select(total.eq(0), 0, spec.dy(self.first + r) / total)
                body += [
                    Store(statistics, whole + r, best),
                    Store(statistics, whole + sizes.chunk + r, factor),
                ]
            return body

        return vector_loop("row", dim_min(self.rows - first, self.tiles.nr), lanes, rows)
