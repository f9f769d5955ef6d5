"""The one loop that every product runs in, and the tile of sums that it keeps in registers."""

from functools import partial

from gradsmith.backends.cpu.gemm.prefetch import LINE_BYTES, entry_bytes
from gradsmith.ir import Dim
from gradsmith.ir.dims import Atom, Symbol, dim_max, round_up
from gradsmith.ir.dtypes import itemsize
from gradsmith.loops.nests import in_lanes, loop, when
from gradsmith.loops.scalars import (
    Buffer,
    Local,
    apply,
    as_index,
    index_value,
    nonnegative,
    number,
    select,
)
from gradsmith.loops.statements import (
    Assign,
    LoopFunction,
    Pointer,
    Prefetch,
    Statement,
    Store,
    View,
)
from gradsmith.target import Target

_UNROLL = 4  # steps of k that share one branch and one look at the prefetch queue
_B_AHEAD = 1024  # bytes: far enough to hide L2's latency, near enough to be in L1 still
_STREAMED_LINES = 2  # in a step of k: the processor's own prefetching keeps up with no more


def _choices(target: Target, dtype: str) -> dict[tuple[int, int], float]:
    """MR, and NR in vectors, each with its rough speed on whole tiles, relative to the best.

    A tile, one row of B and one element of A must fit the vector registers, and a pointer for each
    row the general ones. Narrower tiles load more for each product.
    """
    if target.lanes(itemsize(dtype)) == 1:
        return {(4, 4): 1}
    if target.registers < 16:
        return {(2, 2): 1}
    if target.registers < 32:  # without FMA, each product takes a register too
        return {(6, 2): 1, (4, 3): 0.93, (8, 1): 0.6} if dtype in target.fma else {(4, 2): 1}
    if target.vector_bytes < 64:
        return {(5, 4): 1}
    return {(6, 4): 1, (8, 3): 0.97, (8, 2): 0.88, (8, 1): 0.55}


def tile_shape(
    target: Target, dtype: str, rows: Dim | None, columns: Dim | None
) -> tuple[int, int]:
    """The rows and vectors of the tile that covers a result soonest, by its known sizes."""
    speeds, lanes = _choices(target, dtype), target.lanes(itemsize(dtype))

    def time(shape: tuple[int, int]) -> float:
        time = 1 / speeds[shape]
        for size, unit in ((rows, shape[0]), (columns, shape[1] * lanes)):
            if isinstance(size, int) and size > 0:
                time *= int(round_up(size, unit)) / size
        return time

    return min(speeds, key=time)


def micro_kernel(target: Target, dtype: str, paired: bool, rows: int, vectors: int) -> LoopFunction:
    """The function behind `Tiles.multiply`. With MR = `rows` and NR = `vectors` vectors, it sets

        c[p * c_step + r * c_row + n] = sum(row_r[offsets[k]] * b[p * b_step + k * NR + n])

    over `k < depth`, in order, for each `p < panels`, `r < MR` and `n < NR`.

    - The sum is added to C if `accumulate` is above zero. Otherwise C's old values are not read.
    - There are no edges: all MR rows and NR columns are read and written, so the caller repeats
      a row of A, pads B and leaves room in C. `depth` and `panels` may be zero.
    - Steps count elements, and no pointer need be aligned to a vector. C overlaps neither A nor B.
    - With `paired`, an element of A or B is two bfloat16 terms, and C is float32.
    - The first `queued` addresses of `queue` are prefetched meanwhile, as far as time allows.
    """
    lanes, line = target.lanes(itemsize(dtype)), LINE_BYTES // itemsize(dtype)
    columns, unroll = vectors * lanes, _UNROLL if lanes > 1 else 1
    b, c, offsets = Buffer("b", dtype), Buffer("c", dtype), Buffer("offsets", "int64")
    a = [Buffer(f"row{r}", dtype) for r in range(rows)]
    sizes = [Symbol(n) for n in ("depth", "panels", "accumulate", "c_row", "c_step", "b_step")]
    depth, panels, accumulate, c_row, c_step, b_step = (size.dim for size in sizes)
    queue, queued = Buffer("queue", "int64"), Symbol("queued")
    begin, issue = _draining(target, queue, queued.dim, panels * (depth // unroll))
    sums = {(r, v): Local(f"sum{r}_{v}", dtype, lanes) for r in range(rows) for v in range(vectors)}
    lines = range(0, columns, line) if lanes > 1 else ()
    step_op = "dot_bfloat16" if paired else "fma"

    def tile(panel: Dim, lane: Dim) -> list[Statement]:
        def step(k: Dim) -> list[Statement]:
            at, column = panel * b_step + k * columns, as_index(offsets[k])
            ahead = [Prefetch(Pointer(b, at + _B_AHEAD // itemsize(dtype) + n)) for n in lines]
            products = [
                Assign(total, apply(step_op, a[r][column], b[at + v * lanes + lane], total))
                for (r, v), total in sums.items()
            ]
            return [*ahead, *products] if len(ahead) > _STREAMED_LINES else [*products]

        def steps(group: Dim) -> list[Statement]:
            # With the branch last, LLVM would sink the products past it and spill their terms.
            return [*issue, *(each for u in range(unroll) for each in step(group * unroll + u))]

        corner = panel * c_step
        places = {(r, v): c[corner + r * c_row + v * lanes + lane] for r, v in sums}
        add = [Assign(total, total + places[cell]) for cell, total in sums.items()]
        fetch = [Prefetch(Pointer(c, corner + r * c_row + n)) for r in range(rows) for n in lines]
        return [
            *when(nonnegative(accumulate - 1), fetch),
            *(Assign(total, number(0, dtype)) for total in sums.values()),
            *loop("group", depth // unroll, steps),
            *loop("k", depth, step, depth // unroll * unroll),
            *when(nonnegative(accumulate - 1), add),
            *(Store(c, places[cell].index, total) for cell, total in sums.items()),
        ]

    body = loop("panel", panels, lambda panel: in_lanes(lanes, partial(tile, panel)))
    params: tuple[Buffer | Atom, ...] = (b, offsets, c, *sizes, *a, queue, queued)
    return LoopFunction(f"multiply_{dtype}", params, begin + body)


def _draining(
    target: Target, queue: Buffer, count: Dim, turns: Dim
) -> tuple[list[Statement], list[Statement]]:
    """What to do at first, and on each of `turns`, to drain a `PrefetchQueue` at an even pace."""
    if target.vector_bytes == 0:
        return [], []
    gap, wait, issued = (Local(name, "int64", 1) for name in ("gap", "wait", "issued"))
    entry, zero = Buffer("entry", "uint8"), number(0, "int64")
    # From zero, `wait` counts down for ever.
    pace = [Assign(gap, index_value(dim_max(turns // count, 1))), Assign(wait, zero + 1)]
    begin = [*(Assign(x, zero) for x in (gap, wait, issued)), *when(nonnegative(count - 1), pace)]
    issue: list[Statement] = [
        View(entry, queue[as_index(issued)]),
        *(Prefetch(Pointer(entry, n)) for n in range(0, entry_bytes(target), LINE_BYTES)),
        Assign(issued, issued + 1),
        Assign(wait, select(issued < index_value(count), gap, zero)),
    ]
    return begin, [Assign(wait, wait - 1), *when(wait.eq(0), issue)]
