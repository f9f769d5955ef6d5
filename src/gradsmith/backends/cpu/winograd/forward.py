"""The convolution itself, which is also the gradient by its input.

A task takes a few tiles at a time through both transforms and the 16 products, so that what lies
between them stays in the cache. The weights are transformed and packed once, by a kernel before.
"""

from __future__ import annotations

from functools import partial

from gradsmith.backends.cpu.epilogues import WithEpilogue
from gradsmith.backends.cpu.gemm.packing import FLOPS_PER_CYCLE, MrBlock, Panels, Sums, Tiles
from gradsmith.backends.cpu.operands import Operand
from gradsmith.backends.cpu.rows import lanes_for, one_turn
from gradsmith.backends.cpu.winograd import transforms
from gradsmith.backends.cpu.winograd.transforms import GAP, POSITIONS, SIDE, TAPS, Tile, Tiling
from gradsmith.ir import Dim
from gradsmith.ir.dims import Atom, Counter, ceil_divide, dim_min, round_up
from gradsmith.ir.dtypes import itemsize
from gradsmith.loops.nests import bind, loop, padded_loop, vector_loop
from gradsmith.loops.scalars import Buffer, Load, Scalar, loads_of
from gradsmith.loops.statements import Pointer, Statement, Store
from gradsmith.lower.kernel import TASK, WORKERS, Kernel, KernelContext, KernelSpec, clamp
from gradsmith.lower.nests.nest import Nest
from gradsmith.target import Target

_WEIGHT_ROWS = 32  # input channels that a task of the weights' transform takes
_MOST_COLUMNS = (
    128  # of a task: enough that transforming the pixels again for the next costs little
)
_DISTANT_BLOCKS = 6  # MR blocks of tiles that share one fetch of weights which outgrow L2
_TASKS_PER_WORKER = 8


class PackedWeights:
    """Where the transformed weights lie: for each position, panels of all the input channels."""

    def __init__(self, target: Target, dtype: str, inputs: Dim, outputs: Dim) -> None:
        tiles = Tiles(KernelContext(target, (), {}), dtype, result=(None, outputs))
        self.panels, self.panel_step = int(ceil_divide(outputs, tiles.nr)), tiles.panel_step(inputs)
        self.position_step = self.panels * self.panel_step + GAP
        self.size = int(POSITIONS * self.position_step)


