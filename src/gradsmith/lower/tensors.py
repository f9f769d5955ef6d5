"""Stored tensors, and rough sizes for the choices that only affect speed."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gradsmith.ir import Dim, Shape
from gradsmith.ir.dims import Atom, Counter, Symbol, substitute, variables_of
from gradsmith.ir.dims.polynomial import CACHE_SIZE
from gradsmith.loops.scalars import Buffer, Computed, Index, Load, Scalar, cast, loads_of

ALIGNMENT = 64
_TYPICAL_SIZE = 60


class Tensor(NamedTuple):
    """A dense tensor in a buffer, with its axes in any order."""

    buffer: Buffer
    strides: Shape
    dtype: str  # a half-precision sum is stored in float32 and rounded when it is read

    def place(self, at: Index) -> Load:
        return Load(self.buffer, _offset(tuple(at), self.strides))

    def read(self, at: Index) -> Scalar:
        load = self.place(at)
        return load if self.dtype == self.buffer.dtype else cast(load, self.dtype)


@lru_cache(CACHE_SIZE)
def _offset(at: Index, strides: Shape) -> Dim:
    return sum(index * stride for index, stride in zip(at, strides, strict=True))


def strides_in_order(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """The strides of a dense tensor whose axes lie in `order`, by default row-major."""
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


@lru_cache(CACHE_SIZE)
def counters_for(prefix: str, shape: Shape) -> tuple[tuple[Counter, ...], Index]:
    """A counter for each axis that is not a literal 1, and the index that they make."""
    every = [Counter(f"{prefix}{axis}", size) for axis, size in enumerate(shape)]
    at = tuple(0 if counter.extent == 1 else counter.dim for counter in every)
    return tuple(counter for counter in every if counter.extent != 1), at


@lru_cache(CACHE_SIZE)
def typical(dim: Dim) -> int:
    """`dim` with a middling value for every symbol."""
    return _sample(dim, None, 0)


@lru_cache(CACHE_SIZE)
def _sample(dim: Dim, counter: Counter | None, turn: int) -> int:
    """`typical`, with `counter` at `turn` and every other counter at zero."""
    values: dict[Atom, Dim] = {}
    for atom in variables_of(dim):
        if isinstance(atom, Computed):  # as if the indices were stored in rising order
            values[atom] = sum(_sample(load.index, counter, turn) for load in loads_of(atom.value))
        elif isinstance(atom, Symbol | Counter):
            values[atom] = _TYPICAL_SIZE if isinstance(atom, Symbol) else turn * (atom is counter)
    return int(substitute(dim, values))


@lru_cache(CACHE_SIZE)
def typical_stride(index: Dim, counter: Counter) -> float:
    """How far `index` moves, on average, for one step of `counter`."""
    if counter not in variables_of(index):
        return 0
    last = max(typical(counter.extent) - 1, 1)
    return abs(_sample(index, counter, last) - typical(index)) / last
