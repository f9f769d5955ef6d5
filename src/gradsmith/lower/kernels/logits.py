"""A linear layer tiled together with its logsumexp, and with that one's gradients.

Rows go a chunk at a time. The chunk's logits are computed transposed, in blocks of classes, so the
weights are read in place and every reduction runs across whole vectors. Each block keeps its powers
relative to its own peak; once all peaks are known, one factor turns them into gradients, and the
logits are not computed a second time.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gradsmith.ir import Call, Dim, TupleItem
from gradsmith.ir.dims import Symbol, ceil_divide, dim_max, dim_min, round_up
from gradsmith.ir.dtypes import itemsize
from gradsmith.loops.nests import across_lanes, bind, in_lanes, loop, vector_loop, when
from gradsmith.loops.scalars import (
    TRUE,
    Buffer,
    Local,
    Scalar,
    apply,
    guarded,
    nonnegative,
    number,
    select,
)
from gradsmith.loops.statements import Assign, Launch, Let, Pointer, Statement, Store
from gradsmith.lower.kernel import HOST, TASK, Context, Kernel, clamp
from gradsmith.lower.kernels.operands import Operand, addressed, operand
from gradsmith.lower.kernels.tiles import Tiles
from gradsmith.lower.stages import Stages, family
from gradsmith.lower.tensors import Tensor, typical
from gradsmith.ops.nn.linear_logsumexp import linear_logsumexp, linear_logsumexp_backward
from gradsmith.target import Target

_FIRST_ROW, _ROWS = Symbol("$first_row"), Symbol("$rows")
_PARTS = 16  # shares of the classes, each with its own sum for dx; fixed, so that results repeat


class _Sizes:
    def __init__(self, target: Target, dtype: str, rows: Dim, classes: Dim, features: Dim) -> None:
        tiles = Tiles(Context(target, (), {}), dtype)
        unit, wide = math.lcm(tiles.rows, tiles.columns), typical(features) > 256
        # A wider layer has more weights to stream for each chunk, and can afford longer chunks.
        chunk = (384 if wide else 192) if target.hosted else 16
        self.chunk = clamp(round_up(rows, tiles.columns), tiles.columns, round_up(chunk, unit))
        self.block = int(round_up((192 if wide else 96) if target.hosted else 16, tiles.rows))
        self.blocks = ceil_divide(classes, self.block)
        self.parts = clamp(self.blocks, 1, _PARTS if target.hosted else 1)
        self.padded_classes = round_up(classes, tiles.rows)
        self.padded_features = round_up(features, tiles.columns)
        self.across_step = round_up(features, 8) * tiles.columns
        self.down_step = round_up(self.chunk, 8) * tiles.columns
        self.panel_step = (self.block + 1) * tiles.columns  # odd, to spread over the cache's sets
        self.block_size = self.chunk // tiles.columns * self.panel_step
        self.part_size = round_up(self.chunk, tiles.rows) * self.padded_features
        self.temporaries = {
            "across": self.chunk // tiles.columns * self.across_step,
            "down": self.padded_features // tiles.columns * self.down_step,
            "powers": self.blocks * self.block_size,
            "statistics": 2 * (self.blocks + 1) * self.chunk,
            "partial_dx": self.parts * self.part_size,
        }


@family(linear_logsumexp_backward)
@family(linear_logsumexp)
def _logsumexp(call: Call, stages: Stages) -> Tensor | list[Tensor | None]:
    nodes = call.operands()
    (rows, features), classes, dtype = nodes["x"].shape, nodes["weight"].shape[0], nodes["x"].dtype
    sizes = _Sizes(stages.target, dtype, rows, classes, features)
    used = {user.index for user in stages.users[call] if isinstance(user, TupleItem)}
    shapes = [(rows,), (rows, features), (sizes.padded_classes, sizes.padded_features), (classes,)]
    results = [stages.allocate(s, dtype) if n in used | {0} else None for n, s in enumerate(shapes)]
    wanted = {"down": 2 in used, "powers": bool(used - {0}), "partial_dx": 1 in used}
    buffers = [tensor and tensor.buffer for tensor in results] + [
        stages.allocate((size,), dtype).buffer if wanted.get(name, True) else None
        for name, size in sizes.temporaries.items()
    ]
    bias, dy = (None if (x := nodes.get(n)) is None else operand(stages, x) for n in ("bias", "dy"))
    recipe = Logits(
        operand(stages, nodes["x"]), addressed(stages, nodes["weight"]), bias, dy, *buffers
    )  # type: ignore[arg-type]
    stages.add(recipe, filter(None, buffers))
    assert results[0] is not None
    return results[0] if dy is None else results


class Logits(NamedTuple):
    """Results that are None are not computed."""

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
    powers: Buffer | None
    statistics: Buffer  # each block's peaks and sums, then the chunk's peaks and factors
    partial_dx: Buffer | None

    def generate(self, context: Context) -> Kernel:
        return _Generator(self, context).kernel()


def _finite(peak: Scalar) -> Scalar:
    return select(apply("abs", peak).eq(math.inf), 0, peak)


class _Generator:
    def __init__(self, recipe: Logits, context: Context) -> None:
        self.recipe, self.context, self.dtype = recipe, context, recipe.y.dtype
        self.tiles = tiles = Tiles(context, self.dtype)
        (self.all_rows, self.features), self.classes = recipe.x.shape, recipe.weight.shape[0]
        self.sizes = sizes = _Sizes(
            context.target, self.dtype, self.all_rows, self.classes, self.features
        )
        self.first, self.rows = _FIRST_ROW.dim, _ROWS.dim
        self.row_panels = ceil_divide(self.rows, tiles.columns)
        self.budget = context.target.l2_bytes * 3 // 8 // itemsize(self.dtype) // tiles.columns
        self.group = max(self.budget // max(typical(sizes.chunk) * 4, 2 * sizes.block), 1)
        self.weight_step = int(round_up(sizes.block, 8)) * tiles.columns
        self.local = context.workspace("block", self.dtype, sizes.block_size)
        self.packed = context.workspace("weights", self.dtype, self.group * self.weight_step)
        self.by_feature = context.workspace("by_feature", "int64", self.features)
        self.by_row = context.workspace("by_row", "int64", sizes.chunk)
        self.by_class = context.workspace("by_class", "int64", sizes.block)

    def kernel(self) -> Kernel:
        recipe, sizes = self.recipe, self.sizes
        phases = [
            ("pack", self.pack(), 2),
            ("logits", self.logits(), sizes.blocks),
            ("logsumexp", self.combine(), self.row_panels),
        ]
        if recipe.powers:
            phases.append(("gradients", self.gradients(recipe.powers), sizes.parts))
        if recipe.dx and recipe.partial_dx:
            phases.append(
                (
                    "sum_parts",
                    self.sum_parts(recipe.dx, recipe.partial_dx),
                    ceil_divide(self.rows, 32),
                )
            )

        def chunk(index: Dim) -> list[Statement]:
            first = index * sizes.chunk
            body: list[Statement] = [Let(_ROWS, dim_min(self.all_rows - first, sizes.chunk))]
            for name, statements, tasks in phases:
                function = self.context.function(name, statements)
                function = replace(function, params=(*function.params, _FIRST_ROW, _ROWS))
                body.append(
                    Launch(
                        function, tasks, (*self.context.arguments(), first, self.rows), HOST, TRUE
                    )
                )
            return body

        # Even without rows there is one chunk, which zeroes the gradients.
        body = loop("chunk", dim_max(ceil_divide(self.all_rows, sizes.chunk), 1), chunk)
        products = 1 + bool(recipe.dx) + bool(recipe.dweight)
        flops = 2 * products * self.all_rows * self.classes * self.features
        return Kernel("linear_logsumexp", body, flops=flops)

    def pack(self) -> list[Statement]:
        recipe, sizes, tiles, x = self.recipe, self.sizes, self.tiles, self.recipe.x
        across = tiles.pack(
            Pointer(recipe.across),
            sizes.across_step,
            self.features,
            self.rows,
            lambda d, r: x(self.first + r, d),
        )
        down = (
            []
            if recipe.down is None
            else tiles.pack(
                Pointer(recipe.down),
                sizes.down_step,
                self.rows,
                self.features,
                lambda r, d: x(self.first + r, d),
            )
        )
        return when(nonnegative(-TASK.dim), across, down)

    def peaks(self, block: Dim) -> Dim:
        """Where a block's peaks are in `statistics`. Its sums follow, a chunk later."""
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
                [panel * tiles.columns + c for c in columns],
                [panel * self.sizes.panel_step + c for c in columns],
            )

        return in_lanes(tiles.lanes, lanes)

    def locals(self, name: str) -> list[Local]:
        return [
            Local(f"{name}{v}", self.dtype, self.tiles.lanes) for v in range(self.tiles.vectors)
        ]

    def logits(self) -> list[Statement]:
        recipe, sizes, tiles, block = self.recipe, self.sizes, self.tiles, TASK.dim
        into, base = (recipe.powers, block * sizes.block_size) if recipe.powers else (self.local, 0)
        body = tiles.fill_offsets(self.by_feature, self.features, recipe.weight.last_offset)
        first_class, height = block * sizes.block, self.height(body, block)
        group = max(self.budget // max(typical(self.features), 1), 1)
        best, total = self.locals("best"), self.locals("total")

        def exponentiate(rows: list[Dim], places: list[Dim]) -> list[Statement]:
            def logit(c: Dim, place: Dim) -> Scalar:
                product = into[base + place + c * tiles.columns]
                return product if recipe.bias is None else product + recipe.bias(first_class + c)

            def compare(c: Dim) -> list[Statement]:
                # A NaN need not win here: it reaches the sum of powers anyway.
                return [
                    Assign(b, select(logit(c, p) > b, logit(c, p), b))
                    for b, p in zip(best, places, strict=True)
                ]

            def add(c: Dim) -> list[Statement]:
                body: list[Statement] = []
                for power, peak, sum_, place in zip(
                    self.locals("power"), best, total, places, strict=True
                ):
                    body += [
                        Assign(power, apply("exp", logit(c, place) - _finite(peak))),
                        Assign(sum_, sum_ + power),
                    ]
                    body.append(Store(into, base + place + c * tiles.columns, power))
                return body

            at = self.peaks(block)
            return [
                *(Assign(each, number(-math.inf, self.dtype)) for each in best),
                *(Assign(each, number(0, self.dtype)) for each in total),
                *loop("class", height, compare),
                *loop("class", height, add),
                *(
                    Store(recipe.statistics, at + r, each)
                    for r, each in zip(rows, best, strict=True)
                ),
                *(
                    Store(recipe.statistics, at + sizes.chunk + r, each)
                    for r, each in zip(rows, total, strict=True)
                ),
            ]

        def panels(index: Dim) -> list[Statement]:
            first, count = index * group, dim_min(self.row_panels - index * group, group)

            def strip(n: Dim) -> list[Statement]:
                rows = tiles.strip(
                    first_class + n * tiles.rows,
                    self.classes,
                    lambda c: recipe.weight.address(c, 0),
                )
                b = Pointer(recipe.across, first * sizes.across_step)
                c = Pointer(into, base + first * sizes.panel_step + n * tiles.rows * tiles.columns)
                return [
                    tiles.multiply(
                        rows,
                        Pointer(self.by_feature),
                        self.features,
                        b,
                        sizes.across_step,
                        count,
                        c,
                        tiles.columns,
                        c_step=sizes.panel_step,
                    )
                ]

            body = loop("strip", ceil_divide(height, tiles.rows), strip)
            return body + loop("panel", count, lambda p: self.each_vector(first + p, exponentiate))

        return body + loop("group", ceil_divide(self.row_panels, group), panels)

    def combine(self) -> list[Statement]:
        """Each row's logsumexp from its blocks, and the factor that makes powers gradients."""
        recipe, sizes, lanes, statistics = (
            self.recipe,
            self.sizes,
            self.tiles.lanes,
            self.recipe.statistics,
        )
        best, total = (Local(name, self.dtype, lanes) for name in ("best", "total"))
        first, whole = TASK.dim * self.tiles.columns, self.peaks(sizes.blocks)

        def rows(index: Dim) -> list[Statement]:
            r = first + index

            def add(block: Dim) -> list[Statement]:
                at = self.peaks(block) + r
                return [
                    Assign(
                        total,
                        total + apply("exp", statistics[at] - best) * statistics[at + sizes.chunk],
                        whole=True,
                    )
                ]

            body: list[Statement] = [
                Assign(best, number(-math.inf, self.dtype), whole=True),
                Assign(total, number(0, self.dtype), whole=True),
                *loop(
                    "block",
                    sizes.blocks,
                    lambda b: [
                        Assign(best, apply("max", best, statistics[self.peaks(b) + r]), whole=True)
                    ],
                ),
                Assign(best, _finite(best), whole=True),
                *loop("block", sizes.blocks, add),
                Store(recipe.y, self.first + r, apply("log", total) + best),
            ]
            if recipe.dy is not None:
                factor = select(total.eq(0), 0, recipe.dy(self.first + r) / total)
                body += [
                    Store(statistics, whole + r, best),
                    Store(statistics, whole + sizes.chunk + r, factor),
                ]
            return body

        return vector_loop("row", dim_min(self.rows - first, self.tiles.columns), lanes, rows)

    def gradients(self, powers: Buffer) -> list[Statement]:
        recipe, sizes, tiles = self.recipe, self.sizes, self.tiles
        body = tiles.fill_offsets(self.by_row, self.rows, self.place_of)
        body += tiles.fill_offsets(self.by_class, sizes.block, lambda c: c * tiles.columns)
        if (partial := recipe.partial_dx) is not None:
            zero, start = number(0, self.dtype), TASK.dim * sizes.part_size
            body += vector_loop(
                "n", sizes.part_size, tiles.lanes, lambda n: [Store(partial, start + n, zero)]
            )
        first, stop = (sizes.blocks * (TASK.dim + n) // sizes.parts for n in (0, 1))
        return body + loop("block", stop, lambda block: self.block_gradients(powers, block), first)

    def place_of(self, row: Dim) -> Dim:
        """Where a row's value for a block's first class is."""
        return row // self.tiles.columns * self.sizes.panel_step + row % self.tiles.columns

    def block_gradients(self, powers: Buffer, block: Dim) -> list[Statement]:
        recipe, sizes, tiles, statistics = (
            self.recipe,
            self.sizes,
            self.tiles,
            self.recipe.statistics,
        )
        body: list[Statement] = []
        first_class, height, whole = (
            block * sizes.block,
            self.height(body, block),
            self.peaks(sizes.blocks),
        )

        def scale(rows: list[Dim], places: list[Dim]) -> list[Statement]:
            factors = [
                apply("exp", statistics[self.peaks(block) + r] - statistics[whole + r])
                * statistics[whole + sizes.chunk + r]
                for r in rows
            ]

            def each(c: Dim) -> list[Statement]:
                at = [place + c * tiles.columns for place in places]
                return [
                    Store(self.local, n, powers[block * sizes.block_size + n] * f)
                    for n, f in zip(at, self.locals("factor"), strict=True)
                ]

            return [*map(Assign, self.locals("factor"), factors), *loop("class", height, each)]

        def features(index: Dim) -> list[Statement]:
            first = index * self.group * tiles.columns
            width = dim_min(self.features - first, self.group * tiles.columns)
            return self.into_dweight(first_class, height, first, width) + self.into_dx(
                first_class, height, first, width
            )

        body += loop("panel", self.row_panels, lambda panel: self.each_vector(panel, scale))
        body += (
            loop("class", height, lambda c: self.into_dbias(first_class, c)) if recipe.dbias else []
        )
        return body + loop(
            "group", ceil_divide(self.features, self.group * tiles.columns), features
        )

    def into_dbias(self, first_class: Dim, c: Dim) -> list[Statement]:
        dbias, tiles = self.recipe.dbias, self.tiles
        assert dbias is not None
        total = Local("bias_total", self.dtype, tiles.lanes)

        def add(row: Dim) -> list[Statement]:
            return [Assign(total, total + self.local[self.place_of(row) + c * tiles.columns])]

        earlier = guarded(nonnegative(self.first - 1), dbias[first_class + c], 0)
        return [
            Assign(total, number(0, self.dtype)),
            *vector_loop("row", self.rows, tiles.lanes, add),
            Store(dbias, first_class + c, earlier + across_lanes("add", total)),
        ]

    def into_dweight(
        self, first_class: Dim, height: Dim, first: Dim, width: Dim
    ) -> list[Statement]:
        (dweight, down), sizes, tiles = (
            (self.recipe.dweight, self.recipe.down),
            self.sizes,
            self.tiles,
        )
        if dweight is None or down is None:
            return []

        def strip(n: Dim) -> list[Statement]:
            rows = [
                Pointer(self.local, (n * tiles.rows + r) * tiles.columns) for r in range(tiles.rows)
            ]
            b = Pointer(down, first // tiles.columns * sizes.down_step)
            c = Pointer(dweight, (first_class + n * tiles.rows) * sizes.padded_features + first)
            panels = ceil_divide(width, tiles.columns)
            return [
                tiles.multiply(
                    rows,
                    Pointer(self.by_row),
                    self.rows,
                    b,
                    sizes.down_step,
                    panels,
                    c,
                    sizes.padded_features,
                    self.first,
                )
            ]

        return loop("strip", ceil_divide(height, tiles.rows), strip)

    def into_dx(self, first_class: Dim, height: Dim, first: Dim, width: Dim) -> list[Statement]:
        partial, sizes, tiles, packed = (
            self.recipe.partial_dx,
            self.sizes,
            self.tiles,
            Pointer(self.packed),
        )
        if partial is None:
            return []

        def strip(n: Dim) -> list[Statement]:
            rows = tiles.strip(
                n * tiles.rows, self.rows, lambda r: Pointer(self.local, self.place_of(r))
            )
            c = Pointer(
                partial, TASK.dim * sizes.part_size + n * tiles.rows * sizes.padded_features + first
            )
            panels = ceil_divide(width, tiles.columns)
            return [
                tiles.multiply(
                    rows,
                    Pointer(self.by_class),
                    height,
                    packed,
                    self.weight_step,
                    panels,
                    c,
                    sizes.padded_features,
                    1,
                )
            ]

        body = tiles.pack(
            packed,
            self.weight_step,
            height,
            width,
            lambda c, d: self.recipe.weight(first_class + c, first + d),
        )
        return body + loop("strip", ceil_divide(self.rows, tiles.rows), strip)

    def sum_parts(self, dx: Buffer, partial: Buffer) -> list[Statement]:
        sizes, total = self.sizes, Local("dx_total", self.dtype, self.tiles.lanes)

        def row(r: Dim) -> list[Statement]:
            def each(d: Dim) -> list[Statement]:
                at = r * sizes.padded_features + d
                return [
                    Assign(total, number(0, self.dtype), whole=True),
                    *loop(
                        "part",
                        sizes.parts,
                        lambda p: [
                            Assign(total, total + partial[p * sizes.part_size + at], whole=True)
                        ],
                    ),
                    Store(dx, (self.first + r) * self.features + d, total),
                ]

            return vector_loop("d", self.features, self.tiles.lanes, each)

        return loop("row", dim_min(32 * TASK.dim + 32, self.rows), row, 32 * TASK.dim)
