"""Primitives that cut regular pieces out of tensors and put them together, in adjoint pairs."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Array, Dim, Expr, Requirement, Shape, TensorType
from gradsmith.ir.dims import ceil_divide, dim_min
from gradsmith.ir.dtypes import numpy_dtype
from gradsmith.ir.types import replaced, same_shape
from gradsmith.loops.scalars import TRUE, Index, Scalar, guarded, nonnegative, number, within
from gradsmith.ops.attributes import Axis, AxisList, Ints, Operand, Operands, Real, Sizes
from gradsmith.ops.primitive import (
    NUMBERS,
    Gradients,
    Primitive,
    Reader,
    ReduceRules,
    Reindexing,
    common_dtype,
)
from gradsmith.ops.primitives.views import ViewRules, sizes_are_nonnegative


class Lattice(ViewRules):
    """Element `i` of the smaller tensor is element `starts + i * steps` of the larger one."""

    starts: Sizes
    shape: Sizes
    steps: Ints

    def infer(self) -> TensorType:
        if not len(self.starts) == len(self.shape) == len(self.steps) == self.x.ndim:
            raise ShapeError(
                f"starts, shape and steps need an entry for each axis of {self.x.type}"
            )
        if 0 in self.steps:
            raise InvalidValueError("a step cannot be zero")
        return TensorType(self.shape, self.x.dtype)

    def fits(self, small: Shape, large: Shape) -> Iterable[Requirement]:
        yield from sizes_are_nonnegative(self.shape)
        for start, count, step, size in zip(self.starts, small, self.steps, large, strict=True):
            last = start + (count - 1) * step
            low, high = (start, last) if step > 0 else (last, start)
            message = "positions {} to {} do not fit in an axis of size {}"
            for margin in (low, size - 1 - high):  # an empty slice fits anywhere
                yield Requirement(margin * dim_min(count, 1), message, (low, high, size))

    def positions(self, small: Sequence[Any]) -> Any:
        spans = zip(self.starts, small, self.steps, strict=True)
        return np.ix_(*(start + np.arange(count) * step for start, count, step in spans))

    def simplified(self) -> Expr | None:
        whole = self.shape == self.x.shape and set(self.starts) <= {0} and set(self.steps) <= {1}
        return self.x if whole else None


class Slice(Lattice):
    """The elements of `x` at `starts + i * steps`, for every `i` within `shape`."""

    def requirements(self) -> Iterable[Requirement]:
        return self.fits(self.shape, self.x.shape)

    def reference(self, x: Array) -> Any:
        return x[self.positions(self.shape)] if 0 not in self.shape else np.zeros(self.shape)

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return (unslice(dy, self.starts, self.x.shape, self.steps),)

    def lower(self, at: Index, x: Reader) -> Scalar:
        return x(tuple(s + i * n for s, i, n in zip(self.starts, at, self.steps, strict=True)))


slice_ = Primitive("slice", Slice)


class Unslice(Lattice):
    """A tensor of `shape` that has `x[i]` at `starts + i * steps` and `value` elsewhere."""

    cost = 1
    value: Real = 0.0

    def requirements(self) -> Iterable[Requirement]:
        return self.fits(self.x.shape, self.shape)

    def reference(self, x: Array) -> Array:
        result = np.full(tuple(map(int, self.shape)), self.value, x.dtype)
        if x.size:
            result[self.positions(x.shape)] = x
        return result

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return (slice_(dy, self.starts, self.x.shape, self.steps),)

    def lower(self, at: Index, x: Reader) -> Scalar:
        inside: Scalar = TRUE
        source = []
        axes = zip(at, self.starts, self.steps, self.x.shape, self.shape, strict=True)
        for index, start, step, count, size in axes:
            distance = index - start if step > 0 else start - index
            source.append(distance // abs(step))
            if (start, step, count) != (0, 1, size):
                inside &= within(source[-1], count) & nonnegative(-(distance % abs(step)))
        fill = np.full((), self.value, numpy_dtype(self.x.dtype))  # rounded as if it were stored
        return guarded(inside, x(tuple(source)), number(fill.item(), self.x.dtype))


unslice = Primitive("unslice", Unslice)


class Concat(Reindexing):
    """`tensors` joined along `axis`."""

    cost = 2
    tensors: Operands
    axis: Axis = 0

    def starts(self) -> list[Dim]:
        return list(itertools.accumulate((x.shape[self.axis] for x in self.tensors), initial=0))

    def infer(self) -> TensorType:
        first, axis = self.tensors[0], self.axis
        for x in self.tensors:
            if x.ndim != first.ndim or not same_shape(
                replaced(x.shape, axis, 0), replaced(first.shape, axis, 0)
            ):
                raise ShapeError(f"cannot join {first.type} and {x.type} along axis {axis}")
        return TensorType(replaced(first.shape, axis, self.starts()[-1]), common_dtype(self.args))

    def reference(self, *tensors: Array) -> Array:
        return np.concatenate(tensors, self.axis)

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return [
            slice_(dy, replaced([0] * y.ndim, self.axis, start), x.shape, [1] * y.ndim)
            for x, start in zip(self.tensors, self.starts(), strict=False)
        ]

    def lower(self, at: Index, *tensors: Reader) -> Scalar:
        starts, position = self.starts(), at[self.axis]

        def search(low: int, high: int) -> Scalar:
            if high - low == 1:
                return tensors[low](replaced(at, self.axis, position - starts[low]))
            middle = (low + high) // 2
            later = nonnegative(position - starts[middle])
            return guarded(later, search(middle, high), search(low, middle))

        return search(0, len(tensors))

    def simplified(self) -> Expr | None:
        kept = [x for x in self.tensors if x.shape[self.axis] != 0] or [self.tensors[0]]
        if len(kept) == 1:
            return kept[0]
        return concat(kept, self.axis) if len(kept) < len(self.tensors) else None


concat = Primitive("concat", Concat)


def _window_counts(lengths: Iterable[Dim], sizes: Shape, strides: Any, dilations: Any) -> Shape:
    if not len(sizes) == len(strides) == len(dilations) == len(lengths := list(lengths)):
        raise ShapeError("sizes, strides and dilations need an entry for each of the axes")
    if min((*strides, *dilations), default=1) < 1:
        raise InvalidValueError(f"strides {strides} and dilations {dilations} must be positive")
    axes = zip(lengths, sizes, strides, dilations, strict=True)
    return tuple((n - (size - 1) * gap - 1) // stride + 1 for n, size, stride, gap in axes)


class Windows(ViewRules):
    """Sliding windows. Each of `axes` comes to count positions, and the windows' axes go last."""

    axes: AxisList
    sizes: Sizes
    strides: Ints
    dilations: Ints

    def result_shape(self, shape: Sequence[Dim]) -> Shape:
        lengths = (shape[axis] for axis in self.axes)
        counts = _window_counts(lengths, self.sizes, self.strides, self.dilations)
        for axis, count in zip(self.axes, counts, strict=True):
            shape = replaced(shape, axis, max(count, 0) if isinstance(count, int) else count)
        return (*shape, *self.sizes)

    def infer(self) -> TensorType:
        return TensorType(self.result_shape(self.x.shape), self.x.dtype)

    def requirements(self) -> Iterable[Requirement]:
        for axis, size, gap in zip(self.axes, self.sizes, self.dilations, strict=True):
            span, length = (size - 1) * gap + 1, self.x.shape[axis]
            yield Requirement(size - 1, "a window cannot be empty")
            message = "a window spanning {} does not fit in an axis of size {}"
            yield Requirement(length - span, message, (span, length))

    def source(self, at: Sequence[Any]) -> tuple[Any, ...]:
        index = list(at[: len(at) - len(self.axes)])
        taps = at[len(index) :]
        for axis, tap, stride, gap in zip(
            self.axes, taps, self.strides, self.dilations, strict=True
        ):
            index[axis] = index[axis] * stride + tap * gap
        return tuple(index)

    def reference(self, x: Array) -> Any:
        return x[self.source(np.indices([*map(int, self.result_shape(x.shape))], sparse=True))]

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        lengths = [self.x.shape[axis] for axis in self.axes]
        return (fold(dy, self.axes, lengths, self.strides, self.dilations),)

    def lower(self, at: Index, x: Reader) -> Scalar:
        return x(self.source(at))


