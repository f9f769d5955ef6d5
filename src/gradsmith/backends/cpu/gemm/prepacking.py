"""Packing the right operand of a product once, for all the steps of a loop."""

from collections.abc import Callable
from dataclasses import replace

from gradsmith.backends.cpu.gemm.kernel import GemmSpec
from gradsmith.backends.cpu.gemm.packing import Tiles
from gradsmith.ir import Dim
from gradsmith.ir.dims import Counter, ceil_divide, dim_min
from gradsmith.ir.dtypes import itemsize
from gradsmith.loops.scalars import Buffer, Rewriter, Scalar
from gradsmith.loops.statements import Pointer
from gradsmith.lower.kernel import TASK, Kernel, KernelContext, KernelSpec
from gradsmith.lower.sizes import nominal
from gradsmith.target import Target

_MOST_BYTES = 8 << 20  # a larger operand comes from memory at every step, which hides its packing
_TASK_PANELS = 4  # so that a task reads whole cache lines of each row


class PackSpec(KernelSpec):
    """All of `b` in panels, for a product of so many `rows`."""

    b: Scalar
    k: Counter
    n: Counter
    rows: int | None
    output: Buffer | None = None

    def generate(self, context: KernelContext) -> Kernel:
        assert self.output is not None
        depth, columns = self.k.extent, self.n.extent
        tiles = Tiles(context, self.output.dtype, result=(self.rows, columns))
        step, share = tiles.whole_panel_step(depth), _TASK_PANELS * tiles.nr
        first = TASK.dim * share

        def read(k: Dim, n: Dim) -> Scalar:
            return Rewriter({self.k: k, self.n: first + n})(self.b)

        into = Pointer(self.output, TASK.dim * _TASK_PANELS * step)
        width = share if columns % share == 0 else dim_min(share, columns - first)
        body = tiles.pack(into, step, depth, width, read)
        return Kernel("pack", body, ceil_divide(columns, share), depth * columns)


def prepacked(
    spec: GemmSpec, target: Target, provide: Callable[[PackSpec, str, Dim], Buffer]
) -> GemmSpec:
    """`spec` on panels that `provide(packing, dtype, elements)` makes, if that is worthwhile."""
    dtype, rows, depth, columns = spec.place.dtype, spec.m.extent, spec.k.extent, spec.n.extent
    tiles = Tiles(KernelContext(target, (), {}), dtype, result=(rows, columns))
    step = tiles.whole_panel_step(depth)
    size = ceil_divide(columns, tiles.nr) * step
    if spec.batch.extent != 1 or nominal(size) * itemsize(dtype) > _MOST_BYTES:
        return spec
    packing = PackSpec(spec.b, spec.k, spec.n, rows if isinstance(rows, int) else None)
    k, n = spec.k.dim, spec.n.dim
    place = n // tiles.nr * step + k * tiles.nr + n % tiles.nr
    return replace(spec, b=provide(packing, dtype, size)[place], prepacked=True)
