"""Products in register tiles: calling the micro-kernel, and the packing that feeds it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from gradsmith.backends.cpu.gemm.micro_kernel import micro_kernel, tile_shape
from gradsmith.backends.cpu.gemm.prefetch import PrefetchQueue
from gradsmith.ir import Dim
from gradsmith.ir.dims import Counter, ceil_divide, dim_min, split_linear, variables_of
from gradsmith.loops.nests import bind, in_lanes, loop, vector_loop, when
from gradsmith.loops.scalars import (
    Buffer,
    Local,
    Rewriter,
    Scalar,
    apply,
    bitcast,
    guarded,
    index_value,
    loads_of,
    nonnegative,
    number,
)
from gradsmith.loops.statements import Assign, CallFunction, Pointer, Statement, Store, Transpose
from gradsmith.lower.kernel import KernelContext

Matrix: TypeAlias = Callable[[Dim, Dim], Scalar]  # the element at a row and a column

FLOPS_PER_CYCLE = 24  # rough: it only says if threads are worth waking
SHUFFLE_LANES = 8  # the most that a plain copy moves: a wider transpose is much more code
_SHORT_TILE = 4  # the fewest rows whose sums hide the latency of a multiply-add
ANYWHERE = Counter("anywhere", 1 << 40).dim  # an index of which nothing is known
_RUN = Counter("block", 1 << 40)


class MrBlock(NamedTuple):
    """MR rows of A. The element (r, k) is `rows[r][offsets[k]]`, for `k` below `depth`."""

    rows: Sequence[Pointer]
    offsets: Pointer
    depth: Dim


class Panels(NamedTuple):
    """A packed B: so many row-major `panels`, `step` apart."""

    start: Pointer
    step: Dim
    panels: Dim


class Sums(NamedTuple):
    """MR rows of C, `row` apart, whose tiles are `step` apart or side by side."""

    start: Pointer
    row: Dim
    step: Dim | None = None


def _indices_in_run(read: Callable[[Dim], Scalar], width: int) -> tuple[list[Dim], Counter]:
    """Where `read` loads from in an aligned run of `width` indices, and the position in the run."""
    lane = Counter("probe", width)
    return [load.index for load in loads_of(read(_RUN.dim * width + lane.dim))], lane


def is_contiguous(read: Callable[[Dim], Scalar], width: int) -> bool:
    """Whether every aligned run of `width` indices of `read` is one run in memory."""
    indices, lane = _indices_in_run(read, width)
    parts = [split_linear(index, lane) for index in indices if lane in variables_of(index)]
    return bool(parts) and all(part is not None and part[0] == 1 for part in parts)


def _shares_a_load(read: Callable[[Dim], Scalar], width: int) -> bool:
    """Whether each such run has an element of its own for all of it, such as a group's scale."""
    indices, lane = _indices_in_run(read, width)
    return any(_RUN in each and lane not in each for each in map(variables_of, indices))