windows = Primitive("windows", Windows)


class Fold(ReduceRules):
    """The adjoint of `windows`: each window is added back in place, on axes of `lengths`."""

    x: Operand
    axes: AxisList
    lengths: Sizes
    strides: Ints
    dilations: Ints

    def reducer(self) -> str:
        return "add"

    def sizes(self) -> Shape:
        return self.x.shape[self.x.ndim - len(self.axes) :]

    def infer(self) -> TensorType:
        shape = list(self.x.shape[: self.x.ndim - len(self.axes)])
        counts = _window_counts(self.lengths, self.sizes(), self.strides, self.dilations)
        for axis, count, length in zip(self.axes, counts, self.lengths, strict=True):
            if axis >= len(shape) or not same_shape((shape[axis],), (count,)):
                raise ShapeError(
                    f"{self.x.type} is not the windows of axes of sizes {self.lengths}"
                )
            shape[axis] = length
        return TensorType(shape, common_dtype(self.args, NUMBERS))

    def reference(self, x: Array) -> Array:
        at: list[Array] = list(np.indices(x.shape, sparse=True))
        shape = list(x.shape[: x.ndim - len(self.axes)])
        for number_, axis in enumerate(self.axes):
            tap = at[len(shape) + number_]
            at[axis] = at[axis] * self.strides[number_] + tap * self.dilations[number_]
            shape[axis] = int(self.lengths[number_])
        result = np.zeros(shape, x.dtype)
        np.add.at(result, tuple(at[: len(shape)]), x)
        return result

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return (windows(dy, self.axes, self.sizes(), self.strides, self.dilations),)

    def reduced(self) -> Shape:
        """For each axis, the most windows that one element can lie in."""
        axes = zip(self.sizes(), self.strides, self.dilations, strict=True)
        return tuple(ceil_divide(size, stride) if gap == 1 else size for size, stride, gap in axes)

    def lower(self, at: Index, over: Index, x: Reader) -> Scalar:
        index, taps = list(at), []
        inside: Scalar = TRUE
        axes = zip(self.axes, over, self.sizes(), self.strides, self.dilations, strict=True)
        for axis, term, size, stride, gap in axes:
            tap = at[axis] % stride + term * stride if gap == 1 else term
            distance = at[axis] - tap * gap
            index[axis] = distance // stride
            taps.append(tap)
            inside &= nonnegative(size - 1 - tap)
            inside &= nonnegative(-(distance % stride))
            inside &= within(index[axis], self.x.shape[axis])
        return guarded(inside, x((*index, *taps)), 0)


fold = Primitive("fold", Fold)
