"""The rules of primitives that are sequential algorithms, applied to each item of a batch."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from gradsmith.errors import ShapeError
from gradsmith.ir import Dim, Shape
from gradsmith.ir.types import broadcast_shapes
from gradsmith.loops.scalars import Index
from gradsmith.loops.writer import Elements, LoopWriter
from gradsmith.ops.definition import Kind
from gradsmith.ops.primitive import Reader, Rules, broadcast_index

MOST_BITS = 56  # of a size, since no larger tensor can be addressed


def bits_of(size: Dim) -> int:
    """How many times 1 may have to be doubled to reach `size`."""
    return max(size - 1, 0).bit_length() if isinstance(size, int) else MOST_BITS


class Serial(Rules):
    """Like NumPy's generalized ufuncs: the algorithm works on the last `core_ranks` axes of each
    operand. Their other axes broadcast to the batch, with which the result's shape starts."""

    kind = Kind.SERIAL
    core_ranks: ClassVar[tuple[int, ...]]
    in_step: ClassVar[bool] = False  # its loops do not depend on the data, so items can share them

    @abstractmethod
    def write(self, code: LoopWriter, out: Elements, *args: Any, **kwargs: Any) -> None:
        """The loops for one item, from the operands' `Elements` and the attributes alone."""

    @abstractmethod
    def cycles(self) -> Dim:
        """Roughly what one item costs."""

    def batches(self) -> list[Shape]:
        """The batch axes of each operand."""
        pairs = list(zip(self.args, self.core_ranks, strict=True))
        for x, rank in pairs:
            if x.ndim < rank:
                raise ShapeError(f"needs a tensor of rank {rank} or more, not {x.type}")
        return [x.shape[: x.ndim - rank] for x, rank in pairs]

    def batch(self) -> Shape:
        return broadcast_shapes(*self.batches())

    def items(self, at: Index, readers: Sequence[Reader]) -> list[Elements]:
        """What `write` gets of each operand for the item `at` of the batch."""
        return [
            item_of(read, broadcast_index(at, batch), x.shape, x.dtype)
            for read, batch, x in zip(readers, self.batches(), self.args, strict=True)
        ]


def item_of(read: Reader, item: Index, shape: Shape, dtype: str) -> Elements:
    """The part of a tensor whose index starts with `item`."""
    return Elements(shape[len(item) :], dtype, lambda at: read((*item, *at)))
