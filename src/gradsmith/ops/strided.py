"""A weight that is a view of another's memory, as an expression and as an array."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.ir import Array, Expr, const
from gradsmith.ops.primitives.slices import slice_
from gradsmith.ops.primitives.views import inverse, iota, reshape
from gradsmith.ops.tensor.indexing import take
from gradsmith.ops.tensor.shapes import permuted, reshaped

VIEWS = "views"  # the module attribute that lists them, each as a tuple of all but its place


class StridedView(NamedTuple):
    """`offset` and `strides` count elements of `base`, with its axes laid out in `order`."""

    name: str
    base: str
    order: tuple[int, ...]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    place: int | None = None  # among the backbone's parameters, once that has been read

    def agrees(self, array: Array, base: Array) -> bool:
        """Whether `array` has the values that it shows of `base`."""
        return np.array_equal(array, self.of(base), equal_nan=True)

    def fits(self, base: Sequence[int]) -> bool:
        """Whether it lies inside a base of that shape."""
        if sorted(self.order) != list(range(len(base))) or len(self.strides) != len(self.shape):
            return False
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        least = min(self.offset, *self.strides, *(n - 1 for n in self.shape), 0)
        return least == 0 and self.offset + reach < math.prod(base)

    def of(self, base: Array) -> Array:
        """Its elements of `base`. They are shared if `base` came from `laid_out`."""
        flat = np.ascontiguousarray(base.transpose(self.order)).reshape(-1)
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.ndarray(
            self.shape, flat.dtype, flat.view(np.uint8), self.offset * flat.itemsize, strides
        )

    def laid_out(self, base: Array) -> Array:
        """A copy of `base` that can be written through the view."""
        return base.transpose(self.order).copy(order="C").transpose(inverse(self.order))

    def expression(self, base: Expr) -> Expr:
        """Its elements of `base`, by index maps where those can say it and else by a gather."""
        memory, size = permuted(base, self.order), int(base.tensor_type.size)
        axes = [axis for axis, n in enumerate(self.shape) if n > 1]
        axes.sort(key=lambda axis: -self.strides[axis])
        counts, strides = [self.shape[a] for a in axes], [self.strides[a] for a in axes]
        if strides[-1:] != [1]:
            counts, strides = [*counts, 1], [*strides, 1]
        spans = list(zip([size, *strides], strides, strict=False))
        if all(stride and outer % stride == 0 for outer, stride in spans):
            grid = [outer // stride for outer, stride in spans]
            starts = [self.offset % outer // stride for outer, stride in spans]
            if all(start + n <= most for start, n, most in zip(starts, counts, grid, strict=True)):
                part = reshaped(memory, grid)
                if counts != grid:
                    part = slice_(part, starts, counts, [1] * len(grid))
                part = reshaped(part, counts[: len(axes)])
                return reshaped(permuted(part, np.argsort(axes).tolist()), self.shape)
        index: Expr = const(self.offset, "int64")
        for count, stride in zip(self.shape, self.strides, strict=True):
            index = reshape(index, (*index.shape, 1)) + iota(count) * stride
        return take(reshaped(memory, [size]), index, axis=0)
