"""A graph over whole tensors, run by all the ranks of a mesh."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from gradsmith.distributed.config import ParallelConfig
from gradsmith.distributed.mpi import Ranks, digest, raised_everywhere
from gradsmith.distributed.sharding.program import Splits, batch_of, shard_routine
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.errors import Error, InvalidValueError, ShapeError, SkippedUpdateError
from gradsmith.ir import Array, Shape
from gradsmith.ir.routine import Routine
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program, as_arguments, sizes_of
from gradsmith.runtime.timings import KernelTime


class MeshProgram(Program):
    """Every rank calls it with the rows of its data index, and gets those rows of the results.

    A call raises on all ranks or on none. `purpose` names it in errors, as in "take a step".
    """

    def __init__(
        self,
        purpose: str,
        routine: Routine,
        options: CompileOptions,
        config: ParallelConfig,
        ranks: Ranks,
        splits: Mapping[str, Splits] | None = None,
    ) -> None:
        self.purpose, self.config, self.world = purpose, config, ranks.world
        self.declared = routine.arguments
        self.batch = batch_of(self.declared) if config.data_parallel > 1 and self.declared else None

        def shard(whole: Routine) -> Routine:
            keeps_logits = options.memory_limit is None
            return shard_routine(whole, splits or {}, config, self.world.rank, keeps_logits)

        super().__init__(routine, replace(options, shard=shard), ranks.host)

    def __call__(self, memory: Memory, *args: Any) -> Any:
        with memory.lock, self.world.failing_together():
            arrays = self._agreed(args)
            frame = self.prepare(memory, arrays)
            step = self.config.model_parallel
            shared = arrays[: len(self.declared)] if step > 1 else []
            votes = self.world.vote(self.purpose, digest([zlib.crc32(x.tobytes()) for x in shared]))
            try:
                for rank, vote in enumerate(votes):
                    if vote != votes[first := rank - rank % step]:
                        raise InvalidValueError(
                            f"ranks {first} and {rank} need the same rows, but their "
                            "arguments differ",
                            hint=f"choose rows by the data index, which is rank // {step}",
                        )
                result = frame.run()
            except SkippedUpdateError:
                raise  # each rank finds its own, and the others hear of it in the next vote
            except Error as error:
                raised_everywhere(error)
                raise
            if self.routine.writes:  # another rank may have skipped some of its updates
                self.world.vote(self.purpose)
            return result

    def _agreed(self, args: Sequence[Any]) -> list[Array]:
        """The local program's arguments, once the ranks have compared their sizes."""
        arrays = as_arguments(self.declared, args)
        sizes = sizes_of(self.declared, [array.shape for array in arrays])
        rows = 0 if self.batch is None else int(sizes[self.batch])
        others = sorted((str(name), size) for name, size in sizes.items() if name != self.batch)
        votes = self.world.vote(self.purpose, rows, digest(others))
        step = self.config.model_parallel
        for rank, (theirs, rest) in enumerate(votes):
            if rest != votes[0][1] or theirs != votes[first := rank - rank % step][0]:
                first = 0 if rest != votes[0][1] else first
                every = self.world.gather_objects({str(name): n for name, n in sizes.items()})
                error = ShapeError(
                    f"rank {first} has the sizes {every[first]}, but rank {rank} has {every[rank]}",
                    hint="only the number of rows may differ, and only between data indices",
                )
                raise raised_everywhere(error)
        if self.batch is None:
            return arrays
        bounds = list(accumulate((count for count, _ in votes[::step]), initial=0))
        place = np.empty((bounds[-1], bounds[self.world.rank // step], 0), np.float32)
        return [*arrays, place, np.array(bounds, np.int64)]

    def scratch_bytes(self, *shapes: Shape) -> int:
        """The size of this rank's arena, if every rank has arguments of `shapes`."""
        if self.batch is not None:
            rows, ranks = sizes_of(self.declared, shapes)[self.batch], self.config.data_parallel
            shapes += ((rows * ranks, 0, 0), (ranks + 1,))
        return super().scratch_bytes(*shapes)

    def profile(self, memory: Memory, *args: Any) -> list[KernelTime]:
        with memory.lock, self.world.failing_together():
            arrays = self._agreed(args)
            self.prepare(memory, arrays)
            self.world.vote(f"profile how to {self.purpose}")
            try:
                return super().profile(memory, *arrays)
            except Error as error:
                raised_everywhere(error)
                raise
