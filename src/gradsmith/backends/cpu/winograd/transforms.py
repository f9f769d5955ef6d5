"""The transforms along one axis, and the tiles of a batch of images."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from gradsmith.backends.cpu.operands import Operand
from gradsmith.ir import Dim
from gradsmith.ir.dims import ceil_divide, dim_max, dim_min
from gradsmith.loops.nests import bind
from gradsmith.loops.scalars import Scalar
from gradsmith.loops.statements import Statement

SIDE, TAPS = 4, 3  # pixels under a tile, and under a window
POSITIONS = SIDE * SIDE
GAP = 16  # elements between positions, which a power of two apart would share cache sets

Line: TypeAlias = Sequence[Scalar]


def pixels(d: Line) -> Line:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]


def weights(g: Line) -> Line:
    ends = g[0] + g[2]
    return g[0], (ends + g[1]) * 0.5, (ends - g[1]) * 0.5, g[2]


def results(m: Line) -> Line:
    return m[0] + (m[1] + m[2]), m[3] + (m[1] - m[2])


def results_adjoint(y: Line) -> Line:
    return y[0], y[0] + y[1], y[0] - y[1], y[1]


def weights_adjoint(u: Line) -> Line:
    middle = (u[1] + u[2]) * 0.5
    return u[0] + middle, (u[1] - u[2]) * 0.5, u[3] + middle


def both_ways(transform: Callable[[Line], Line], square: Sequence[Line]) -> list[Scalar]:
    """`transform` down the columns and then along the rows, as a flat list."""
    columns = [transform(column) for column in zip(*square, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in transform(row)]


class Tile(NamedTuple):
    image: Dim
    y: Dim  # of its first result, and of its first pixel
    x: Dim


class Tiling:
    """The tiles of the results of a convolution of `data`, which has its padding."""

    def __init__(self, data: Operand) -> None:
        self.data = data
        self.images, rows, columns, _ = data.shape
        self.height, self.width = rows - TAPS + 1, columns - TAPS + 1
        self.down, self.across = ceil_divide(self.height, 2), ceil_divide(self.width, 2)
        self.count = self.images * self.down * self.across

    def tile(self, body: list[Statement], number: Dim) -> Tile:
        down, across = dim_max(self.down, 1), dim_max(self.across, 1)
        number = bind(body, "tile", number, self.count)
        row = bind(body, "tile_row", number // across, self.images * self.down)
        image = bind(body, "image", row // down, self.images)
        y = bind(body, "tile_y", row - image * down, self.down)
        return Tile(image, 2 * y, 2 * bind(body, "tile_x", number - row * across, self.across))

    def pixel(self, tile: Tile, i: Dim, j: int, channel: Dim) -> Scalar:
        """Past an odd edge the last pixel repeats. It goes only into results that do not exist."""
        y, x = dim_min(tile.y + i, self.height + 1), dim_min(tile.x + j, self.width + 1)
        return self.data(tile.image, y, x, channel)
