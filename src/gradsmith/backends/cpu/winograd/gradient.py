"""The gradient by the weights: at each position, a product that sums over the tiles.

A task takes one row of four positions, a block of channels and a part of the tiles. The row keeps
its operands within L2, and makes four times the tasks with no more partial results.
"""

from functools import partial

from gradsmith.backends.cpu.gemm.packing import FLOPS_PER_CYCLE, MrBlock, Panels, Sums, Tiles
from gradsmith.backends.cpu.operands import Operand
from gradsmith.backends.cpu.winograd import transforms
from gradsmith.backends.cpu.winograd.transforms import GAP, POSITIONS, SIDE, TAPS, Tiling
from gradsmith.ir import Dim
from gradsmith.ir.dims import ceil_divide, dim_max, dim_min, round_up
from gradsmith.loops.nests import bind, loop, vector_loop
from gradsmith.loops.scalars import Buffer, Scalar, apply, guarded, nonnegative, number, select
from gradsmith.loops.statements import Pointer, Statement, Store
from gradsmith.lower.kernel import TASK, Kernel, KernelContext, KernelSpec

_DEPTH = 64  # tiles that are transformed at a time
_MOST_CHANNELS, _CHANNEL_UNIT = 128, 16  # on each side of a task's block


def channel_blocks(channels: Dim) -> tuple[int, int]:
    """How many blocks there are, and the size of all but the last."""
    size = round_up(ceil_divide(channels, ceil_divide(channels, _MOST_CHANNELS)), _CHANNEL_UNIT)
    return int(ceil_divide(channels, size)), int(dim_min(size, channels))


class GradientSpec(KernelSpec):
    """`output` is (parts, 4, 3, inputs, outputs): the sums, transformed back along one axis."""

    data: Operand
    dy: Operand
    output: Buffer
    parts: Dim

    def generate(self, context: KernelContext) -> Kernel:
        return _Generator(self, context).kernel()