class WeightsSpec(KernelSpec):
    kernel: Operand  # (3, 3, inputs, outputs)
    output: Buffer

    def generate(self, context: KernelContext) -> Kernel:
        (_, _, inputs, outputs), dtype = self.kernel.shape, self.output.dtype
        tiles = Tiles(context, dtype, result=(None, outputs))
        packed = PackedWeights(context.target, dtype, inputs, outputs)
        step, blocks = tiles.panel_step(_WEIGHT_ROWS), ceil_divide(inputs, _WEIGHT_ROWS)
        taps = context.workspace("taps", dtype, TAPS * TAPS * step)
        body: list[Statement] = []
        panel = bind(body, "own_panel", TASK.dim // blocks, packed.panels)
        first = bind(body, "own_block", TASK.dim % blocks, blocks) * _WEIGHT_ROWS
        depth = dim_min(inputs - first, _WEIGHT_ROWS)
        width = dim_min(outputs - panel * tiles.nr, tiles.nr)

        def pack(i: Dim, j: Dim) -> list[Statement]:
            def read(c: Dim, o: Dim) -> Scalar:
                return self.kernel(i, j, first + c, panel * tiles.nr + o)

            return tiles.pack(Pointer(taps, (i * TAPS + j) * step), step, depth, width, read)

        def transform(at: Dim) -> list[Statement]:
            square = [[taps[(i * TAPS + j) * step + at] for j in range(TAPS)] for i in range(TAPS)]
            place = panel * packed.panel_step + first * tiles.nr + at
            values = enumerate(transforms.both_ways(transforms.weights, square))
            return [Store(self.output, n * packed.position_step + place, x) for n, x in values]

        body += loop("tap_y", TAPS, lambda i: loop("tap_x", TAPS, partial(pack, i)))
        body += vector_loop("at", depth * tiles.nr, tiles.lanes, transform)
        return Kernel("winograd_weights", body, packed.panels * blocks, packed.size // 2)


class WinogradSpec(WithEpilogue, KernelSpec):
    """`place`, over `counters`, is the convolution of `data`."""

    data: Operand
    weights: Buffer
    place: Load
    counters: tuple[Counter, ...]  # image, row, column and channel
    epilogue: tuple[Nest, ...] = ()
    private: tuple[Buffer, ...] = ()

    def factors(self) -> set[Buffer]:
        return {self.weights, *(load.buffer for load in loads_of(self.data.value))}

    def finished_over(self) -> tuple[Counter, ...]:
        return self.counters

    def generate(self, context: KernelContext) -> Kernel:
        return _Generator(self, context).kernel()


class _Generator:
    def __init__(self, spec: WinogradSpec, context: KernelContext) -> None:
        self.spec, self.context, self.tiling = spec, context, Tiling(spec.data)
        self.inputs, self.outputs, dtype = (
            spec.data.shape[3],
            spec.counters[3].extent,
            spec.place.dtype,
        )
        self.tiles = tiles = Tiles(context, dtype, result=(None, self.outputs))
        self.packed = packed = PackedWeights(context.target, dtype, self.inputs, self.outputs)
        is_near = packed.size * itemsize(dtype) <= context.target.l2_bytes * 5 // 8
        self.height = tiles.mr * (1 if is_near else _DISTANT_BLOCKS)
        self.across = -(-packed.panels // max(_MOST_COLUMNS // tiles.nr, 1))
        self.panels = -(-packed.panels // self.across)  # of a task, at most
        self.across = -(-packed.panels // self.panels)

        self.pixel_row = round_up(self.inputs, tiles.lanes) + (0 if is_near else tiles.lanes)
        self.sum_row = self.panels * tiles.nr
        self.pixel_step, self.sum_step = (
            self.height * x + GAP for x in (self.pixel_row, self.sum_row)
        )
        self.offsets = context.workspace("offsets", "int64", self.inputs)
        self.pixels = context.workspace("pixels", dtype, POSITIONS * self.pixel_step)
        self.sums = context.workspace("sums", dtype, POSITIONS * self.sum_step)
        self.results = context.workspace("results", dtype, 4 * self.sum_row)

    def kernel(self) -> Kernel:
        tiles, count = self.tiles, self.tiling.count
        blocks = ceil_divide(count, self.height)
        most = ceil_divide(_TASKS_PER_WORKER * WORKERS.dim, self.across)
        shares = clamp(blocks, 1, most)
        body = tiles.fill_offsets(self.offsets, self.inputs, lambda k: k)
        named = bind(body, "shares", shares, 1 << 62)
        band = bind(body, "band", TASK.dim // named, self.across) if self.across > 1 else 0
        share = bind(body, "share", TASK.dim - band * named, 1 << 62)
        self.first_panel = band * self.panels
        self.width = dim_min(self.outputs - self.first_panel * tiles.nr, self.sum_row)
        if self.outputs % self.sum_row == 0:
            self.width = self.sum_row
        start, stop = (blocks * (share + n) // named for n in (0, 1))
        start = bind(body, "start", start, blocks + 1)
        body += loop("block", stop - start, lambda n: self.block((start + n) * self.height))
        flops = 2 * POSITIONS * count * self.inputs * self.outputs
        return Kernel("winograd", body, shares * self.across, flops // FLOPS_PER_CYCLE, flops)

    def block(self, first: Dim) -> list[Statement]:
        tiles, packed, body = self.tiles, self.packed, list[Statement]()
        count = bind(
            body, "count", dim_min(self.tiling.count - first, self.height), self.height + 1
        )
        blocks = 1 if self.height == tiles.mr else ceil_divide(count, tiles.mr)

        def multiply(position: Dim, block: Dim) -> list[Statement]:
            row = block * tiles.mr
            corner = position * self.pixel_step + row * self.pixel_row
            rows = [Pointer(self.pixels, corner + r * self.pixel_row) for r in range(tiles.mr)]
            start = position * packed.position_step + self.first_panel * packed.panel_step
            panels = ceil_divide(self.width, tiles.nr)
            a = MrBlock(rows, Pointer(self.offsets), self.inputs)
            b = Panels(Pointer(self.spec.weights, start), packed.panel_step, panels)
            c = Sums(
                Pointer(self.sums, position * self.sum_step + row * self.sum_row), self.sum_row
            )
            return [tiles.multiply(a, b, c)]

        # The last MR block is filled with copies of the last tile.
        def fetch(row: Dim) -> list[Statement]:
            return self.transform_pixels(first + dim_min(row, count - 1), row)

        return [
            *body,
            *loop("row", blocks * tiles.mr, fetch),
            *loop("position", POSITIONS, lambda p: loop("rows", blocks, partial(multiply, p))),
            *loop("row", count, lambda row: self.finish(first + row, row)),
        ]

    def transform_pixels(self, number_: Dim, row: Dim) -> list[Statement]:
        body: list[Statement] = []
        tile = self.tiling.tile(body, number_)

        def transform(c: Dim) -> list[Statement]:
            square = [[self.tiling.pixel(tile, i, j, c) for j in range(SIDE)] for i in range(SIDE)]
            values = enumerate(transforms.both_ways(transforms.pixels, square))
            at = row * self.pixel_row + c
            return [Store(self.pixels, n * self.pixel_step + at, x) for n, x in values]

        return body + vector_loop("c", self.inputs, self.tiles.lanes, transform)

    def finish(self, number_: Dim, row: Dim) -> list[Statement]:
        body: list[Statement] = []
        tile = self.tiling.tile(body, number_)

        def transform(o: Dim) -> list[Statement]:
            line = [self.sums[n * self.sum_step + row * self.sum_row + o] for n in range(POSITIONS)]
            square = [line[n : n + SIDE] for n in range(0, POSITIONS, SIDE)]
            values = enumerate(transforms.both_ways(transforms.results, square))
            return [Store(self.results, n * self.sum_row + o, x) for n, x in values]

        body += padded_loop("o", self.width, self.tiles.lanes, transform)
        down, across = (
            dim_min(self.tiling.height - tile.y, 2),
            dim_min(self.tiling.width - tile.x, 2),
        )
        return body + loop("i", down, lambda i: loop("j", across, partial(self.store, tile, i)))

    def store(self, tile: Tile, i: Dim, j: Dim) -> list[Statement]:
        """The epilogue on one pixel of the result."""
        spec, column = self.spec, Counter("column", 1 << 62)
        result = self.results[(2 * i + j) * self.sum_row + column.dim]
        nests = [Nest(spec.place, result, ()), *spec.epilogue]
        lanes = lanes_for(self.context, nests, self.width)

        def element(o: Dim) -> list[Statement]:
            at = tile.image, tile.y + i, tile.x + j, self.first_panel * self.tiles.nr + o
            values: dict[Atom, Dim] = dict(zip(spec.counters, at, strict=True))
            return one_turn(nests, values | {column: o}, lanes, spec.private)

        return vector_loop("o", self.width, lanes, element)
