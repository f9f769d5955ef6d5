"""All that lowering knows about the kernels of a kind of machine."""

from collections.abc import Callable
from typing import NamedTuple

from gradsmith.ir import Dim
from gradsmith.loops.scalars import Buffer
from gradsmith.lower.kernel import KernelSpec
from gradsmith.lower.nests.nest import Nest
from gradsmith.lower.nests.stages import Lowerings


class Backend(NamedTuple):
    lowerings: Lowerings
    # The kernel that runs nests for each of some rows: see `schedule.fusion`.
    rows_kernel: Callable[[Dim, tuple[Nest, ...], tuple[Buffer, ...], tuple[Dim, ...]], KernelSpec]
    # A kernel followed by a nest that reads its result, if one kernel can do both.
    with_epilogue: Callable[[KernelSpec, Nest], KernelSpec | None]
    parallel_cycles: int  # below this, waking other threads costs more than it saves
