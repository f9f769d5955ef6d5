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
    parallel_cycles: int  # below this, waking other threads costs more than it saves
