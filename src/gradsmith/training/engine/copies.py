"""An engine as plain data, from which copies and pickles are made."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from gradsmith.distributed.config import ParallelConfig
from gradsmith.ir import Array
from gradsmith.ir.routine import Routine
from gradsmith.target import Target
from gradsmith.training.engine.engine import Engine
from gradsmith.training.engine.mesh import MeshEngine, make_engine
from gradsmith.training.step.routines import Step


@dataclass(frozen=True)
class EngineCopy:
    """It holds no native code: the engine made from it compiles, or reads the cache, when used."""

    step: Step
    target: Target
    memory_limit: int | None
    mesh: ParallelConfig | None
    arrays: Mapping[str, Array]  # all but the weights that are not set

    @staticmethod
    def of(engine: Engine) -> EngineCopy:
        mesh = engine.config if isinstance(engine, MeshEngine) else None
        with engine.lock:
            arrays = {n: engine.read(n) for n in engine.entries if n not in engine.unset}
        return EngineCopy(engine.step, engine.target, engine.memory_limit, mesh, arrays)

    def without_code(self) -> EngineCopy:
        """With every routine built, since the loss that builds one may be a lambda."""
        evaluate = partial(_built, self.step.evaluate())
        return replace(self, step=self.step._replace(evaluate=evaluate))

    def engine(self) -> Engine:
        engine = make_engine(self.step, self.target, self.memory_limit, self.mesh)
        engine.write(self.arrays)
        return engine


def _built(routine: Routine) -> Routine:
    return routine
