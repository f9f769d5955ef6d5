"""Stored tensors."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gradsmith.ir import Dim, Shape
from gradsmith.ir.dims import Counter
from gradsmith.ir.dims.polynomial import CACHE_SIZE
from gradsmith.loops.scalars import Buffer, Index, Load, Scalar, cast

ALIGNMENT = 64  # bytes: a cache line, and the widest vector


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