class _Generator:
    def __init__(self, spec: GradientSpec, context: KernelContext) -> None:
        self.spec, self.tiling, self.dtype = spec, Tiling(spec.data), spec.output.dtype
        self.inputs, self.outputs = spec.data.shape[3], spec.dy.shape[3]
        (self.down, self.rows), (self.across, self.columns) = map(
            channel_blocks, (self.inputs, self.outputs)
        )
        self.tiles = tiles = Tiles(context, self.dtype, result=(self.rows, self.columns))
        # An odd number of cache lines, since a column is read down all the tiles.
        self.pixel_row = round_up(self.rows, 2 * GAP) + GAP
        self.sum_row = round_up(self.columns, tiles.nr)
        self.panel_step = tiles.panel_step(_DEPTH)
        self.pixel_step = _DEPTH * self.pixel_row + GAP
        self.packed_step = self.sum_row // tiles.nr * self.panel_step
        self.sum_step = round_up(self.rows, tiles.mr) * self.sum_row
        self.offsets = context.workspace("offsets", "int64", _DEPTH)
        self.pixels = context.workspace("pixels", self.dtype, SIDE * self.pixel_step)
        self.packed = context.workspace("packed", self.dtype, SIDE * self.packed_step)
        self.sums = context.workspace("sums", self.dtype, SIDE * self.sum_step)

    def kernel(self) -> Kernel:
        tiles, parts, count = self.tiles, self.spec.parts, self.tiling.count
        body = tiles.fill_offsets(self.offsets, _DEPTH, lambda k: k * self.pixel_row)
        rest: Dim = TASK.dim
        places = []
        for name, size in (("line", SIDE), ("across", self.across), ("down", self.down)):
            places.append(bind(body, name, rest % size, size))
            rest = rest // size
        self.line, part = places[0], bind(body, "part", rest, parts)
        self.first_column, self.first_row = places[1] * self.columns, places[2] * self.rows
        self.width = _length(self.outputs, self.first_column, self.columns)
        self.height = _length(self.inputs, self.first_row, self.rows)
        start = bind(body, "start", count * part // parts, count + 1)
        length = bind(body, "length", count * (part + 1) // parts - start, count + 1)
        if self.outputs % tiles.nr or self.columns % tiles.nr:  # the columns past the edge
            zero = number(0, self.dtype)
            end = SIDE * self.packed_step
            body += vector_loop("at", end, tiles.lanes, lambda at: [Store(self.packed, at, zero)])
        blocks = dim_max(ceil_divide(length, _DEPTH), 1)
        body += loop("block", blocks, lambda n: self.block(n, start, length))
        body += loop("c", self.height, partial(self.finish, part))
        flops = 2 * POSITIONS * count * self.inputs * self.outputs
        tasks = SIDE * self.across * self.down * parts
        return Kernel("winograd_gradient", body, tasks, flops // FLOPS_PER_CYCLE, flops)

    def block(self, earlier: Dim, start: Dim, length: Dim) -> list[Statement]:
        tiles, body = self.tiles, list[Statement]()
        depth = bind(body, "depth", dim_min(length - earlier * _DEPTH, _DEPTH), _DEPTH + 1)
        first = start + earlier * _DEPTH

        def multiply(j: Dim, block: Dim) -> list[Statement]:
            row = block * tiles.mr
            rows = tiles.mr_block(
                row, self.height, lambda c: Pointer(self.pixels, j * self.pixel_step + c)
            )
            panels = ceil_divide(self.width, tiles.nr)
            a = MrBlock(rows, Pointer(self.offsets), depth)
            b = Panels(Pointer(self.packed, j * self.packed_step), self.panel_step, panels)
            c = Sums(Pointer(self.sums, j * self.sum_step + row * self.sum_row), self.sum_row)
            return tiles.multiply_rows(a, b, c, self.height - row, earlier)

        blocks = ceil_divide(self.height, tiles.mr)
        body += loop("k", depth, lambda k: self.transform(first + k, k))
        return body + loop("j", SIDE, lambda j: loop("rows", blocks, partial(multiply, j)))

    def transform(self, number_: Dim, k: Dim) -> list[Statement]:
        """Both operands of one tile. Down its columns, a line of either transform is `a ± b`."""
        tiling, line, nr, body = self.tiling, self.line, self.tiles.nr, list[Statement]()
        tile = tiling.tile(body, number_)
        one = number(1, self.dtype)

        def is_line(n: int) -> Scalar:
            return nonnegative(line - n) & nonnegative(n - line)

        def of_pixels(c: Dim) -> list[Statement]:
            sign = select(is_line(1), one, -1)
            a, b = (
                [tiling.pixel(tile, i, j, self.first_row + c) for j in range(SIDE)]
                for i in (line, 2 - line // 2)
            )
            values = transforms.pixels(
                [apply("fma", sign, y, x) for x, y in zip(a, b, strict=True)]
            )
            at = k * self.pixel_row + c
            return [Store(self.pixels, j * self.pixel_step + at, x) for j, x in enumerate(values)]

        def of_results(o: Dim) -> list[Statement]:
            def dy(i: Dim, j: int, is_used: Scalar) -> Scalar:
                y, x = tile.y + i, tile.x + j
                exists = nonnegative(tiling.height - 1 - y) & nonnegative(tiling.width - 1 - x)
                return guarded(
                    is_used & exists, self.spec.dy(tile.image, y, x, self.first_column + o), 0
                )

            sign, is_mixed = (
                select(is_line(2), -1, one),
                nonnegative(line - 1) & nonnegative(2 - line),
            )
            pair = [
                apply("fma", sign, dy(1, j, is_mixed), dy(line // 3, j, nonnegative(0)))
                for j in (0, 1)
            ]
            at = o // nr * self.panel_step + k * nr + o % nr
            values = enumerate(transforms.results_adjoint(pair))
            return [Store(self.packed, j * self.packed_step + at, x) for j, x in values]

        body += vector_loop("c", self.height, self.tiles.lanes, of_pixels)
        return body + vector_loop("o", self.width, self.tiles.lanes, of_results)

    def finish(self, part: Dim, c: Dim) -> list[Statement]:
        size = self.inputs * self.outputs
        corner = (part * SIDE + self.line) * TAPS * size + (self.first_row + c) * self.outputs

        def transform(o: Dim) -> list[Statement]:
            sums = [self.sums[j * self.sum_step + c * self.sum_row + o] for j in range(SIDE)]
            at = corner + self.first_column + o
            values = enumerate(transforms.weights_adjoint(sums))
            return [Store(self.spec.output, at + j * size, x) for j, x in values]

        return vector_loop("o", self.width, self.tiles.lanes, transform)


def _length(total: Dim, first: Dim, most: int) -> Dim:
    return most if total % most == 0 else dim_min(total - first, most)
