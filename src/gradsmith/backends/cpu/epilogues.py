"""What the kernels of products share: maps that run on each result while it is in cache."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from gradsmith.ir.dims import Counter, product, split_linear
from gradsmith.loops.indexing import linearize
from gradsmith.loops.scalars import Buffer, Load, loads_of
from gradsmith.lower.nests.nest import Nest, read_in_place, spread


class WithEpilogue(ABC):
    """For a `KernelSpec` that computes `place`, and then the nests of `epilogue` on each element.

    Buffers in its `private` are read by the epilogue alone and are never stored.
    """

    place: Load
    epilogue: tuple[Nest, ...]

    @abstractmethod
    def factors(self) -> set[Buffer]:
        """The buffers that the product reads."""

    @abstractmethod
    def finished_over(self) -> Sequence[Counter] | None:
        """The counters of `place`, the last along the vectors. None if it is a partial sum."""

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.place.buffer, *(each.place.buffer for each in self.epilogue))

    def in_place(self) -> Iterable[tuple[Buffer, Buffer]]:
        factors = self.factors()
        return (pair for pair in read_in_place(self.epilogue) if pair[1] not in factors)

    def with_private(self: Any, buffers: tuple[Buffer, ...]) -> Any:
        return replace(self, private=buffers)

    def with_epilogue(self: Any, nest: Nest) -> Any:
        """It takes a nest that reads all the results so far in place."""
        place, over = self.place, self.finished_over()
        if over is None or nest.reducer or nest.size != product(c.extent for c in over):
            return None
        counters = [axis.counter for axis in nest.axes]
        if nest.place.index != linearize([c.dim for c in counters], [c.extent for c in counters]):
            return None
        epilogue = (*self.epilogue, joined := nest.over((), spread(place.index, counters)))
        written = {*self.writes, joined.place.buffer}
        loads = loads_of(*(each.value for each in epilogue))
        if any(load.buffer in written and load.index != place.index for load in loads):
            return None
        is_linear = all(split_linear(index, over[-1]) for index in joined.indices())
        return replace(self, epilogue=epilogue) if is_linear else None
