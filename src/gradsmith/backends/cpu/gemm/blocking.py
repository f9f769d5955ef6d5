"""How a contraction is cut to suit the caches and the workers."""

from gradsmith.backends.cpu.gemm.packing import Tiles
from gradsmith.ir import Dim
from gradsmith.ir.dims import ceil_divide, dim_max, dim_min, round_up
from gradsmith.ir.dtypes import itemsize
from gradsmith.lower.kernel import WORKERS

_MOST_SWEEPS = 8


def _evened(blocks: Dim, most: Dim) -> Dim:
    """`blocks` raised to a multiple of the workers, unless it is 1 or that would pass `most`."""
    even = ceil_divide(blocks, WORKERS.dim) * WORKERS.dim
    return dim_max(blocks, dim_min(dim_min(even, most), 2 * blocks - 1))


class Blocking:
    """The sum goes in slices, and each of `matrices` results in `down` by `across` blocks.

    A block is `sweeps` runs of panels, each of which fits in L2 when it is packed. There are
    several only where A is packed or distant, so that one copy serves them all (`keeps_a`).
    The slices depend on the shape alone, and the rest never changes the result.
    """

    def __init__(
        self,
        tiles: Tiles,
        sizes: tuple[Dim, Dim, Dim],
        matrices: Dim,
        parts: Dim,
        packs_a: bool,
        is_distant: bool,
    ) -> None:
        (rows, columns, depth), likely = sizes, tiles.context.hints.size
        self.strips = ceil_divide(rows, tiles.rows)
        self.panels = ceil_divide(columns, tiles.columns)

        budget = tiles.context.target.l2_bytes // 2 // itemsize(tiles.dtype)
        usual = max(min(1024 // itemsize(tiles.dtype), budget // 32), budget // 256)
        self.slice, self.sliced = usual, True
        if isinstance(depth, int) and parts == 1:
            count = 1 if depth <= usual * 5 // 4 else -(-depth // usual)
            self.slice = int(round_up(ceil_divide(depth, count), tiles.grain))
            self.sliced = count > 1
        # A quarter of L2, which the core's other hardware thread may be using too.
        most_panels = max(min(budget // 2 // self.slice, 1024) // tiles.columns, 1)
        runs = likely(self.panels) / most_panels
        self.keeps_a = runs >= 2 if packs_a else is_distant and runs >= 6
        most_rows = budget // (128 if self.keeps_a else 64 if self.sliced else 40)
        widest = most_panels * (_MOST_SWEEPS if self.keeps_a else 1)
        across = dim_max(ceil_divide(self.panels, widest), 1)
        down = dim_max(ceil_divide(self.strips, max(most_rows // tiles.rows, 1)), 1)

        # Every block of rows packs B again, and every block of columns A, if that is packed.
        each, workers = 1 if packs_a and likely(depth) >= 256 else 4, WORKERS.dim
        wanted = ceil_divide(dim_min(each * workers, 8 * workers - 7), dim_max(matrices * parts, 1))
        high, wide = likely(rows), likely(columns)
        is_tall = high >= wide if packs_a else high > 4 * wide
        if packs_a and not is_tall:
            across = dim_max(across, dim_min(ceil_divide(wanted, down), self.panels // 8))
        down = dim_max(down, dim_min(ceil_divide(wanted, across), rows // 128))
        across = dim_max(across, dim_min(ceil_divide(wanted, down), self.panels // 2))
        # The longer axis is cut into a multiple of the workers, so that they finish together.
        self.down = _evened(down, self.strips) if is_tall else down
        self.across = across if is_tall else _evened(across, self.panels)

        self.sweeps: Dim = 1
        if self.keeps_a:
            self.sweeps = dim_max(ceil_divide(self.panels, self.across * most_panels), 1)
        # The most that a task has of each.
        self.task_strips = ceil_divide(self.strips, self.down)
        self.sweep_panels = dim_min(self.panels, most_panels)
        self.slice_depth = dim_min(round_up(depth, tiles.grain), self.slice)