class Tiles:
    """Products `C = A @ B` in tiles of `mr` by `nr`, which live in registers.

    A is never required to be packed: any operand whose address is a row's part plus a column's is
    read in place, convolution windows included. B is packed in panels of `nr`. C is written
    in whole tiles, so it needs room for them; what lies past the real edge is of no use.

    With `paired`, each element of A and B is a word of two bfloat16 terms, made by `words`.
    """

    def __init__(
        self,
        context: KernelContext,
        dtype: str,
        paired: bool = False,
        result: tuple[Dim | None, Dim | None] = (None, None),
    ) -> None:
        self.context, self.dtype, self.paired = context, dtype, paired
        self.lanes = context.lanes(dtype)
        self.k_alignment = max(self.lanes, SHUFFLE_LANES)  # cuts of k here keep vectors whole
        self.mr, self.vectors = tile_shape(context.target, dtype, *result)
        self.nr = self.vectors * self.lanes

    def word_count(self, terms: Dim) -> Dim:
        """The depth of a sum of `terms` products."""
        return ceil_divide(terms, 2 * self.k_alignment) * self.k_alignment if self.paired else terms

    def words(self, read: Callable[[Dim], Scalar], terms: Dim, index: Dim) -> Scalar:
        """Element `index` of an operand whose `terms` values are exact in bfloat16, if paired.

        A term is paired with the one half a sum later, not with its neighbour, so that what lies
        contiguous in memory is still read in whole vectors.
        """
        if not self.paired:
            return read(index)
        low, high = (
            bitcast(guarded(nonnegative(terms - 1 - at), read(at), 0), "int32")
            for at in (index, index + self.word_count(terms))
        )
        return bitcast(apply("shr", low, 16) | high, "float32")

    def by_words(self, read: Matrix, terms: Dim) -> Matrix:
        """`words` for each column of a B that has `terms` rows."""
        return lambda k, n: self.words(lambda term: read(term, n), terms, k)

    def multiply(
        self,
        a: MrBlock,
        b: Panels,
        c: Sums,
        accumulate: Dim = 0,
        queue: PrefetchQueue | None = None,
    ) -> Statement:
        """MR rows of C, which have a tile for each of B's panels.

        The products are added to C where `accumulate` is above zero, and otherwise C is not read.
        """
        key = ("multiply", self.dtype, self.paired, len(a.rows), self.vectors)
        if key not in self.context.shared:
            self.context.shared[key] = micro_kernel(self.context.target, *key[1:])
        steps = (c.row, self.nr if c.step is None else c.step, b.step)
        args = (b.start, a.offsets, c.start, a.depth, b.panels, accumulate, *steps, *a.rows)
        queued = (Pointer(queue.table), queue.count) if queue else (a.offsets, 0)
        return CallFunction(self.context.shared[key], (*args, *queued))

    def multiply_rows(
        self,
        a: MrBlock,
        b: Panels,
        c: Sums,
        height: Dim,
        accumulate: Dim = 0,
        queue: PrefetchQueue | None = None,
    ) -> list[Statement]:
        """`multiply`, with a shorter tile where that covers the `height` rows that count."""
        whole = [self.multiply(a, b, c, accumulate, queue)]
        if self.mr <= _SHORT_TILE:
            return whole
        short = self.multiply(a._replace(rows=a.rows[:_SHORT_TILE]), b, c, accumulate, queue)
        return when(nonnegative(_SHORT_TILE - height), [short], whole)

    def mr_block(self, start: Dim, count: Dim, address: Callable[[Dim], Pointer]) -> list[Pointer]:
        """The rows of A from `start`. Those from `count` on repeat the last, to stay in bounds."""
        return [address(dim_min(start + r, count - 1)) for r in range(self.mr)]

    def copy_mr_block(
        self, into: Pointer, step: Dim, start: Dim, count: Dim, depth: Dim, read: Matrix
    ) -> tuple[list[Statement], list[Pointer]]:
        """`mr_block` for an A that cannot be read in place: a copy whose rows are `step` apart."""

        def copy(r: Dim) -> list[Statement]:
            row, at = dim_min(start + r, count - 1), into.index + r * step
            return vector_loop(
                "k", depth, self.lanes, lambda k: [Store(into.buffer, at + k, read(row, k))]
            )

        rows = [Pointer(into.buffer, into.index + r * step) for r in range(self.mr)]
        return loop("r", self.mr, copy), rows

    def fill_offsets(
        self, table: Buffer, count: Dim, offset: Callable[[Dim], Dim]
    ) -> list[Statement]:
        return loop("entry", count, lambda k: [Store(table, k, index_value(offset(k)))])

    def pack(
        self, into: Pointer, step: Dim, depth: Dim, width: Dim, read: Matrix
    ) -> list[Statement]:
        """Copy `read(k, n)` into panels `step` apart, with zeros past `width`.

        Panels need room for `depth` rounded up to whole vectors.
        """
        along_rows = is_contiguous(lambda n: read(ANYWHERE, n), self.lanes)
        if (
            self.lanes > 1
            and not along_rows
            and is_contiguous(lambda k: read(k, ANYWHERE), self.lanes)
        ):
            return self._pack_transposed(into, step, depth, width, read)
        lanes, columns = self.lanes, self.nr
        row = [Local(f"packed{v}", self.dtype, lanes) for v in range(self.vectors)]

        def copy(k: Dim, panel: Dim, whole: bool) -> list[Statement]:
            body: list[Statement] = []
            for v, local in enumerate(row):
                start = panel * columns + v * lanes
                body += self._fetch(local, lambda n: read(k, n), start, None if whole else width)
            at = into.index + panel * step + k * columns
            return body + self._put(into.buffer, [at + v * lanes for v in range(len(row))], row)

        def each_row(k: Dim) -> list[Statement]:
            body = loop("panel", width // columns, lambda panel: copy(k, panel, True))
            return body + when(nonnegative(width % columns - 1), copy(k, width // columns, False))

        return loop("k", depth, each_row)

    def panel_step(self, depth: Dim) -> Dim:
        """Room for a panel and a spare row: a power of two apart, panels would share cache sets."""
        return (depth + 1) * self.nr

    def whole_panel_step(self, depth: Dim) -> Dim:
        """`panel_step` for panels that hold all `depth` terms of a sum."""
        return self.panel_step(ceil_divide(depth, self.k_alignment) * self.k_alignment)

    def _pack_transposed(
        self, into: Pointer, step: Dim, depth: Dim, width: Dim, read: Matrix
    ) -> list[Statement]:
        # Decoding a quantized weight costs more than moving it, and repays whole vectors.
        is_decoded = len({load.buffer for load in loads_of(read(ANYWHERE, ANYWHERE))}) > 1
        lanes = self.lanes if is_decoded else min(self.lanes, SHUFFLE_LANES)
        per_panel = self.nr // lanes
        square = tuple(Local(f"square{n}", self.dtype, lanes) for n in range(lanes))

        def band(number_: Dim) -> list[Statement]:
            body: list[Statement] = []
            # Columns past the edge repeat the last, which costs less than masking them.
            columns = [
                bind(body, f"column{n}", dim_min(number_ * lanes + n, width - 1), width)
                for n in range(lanes)
            ]
            at = into.index + number_ // per_panel * step + number_ % per_panel * lanes

            def block(index: Dim, limit: Dim | None) -> list[Statement]:
                loads = [
                    each
                    for local, n in zip(square, columns, strict=True)
                    for each in self._fetch(local, lambda k, n=n: read(k, n), index * lanes, limit)  # type: ignore[misc]
                ]
                places = [at + (index * lanes + k) * self.nr for k in range(lanes)]
                return [*loads, Transpose(square), *self._put(into.buffer, places, square)]

            body += loop("block", depth // lanes, lambda index: block(index, None))
            return body + when(nonnegative(depth % lanes - 1), block(depth // lanes, depth))

        return loop("band", ceil_divide(width, self.nr) * per_panel, band)

    def _fetch(
        self, local: Local, read: Callable[[Dim], Scalar], start: Dim, limit: Dim | None
    ) -> list[Statement]:
        """Set `local` to `read` from `start` on, and to zero from `limit` on."""

        def load(lane: Dim) -> list[Statement]:
            return [Assign(local, read(start + lane))]

        if limit is None:
            return in_lanes(local.lanes, load)
        some = when(nonnegative(limit - start - 1), in_lanes(local.lanes, load, limit - start))
        return [Assign(local, number(0, self.dtype)), *some]

    def _put(self, into: Buffer, places: Sequence[Dim], values: Sequence[Local]) -> list[Statement]:
        pairs = list(zip(places, values, strict=True))
        return in_lanes(
            values[0].lanes, lambda lane: [Store(into, at + lane, v) for at, v in pairs]
        )

    def pack_mr_blocks(
        self,
        into: Pointer,
        step: Dim,
        mr_blocks: int,
        start: Dim,
        count: Dim,
        depth: Dim,
        read: Matrix,
    ) -> list[Statement]:
        """Copy MR blocks of an A whose columns are contiguous, `step` apart and column by column.

        Read in place, each of its columns would take a cache line, often all in one set. Whole
        vectors are stored, so a block needs room for one more after its last column.
        """
        lanes, within = min(self.lanes, SHUFFLE_LANES), Counter("within", self.mr)
        pieces = [(s, offset) for s in range(mr_blocks) for offset in range(0, self.mr, lanes)]
        values = [Local(f"mr_block{n}", self.dtype, lanes) for n in range(len(pieces))]
        # No mask covers such a load, so it must be skipped past the last row.
        needs_branch = _shares_a_load(lambda m: read(m, ANYWHERE), self.mr)

        def fetch(k: Dim, local: Local, mr_block: int, offset: int) -> list[Statement]:
            first = start + mr_block * self.mr
            value = read(first + within.dim, k)

            def load(lane: Dim) -> list[Statement]:
                return [Assign(local, Rewriter({within: offset + lane})(value), whole=True)]

            active = dim_min(count - first, self.mr) - offset
            masked = in_lanes(lanes, load, active)
            if not needs_branch:
                return masked
            return [Assign(local, number(0, self.dtype)), *when(nonnegative(active - 1), masked)]

        def column(k: Dim) -> list[Statement]:
            body = [s for v, at in zip(values, pieces, strict=True) for s in fetch(k, v, *at)]
            places = [into.index + s * step + k * self.mr + offset for s, offset in pieces]
            return body + self._put(into.buffer, places, values)

        return loop("k", depth, column)
