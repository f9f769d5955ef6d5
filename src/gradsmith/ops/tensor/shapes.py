"""Ops that add, drop, repeat or mask axes."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Dim, Expr, const
from gradsmith.ir.dims import provably_nonnegative
from gradsmith.ir.types import same_shape
from gradsmith.ops.attributes import (
    Operand,
    Operands,
    OptionalAxis,
    Size,
    Sizes,
    axis_set,
    integers,
    one_axis,
    optional,
)
from gradsmith.ops.composite import composite
from gradsmith.ops.primitives.arithmetic import where
from gradsmith.ops.primitives.markers import require
from gradsmith.ops.primitives.reductions import sum_to
from gradsmith.ops.primitives.slices import concat
from gradsmith.ops.primitives.views import broadcast_to, iota, permute_dims, reshape


def reshaped(x: Expr, shape: Sequence[Dim]) -> Expr:
    """`reshape`, without a node where the shape stays."""
    return x if x.shape == tuple(shape) else reshape(x, shape)


def permuted(x: Expr, axes: Sequence[int]) -> Expr:
    """`permute_dims`, without a node where the order stays."""
    return x if list(axes) == sorted(axes) else permute_dims(x, axes)


def moved(x: Expr, source: int, target: int) -> Expr:
    """`x` with its axis `source` at `target`, and the others in their order."""
    order = list(range(x.ndim))
    order.insert(target % x.ndim, order.pop(source))
    return permuted(x, order)


def required(x: Expr, margin: Dim, message: str, *values: Dim) -> Expr:
    """`require`, without a node where the margin is provably met."""
    return x if provably_nonnegative(margin) else require(x, margin, message, values)


def positions(shape: Sequence[Dim], axis: int) -> Expr:
    """Each element's index along `axis`, ready to broadcast against `shape`."""
    return reshaped(iota(shape[axis]), (shape[axis], *[1] * (len(shape) - 1 - axis)))


def _new_axes(value: Any, x: Expr) -> tuple[int, ...]:
    given = integers(value)
    axes = {one_axis(axis, x, added=len(given)) for axis in given}
    if len(axes) != len(given):
        raise ShapeError(f"{value} names an axis twice")
    return tuple(sorted(axes))


@composite
def flatten(x: Operand) -> Expr:
    """The elements of `x` as a vector, in row-major order."""
    return reshaped(x, (x.tensor_type.size,))


@composite
def squeeze(x: Operand, axis: Annotated[Any, optional(axis_set)] = None) -> Expr:
    """`x` without the given axes of size 1, by default all whose size is a literal 1."""
    if axis is None:
        return reshaped(x, [size for size in x.shape if size != 1])
    for each in axis:
        size, message = x.shape[each], f"axis {each} of {x.type} has size {{}}, not 1"
        x = required(required(x, size - 1, message, size), 1 - size, message, size)
    return reshaped(x, [size for each, size in enumerate(x.shape) if each not in axis])


@composite
def expand_dims(x: Operand, axis: Annotated[tuple[int, ...] | Any, _new_axes]) -> Expr:
    """`x` with new axes of size 1, at the given positions in the result."""
    sizes = iter(x.shape)
    return reshaped(x, [1 if each in axis else next(sizes) for each in range(x.ndim + len(axis))])


@composite
def collapse_sum_to(data: Operand, shape: Sizes) -> Expr:
    """`data` summed down to `shape`: the adjoint of `broadcast_to`."""
    return sum_to(data, shape)


@composite
def collapse_sum_like(data: Operand, collapse_target: Operand) -> Expr:
    """`data` summed down to the shape of `collapse_target`."""
    return sum_to(data, collapse_target.shape)


@composite
def stack(tensors: Operands, axis: Annotated[int, partial(one_axis, added=1)] = 0) -> Expr:
    """`tensors`, all of one shape, joined along a new axis."""
    for x in tensors:
        if not same_shape(x.shape, tensors[0].shape):
            raise ShapeError(f"cannot stack {tensors[0].type} and {x.type}")
    return concat([expand_dims(x, axis) for x in tensors], axis)


def _check_counts(counts: Sequence[Dim]) -> None:
    for count in counts:
        if isinstance(count, int) and count < 0:
            raise InvalidValueError(f"cannot repeat {count} times")


@composite
def tile(data: Operand, repeats: Sizes) -> Expr:
    """Whole copies of `data`, `repeats` of them along each of the last axes."""
    _check_counts(repeats)
    rank = max(data.ndim, len(repeats))
    counts, sizes = ((*[1] * (rank - len(each)), *each) for each in (repeats, data.shape))
    pairs = list(zip(counts, sizes, strict=True))
    spaced = reshape(data, [each for size in sizes for each in (1, size)])
    copies = broadcast_to(spaced, [each for pair in pairs for each in pair])
    return reshape(copies, [count * size for count, size in pairs])


@composite
def repeat(data: Operand, repeats: Size, axis: OptionalAxis = None) -> Expr:
    """Each element `repeats` times in a row along `axis`, by default of the flattened `data`."""
    _check_counts([repeats])
    if axis is None:
        data, axis = flatten(data), 0
    before, size, after = data.shape[:axis], data.shape[axis], data.shape[axis + 1 :]
    copies = broadcast_to(expand_dims(data, axis + 1), (*before, size, repeats, *after))
    return reshape(copies, (*before, size * repeats, *after))


def _diagonal_numbers(x: Expr) -> Expr:
    """Column minus row, over the last two axes."""
    if x.ndim < 2:
        raise ShapeError(f"needs a matrix or a batch of them, not {x.type}")
    return positions(x.shape, x.ndim - 1) - positions(x.shape, x.ndim - 2)


@composite
def tril(x: Operand, k: Size = 0) -> Expr:
    """`x` with zeros above diagonal `k` of its last two axes."""
    return where(_diagonal_numbers(x) <= k, x, const(0, x.dtype))


@composite
def triu(x: Operand, k: Size = 0) -> Expr:
    """`x` with zeros below diagonal `k` of its last two axes."""
    return where(_diagonal_numbers(x) >= k, x, const(0, x.dtype))
