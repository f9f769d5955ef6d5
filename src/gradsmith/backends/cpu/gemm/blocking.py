"""How a contraction is cut to suit the caches and the workers."""

from gradsmith.backends.cpu.gemm.packing import Tiles
from gradsmith.ir import Dim
from gradsmith.ir.dims import ceil_divide, dim_max, dim_min, round_up
from gradsmith.ir.dims.bounds import capped
from gradsmith.ir.dtypes import itemsize
from gradsmith.lower.kernel import WORKERS

_KC_BYTES = 1024  # of each row of an MR block, so that the block takes a small part of L1
_LEAST_NC, _USUAL_NC = 16, 128  # KC shrinks to keep the first, and grows in a large L2
_KC_SLACK = 4  # a sum up to a quarter longer than KC stays whole, which saves a pass over C
_MOST_NC = 1024  # bounds the rows of sums that wait for the epilogue
_MOST_NC_BLOCKS = 8  # of a task: more share one copy of A, but each has partial sums to hold
# The NC blocks that repay keeping A: few if it is packed anyway, more if the copy is extra work.
_TO_KEEP_PACKED_A, _TO_KEEP_DISTANT_A = 2, 6
# MC is half of L2 over one of these. A tall task packs B less often, but for each of its rows it
# may hold a copy of A and partial sums, only partial sums, or nothing.
_ROW_COST_WITH_A, _ROW_COST_WITH_SUMS, _ROW_COST = 128, 64, 40
_TASKS_PER_WORKER = 4  # spare tasks even out the load, but each one packs its operands again
_COSTLY_DEPTH = 256  # a packed A this deep is not packed again for the sake of spare tasks
_LEAST_MC = 128  # the rows that repay packing B for one more task
_FEWEST_MR_BLOCKS = 4  # of a task that is made for an idle worker
_LEAST_PANELS, _LEAST_PANELS_PACKED_A = 2, 8  # the panels that repay reading or packing A again
_TALL = 4  # rows for each column from which to cut rows, where cutting columns packs nothing more


def _evened(blocks: Dim, most: Dim) -> Dim:
    """`blocks` raised to a multiple of the workers, unless it is 1 or that would pass `most`."""
    even = ceil_divide(blocks, WORKERS.dim) * WORKERS.dim
    return dim_max(blocks, dim_min(dim_min(even, most), 2 * blocks - 1))


class Blocking:
    """The sum goes in KC blocks, and each of `matrices` results in `down` by `across` tasks.

    A task has several NC blocks only where A is packed or distant, so that one copy serves them
    all (`keeps_a`). KC depends on the shape alone, and the rest never changes the result.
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
        self.mr_blocks = ceil_divide(rows, tiles.mr)
        self.panels = ceil_divide(columns, tiles.nr)

        half_l2 = tiles.context.target.l2_bytes // 2 // itemsize(tiles.dtype)
        b_room = half_l2 // 2  # the core's other hardware thread may be using L2 too
        kc = max(min(_KC_BYTES // itemsize(tiles.dtype), b_room // _LEAST_NC), b_room // _USUAL_NC)
        self.kc, self.splits_k = kc, True
        if isinstance(depth, int) and parts == 1:
            count = 1 if depth <= kc + kc // _KC_SLACK else -(-depth // kc)
            self.kc = int(round_up(ceil_divide(depth, count), tiles.k_alignment))
            self.splits_k = count > 1
        most_panels = max(min(b_room // self.kc, _MOST_NC) // tiles.nr, 1)
        enough = _TO_KEEP_PACKED_A if packs_a else _TO_KEEP_DISTANT_A
        self.keeps_a = (packs_a or is_distant) and likely(self.panels) / most_panels >= enough
        row_cost = _ROW_COST_WITH_SUMS if self.splits_k else _ROW_COST
        mc = half_l2 // (_ROW_COST_WITH_A if self.keeps_a else row_cost)
        widest = most_panels * (_MOST_NC_BLOCKS if self.keeps_a else 1)
        across = dim_max(ceil_divide(self.panels, widest), 1)
        down = dim_max(ceil_divide(self.mr_blocks, max(mc // tiles.mr, 1)), 1)

        # Every block of rows packs B again, and every block of columns A, if that is packed.
        each = 1 if packs_a and likely(depth) >= _COSTLY_DEPTH else _TASKS_PER_WORKER
        unless_alone = 1 + 2 * _TASKS_PER_WORKER * (WORKERS.dim - 1)  # one worker wants one task
        tasks = dim_min(each * WORKERS.dim, unless_alone)
        wanted = ceil_divide(tasks, dim_max(matrices * parts, 1))
        high, wide = likely(rows), likely(columns)
        is_tall = high >= wide if packs_a else high > _TALL * wide
        if packs_a and not is_tall:
            most = self.panels // _LEAST_PANELS_PACKED_A
            across = dim_max(across, dim_min(ceil_divide(wanted, down), most))
        down = dim_max(down, dim_min(ceil_divide(wanted, across), rows // _LEAST_MC))
        across = dim_max(across, dim_min(ceil_divide(wanted, down), self.panels // _LEAST_PANELS))
        # Where workers would idle, packing again costs nothing.
        spare = ceil_divide(WORKERS.dim, dim_max(matrices * parts, 1))
        most = self.mr_blocks // _FEWEST_MR_BLOCKS
        down = dim_max(down, dim_min(ceil_divide(spare, across), most))
        across = dim_max(across, dim_min(ceil_divide(spare, down), self.panels))
        # The longer axis is cut into a multiple of the workers, so that they finish together.
        self.down = _evened(down, self.mr_blocks) if is_tall else down
        self.across = across if is_tall else _evened(across, self.panels)

        self.nc_blocks: Dim = 1
        if self.keeps_a:
            needed = dim_max(ceil_divide(self.panels, self.across * most_panels), 1)
            self.nc_blocks = capped(needed, _MOST_NC_BLOCKS)
        # The most that a task has of each.
        self.task_mr_blocks = capped(ceil_divide(self.mr_blocks, self.down), max(mc // tiles.mr, 1))
        self.nc_panels = dim_min(self.panels, most_panels)
        self.kc_depth = dim_min(round_up(depth, tiles.k_alignment), self.kc)
