"""The register-tile micro-kernel that every contraction shares, and the packing that feeds it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from gradsmith.ir import Dim
from gradsmith.ir.dims import (
    Counter,
    Symbol,
    ceil_divide,
    dim_max,
    dim_min,
    split_linear,
    variables_of,
)
from gradsmith.loops.nests import bind, in_lanes, loop, vector_loop, when
from gradsmith.loops.scalars import (
    Buffer,
    Local,
    Rewriter,
    Scalar,
    apply,
    as_index,
    bitcast,
    guarded,
    index_value,
    loads_of,
    nonnegative,
    number,
)
from gradsmith.loops.statements import (
    Assign,
    Call,
    LoopFunction,
    Pointer,
    Prefetch,
    Statement,
    Store,
    Transpose,
)
from gradsmith.lower.kernel import Context

Matrix: TypeAlias = Callable[[Dim, Dim], Scalar]  # the element at a row and a column

_UNROLL = 4


class Strip(NamedTuple):
    """Rows of A. The element (r, k) is `rows[r][offsets[k]]`, for `k` below `depth`."""

    rows: Sequence[Pointer]
    offsets: Pointer
    depth: Dim


class Panels(NamedTuple):
    """A packed B: so many row-major `panels`, `step` apart."""

    start: Pointer
    step: Dim
    panels: Dim


class Sums(NamedTuple):
    """A strip of C, whose rows are `row` apart and whose tiles are `step` apart or side by side."""

    start: Pointer
    row: Dim
    step: Dim | None = None


def is_contiguous(read: Callable[[Dim], Scalar], width: int) -> bool:
    """Whether every aligned run of `width` indices of `read` is one run in memory."""
    block, lane = Counter("block", 1 << 40), Counter("probe", width)
    loads = loads_of(read(block.dim * width + lane.dim))
    parts = [split_linear(load.index, lane) for load in loads if lane in variables_of(load.index)]
    return bool(parts) and all(part is not None and part[0] == 1 for part in parts)


class Tiles:
    """Products `C = A @ B` in tiles of `rows` by `columns`, which live in registers.

    A is never required to be packed: any operand whose address is a row's part plus a column's is
    read in place, convolution windows included. B is packed in panels of `columns`. C is written
    in whole tiles, so it needs room for them; what lies past the real edge is of no use.

    With `paired`, each element of A and B is a word of two bfloat16 terms, made by `words`.
    """

    def __init__(self, context: Context, dtype: str, paired: bool = False) -> None:
        self.context, self.dtype, self.paired = context, dtype, paired
        self.lanes = context.lanes(dtype)
        self.grain = max(self.lanes, 8)  # a sum that is cut at its multiples keeps vectors whole
        target = context.target
        # The tile, one row of B and one element of A fill the registers.
        if self.lanes == 1:
            self.rows, self.vectors = 4, 4
        elif target.registers >= 32:
            self.rows, self.vectors = (6, 4) if target.vector_bytes == 64 else (5, 4)
        else:
            self.rows, self.vectors = (6, 2) if dtype in target.fma else (4, 2)
        self.columns = self.vectors * self.lanes

    def word_count(self, terms: Dim) -> Dim:
        """The depth of a sum of `terms` products."""
        return ceil_divide(terms, 2 * self.grain) * self.grain if self.paired else terms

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

    def multiply(
        self,
        a: Strip,
        b: Panels,
        c: Sums,
        accumulate: Dim = 0,
        ahead: tuple[Pointer, Dim] | None = None,
    ) -> Statement:
        """One strip of C, which has a tile for each of B's panels.

        The products are added to C where `accumulate` is above zero, and otherwise C is not read.
        `ahead` is the start and the length of memory to prefetch, evenly, while they are computed.
        """
        stream: tuple[Pointer | Dim, ...] = ()
        if ahead is not None and self.lanes > 1:
            stream = ahead[0], ceil_divide(ahead[1], dim_max(b.panels * (a.depth // _UNROLL), 1))
        key = ("multiply", self.dtype, self.paired, bool(stream))
        if key not in self.context.shared:
            self.context.shared[key] = self._micro_kernel(bool(stream))
        steps = (c.row, self.columns if c.step is None else c.step, b.step)
        args = (b.start, a.offsets, c.start, a.depth, b.panels, accumulate, *steps, *a.rows)
        return Call(self.context.shared[key], (*args, *stream))

    def _micro_kernel(self, streams: bool) -> LoopFunction:
        dtype, lanes, step_op = self.dtype, self.lanes, "dot_bfloat16" if self.paired else "fma"
        b, c, offsets = Buffer("b", dtype), Buffer("c", dtype), Buffer("offsets", "int64")
        rows = [Buffer(f"row{r}", dtype) for r in range(self.rows)]
        sizes = [Symbol(n) for n in ("depth", "panels", "accumulate", "c_row", "c_step", "b_step")]
        depth, panels, accumulate, c_row, c_step, b_step = (size.dim for size in sizes)
        ahead, pace = Buffer("ahead", dtype), Symbol("pace")
        cells = [(r, v) for r in range(self.rows) for v in range(self.vectors)]
        sums = {cell: Local(f"sum{cell[0]}_{cell[1]}", dtype, lanes) for cell in cells}

        def tile(panel: Dim, lane: Dim) -> list[Statement]:
            def step(k: Dim) -> list[Statement]:
                at, column = panel * b_step + k * self.columns + lane, as_index(offsets[k])
                return [
                    Assign(total, apply(step_op, rows[r][column], b[at + v * lanes], total))
                    for (r, v), total in sums.items()
                ]

            def steps(group: Dim) -> list[Statement]:
                hint = Prefetch(Pointer(ahead, (panel * (depth // unroll) + group) * pace.dim))
                products = (each for u in range(unroll) for each in step(group * unroll + u))
                return [*[hint] * streams, *products]

            unroll = _UNROLL if lanes > 1 else 1
            corner = panel * c_step
            places = {(r, v): c[corner + r * c_row + v * lanes + lane] for r, v in cells}
            lines = range(0, self.columns, 16) if lanes > 1 else ()
            add = [Assign(sums[cell], sums[cell] + places[cell]) for cell in cells]
            return [
                *(
                    Prefetch(Pointer(c, corner + r * c_row + n))
                    for r in range(self.rows)
                    for n in lines
                ),
                *(Assign(total, number(0, dtype)) for total in sums.values()),
                *loop("group", depth // unroll, steps),
                *loop("k", depth, step, depth // unroll * unroll),
                *when(nonnegative(accumulate - 1), add),
                *(Store(c, places[cell].index, sums[cell]) for cell in cells),
            ]

        body = loop("panel", panels, lambda panel: in_lanes(lanes, partial(tile, panel)))
        params = (b, offsets, c, *sizes, *rows, *(ahead, pace) * streams)
        return LoopFunction(f"multiply_{dtype}", params, body)

    def strip(self, start: Dim, count: Dim, address: Callable[[Dim], Pointer]) -> list[Pointer]:
        """The rows of A from `start`. Those from `count` on repeat the last, to stay in bounds."""
        return [address(dim_min(start + r, count - 1)) for r in range(self.rows)]

    def copy_strip(
        self, into: Pointer, step: Dim, start: Dim, count: Dim, depth: Dim, read: Matrix
    ) -> tuple[list[Statement], list[Pointer]]:
        """`strip` for an A that cannot be read in place: a copy whose rows are `step` apart."""

        def copy(r: Dim) -> list[Statement]:
            row, at = dim_min(start + r, count - 1), into.index + r * step
            return vector_loop(
                "k", depth, self.lanes, lambda k: [Store(into.buffer, at + k, read(row, k))]
            )

        rows = [Pointer(into.buffer, into.index + r * step) for r in range(self.rows)]
        return loop("r", self.rows, copy), rows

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
        anywhere = Counter("anywhere", 1 << 40).dim
        along_rows = is_contiguous(lambda n: read(anywhere, n), self.lanes)
        if (
            self.lanes > 1
            and not along_rows
            and is_contiguous(lambda k: read(k, anywhere), self.lanes)
        ):
            return self._pack_transposed(into, step, depth, width, read)
        lanes, columns = self.lanes, self.columns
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

    def _pack_transposed(
        self, into: Pointer, step: Dim, depth: Dim, width: Dim, read: Matrix
    ) -> list[Statement]:
        lanes = min(self.lanes, 8)
        per_panel = self.columns // lanes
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
                places = [at + (index * lanes + k) * self.columns for k in range(lanes)]
                return [*loads, Transpose(square), *self._put(into.buffer, places, square)]

            body += loop("block", depth // lanes, lambda index: block(index, None))
            return body + when(nonnegative(depth % lanes - 1), block(depth // lanes, depth))

        return loop("band", ceil_divide(width, self.columns) * per_panel, band)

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

    def pack_strips(
        self,
        into: Pointer,
        step: Dim,
        strips: int,
        start: Dim,
        count: Dim,
        depth: Dim,
        read: Matrix,
    ) -> list[Statement]:
        """Copy strips of an A whose columns are contiguous, `step` apart and column by column.

        Read in place, each of its columns would take a cache line, often all in one set. Whole
        vectors are stored, so a strip needs room for one more after its last column.
        """
        lanes, within = min(self.lanes, 8), Counter("within", self.rows)
        pieces = [(s, offset) for s in range(strips) for offset in range(0, self.rows, lanes)]
        values = [Local(f"strip{n}", self.dtype, lanes) for n in range(len(pieces))]

        def column(k: Dim) -> list[Statement]:
            body: list[Statement] = []
            for (strip, offset), local in zip(pieces, values, strict=True):
                first = start + strip * self.rows
                value = read(first + within.dim, k)

                def load(
                    lane: Dim, local: Local = local, value: Scalar = value, offset: int = offset
                ) -> list[Statement]:
                    return [Assign(local, Rewriter({within: offset + lane})(value), whole=True)]

                body += in_lanes(lanes, load, dim_min(count - first, self.rows) - offset)
            places = [into.index + s * step + k * self.rows + offset for s, offset in pieces]
            return body + self._put(into.buffer, places, values)

        return loop("k", depth, column)
