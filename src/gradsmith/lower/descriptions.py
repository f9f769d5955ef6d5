"""What a profile says of each kernel, besides its time."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gradsmith.ir import Dim, Expr
from gradsmith.ir.dims import Bounded
from gradsmith.loops.scalars import Buffer
from gradsmith.lower.kernel import Kernel
from gradsmith.lower.nests.nest import Nest
from gradsmith.lower.nests.stages import Stage, Stages


class KernelInfo(NamedTuple):
    name: str
    layers: tuple[str, ...]
    flops: Dim
    nbytes: Dim
    kind: str  # the op of the user's that it starts with
    phase: str
    tasks: Dim  # 0 if it launches work of its own
    spare_cycles: Dim  # negative where it is too small to share out
    defines: Bounded | None


class Describer(NamedTuple):
    stages: Stages
    backward: Collection[Expr]  # the nodes after the forward passes, the updates among them
    state: Collection[Buffer]
    parallel_cycles: int

    def __call__(
        self, kernel: Kernel, buffers: Sequence[Buffer], members: Sequence[Stage]
    ) -> KernelInfo:
        first, origins = members[0], [stage.source.origin for stage in members]
        layers = dict.fromkeys(o.layer or o.name for o in origins if o.layer or o.name)
        kind = origins[0].kind or kernel.name
        phase = "backward" if first.source in self.backward else "forward"
        writes = (buffer in self.state for stage in members for buffer in stage.writes)
        if phase == "backward" and isinstance(first.work, Nest) and any(writes):
            kind, phase = "optimizer", "update"
        tasks, spare = kernel.tasks or 0, kernel.cycles - self.parallel_cycles
        nbytes = sum(map(self.stages.nbytes, buffers))
        count = next(filter(None, map(self.stages.counts.get, first.writes)), None)
        return KernelInfo(
            kernel.name, tuple(layers), kernel.flops, nbytes, kind, phase, tasks, spare, count
        )
