"""What a profile says of each kernel, besides its time."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gradsmith.ir import Dim, Expr, postorder
from gradsmith.ir.dims import Bounded
from gradsmith.ir.routine import Routine
from gradsmith.loops.scalars import Buffer
from gradsmith.lower.kernel import Kernel
from gradsmith.lower.stage import Stage, Stages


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


class Phases(NamedTuple):
    backward: Collection[Expr] = ()  # the backward passes, and all after the last forward one
    updating: Collection[Expr] = ()  # where a kernel that writes state is an optimizer's


def phases_of(routine: Routine) -> Phases:
    """A step may go forward again after an update, as a GAN's does, so order alone cannot tell."""
    if not routine.forward:
        return Phases()
    order, forward = postorder(routine.values.args), set(postorder(routine.forward))
    backward = {node for node in order if node.origin.backward or node not in forward}
    later = set(backward)
    for node in order:
        if not (node.origin.layer or later.isdisjoint(node.args)):
            later.add(node)
    return Phases(backward, later)


class Describer(NamedTuple):
    stages: Stages
    phases: Phases
    state: Collection[Buffer]
    parallel_cycles: int

    def __call__(
        self, kernel: Kernel, buffers: Sequence[Buffer], members: Sequence[Stage]
    ) -> KernelInfo:
        first, origins = members[0], [stage.source.origin for stage in members]
        layers = dict.fromkeys(o.layer or o.name for o in origins if o.layer or o.name)
        kind = origins[0].kind or kernel.name
        phase = "backward" if first.source in self.phases.backward else "forward"
        writes = (buffer in self.state for stage in members for buffer in stage.writes)
        if first.source in self.phases.updating and first.is_nest and any(writes):
            kind, phase = "optimizer", "update"
        tasks, spare = kernel.tasks or 0, kernel.cycles - self.parallel_cycles
        nbytes = sum(map(self.stages.nbytes, buffers))
        count = next(filter(None, map(self.stages.counts.get, first.writes)), None)
        return KernelInfo(
            kernel.name, tuple(layers), kernel.flops, nbytes, kind, phase, tasks, spare, count
        )
