"""Reading and writing at indices that are data. A bad index is an error; -1 is the last."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from gradsmith.errors import InvalidTypeError, ShapeError
from gradsmith.ir import Expr, Shape, Type, const
from gradsmith.ir.attrs import Attrs
from gradsmith.ir.dims import product
from gradsmith.ir.dtypes import FLOATS, INTEGERS, compute_dtype
from gradsmith.ir.types import broadcast_shapes, same_shape
from gradsmith.ops.attributes import Axis, Flag, Int, Operand, Operands, Size, one_axis, one_of
from gradsmith.ops.composite import Composite, composite
from gradsmith.ops.primitive import Gradients, common_dtype
from gradsmith.ops.primitives.arithmetic import as_dtype_of, equal, where
from gradsmith.ops.primitives.indexed import gather, scatter
from gradsmith.ops.primitives.markers import check_index
from gradsmith.ops.primitives.slices import slice_
from gradsmith.ops.primitives.views import broadcast_to, inverse, iota, reshape
from gradsmith.ops.tensor.creation import Number, OptionalDType, dtype_for, scalar
from gradsmith.ops.tensor.shapes import expand_dims, permuted, positions, required, reshaped

Reduction = Annotated[str, one_of("update", "add", "mul", "mean", "max", "min")]


def _checked(x: Expr, axis: int, indices: Expr) -> Expr:
    if indices.dtype not in INTEGERS:
        raise InvalidTypeError(
            f"indices must be integers, not {indices.type}",
            hint="convert a tensor with astype, and write a plain number as const(2)",
        )
    return check_index(indices, x.shape[axis], wrap=True)


def _to_front(rank: int, start: int, count: int) -> list[int]:
    """The permutation that brings `count` axes from `start` to the front."""
    return [*range(start, start + count), *range(start), *range(start + count, rank)]


def gather_along(x: Expr, indices: Expr, axis: int) -> Expr:
    """`take`, with indices clamped instead of checked."""
    rows = gather(permuted(x, _to_front(x.ndim, axis, 1)), [indices])
    return permuted(rows, inverse(_to_front(rows.ndim, axis, indices.ndim)))


def _take_axis(value: Any, x: Expr) -> int:
    if value is None and x.ndim != 1:
        raise ShapeError(f"only a vector can do without an axis, not {x.type}")
    return one_axis(0 if value is None else value, x)


@composite
def take(x: Operand, indices: Operand, axis: Annotated[Any, _take_axis] = None) -> Expr:
    """The slices of `x` at `indices`, whose axes replace `axis`. A vector needs no `axis`."""
    return gather_along(x, _checked(x, axis, indices), axis)


@take.gradient
def _take_gradient(dy: Expr, y: Expr, x: Expr, indices: Expr, axis: int) -> Gradients:
    return take_backward(dy, x, indices, axis), None


class _AxisOfX(Composite):
    """Its `axis` is one of `x`, which is not the first operand as converters assume."""

    def resolve(self, operands: dict[str, Any], attributes: dict[str, Any]) -> tuple[Attrs, Type]:
        return super().resolve(operands, {"axis": _take_axis(attributes["axis"], operands["x"])})


@_AxisOfX.named("grad.take_backward", widen=True)
def take_backward(output_grad: Operand, x: Operand, indices: Operand, axis: Any = None) -> Expr:
    """Zeros like `x`, plus `output_grad` at the places that `take` reads. Repeats add up."""
    taken = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if not same_shape(output_grad.shape, taken):
        raise ShapeError(
            f"taking {indices.type} from axis {axis} of {x.type} gives the shape {taken}, "
            f"but output_grad is {output_grad.type}"
        )
    order = _to_front(x.ndim, axis, 1)
    zeros = broadcast_to(const(0, output_grad.dtype), [x.shape[each] for each in order])
    rows = permuted(output_grad, _to_front(output_grad.ndim, axis, indices.ndim))
    return permuted(scatter(zeros, [_checked(x, axis, indices)], rows), inverse(order))


def _selection(data: Expr, places: Sequence[Expr]) -> Shape:
    return (*broadcast_shapes(*(each.shape for each in places)), *data.shape[len(places) :])


def _overwrite(data: Expr, places: Sequence[Expr], updates: Expr) -> Expr:
    """A scatter in which the last update of each place wins, and alone gets the gradient."""
    leading = broadcast_shapes(*(each.shape for each in places))
    trailing = [1] * (data.ndim - len(places))
    turns = reshape(iota(product(leading)), leading)
    untouched = broadcast_to(const(-1, "int64"), data.shape[: len(places)])
    last = scatter(untouched, places, turns, "max")
    wins = reshaped(equal(gather(last, places), turns), (*leading, *trailing))
    kept = reshaped(last < 0, (*last.shape, *trailing))
    nothing = const(-0.0, data.dtype)  # adding it changes no value, not even the sign of a zero
    return scatter(where(kept, data, nothing), places, where(wins, updates, nothing))


def _combine(data: Expr, places: Sequence[Expr], updates: Expr, reduction: str) -> Expr:
    """`data` with `updates` combined into it at `places`, which are already checked."""
    dtype = common_dtype([data, updates])
    if not same_shape(updates.shape, wanted := _selection(data, places)):
        raise ShapeError(f"the updates must have the shape {wanted}, but are {updates.type}")
    working = "int64" if dtype == "bool" else compute_dtype(dtype)
    data, updates = as_dtype_of(data, working), as_dtype_of(updates, working)
    if reduction == "update":
        result = _overwrite(data, places, updates)
    elif reduction == "mean":
        common_dtype([data], FLOATS)
        one = const(1, working)
        counts = scatter(broadcast_to(one, data.shape), places, broadcast_to(one, updates.shape))
        result = scatter(data, places, updates) / counts
    else:
        result = scatter(data, places, updates, reduction)
    return as_dtype_of(result, dtype)


def _element_places(data: Expr, indices: Expr, axis: int) -> list[Expr]:
    if indices.ndim != data.ndim:
        raise ShapeError(f"{data.type} and its indices {indices.type} must have the same rank")
    chosen = _checked(data, axis, indices)
    for other, (size, used) in enumerate(zip(data.shape, indices.shape, strict=True)):
        if other != axis:
            message = f"the indices {indices.type} outgrow {data.type} on axis {other}"
            chosen = required(chosen, size - used, message + ": {} against {}", used, size)
    return [chosen if each == axis else positions(indices.shape, each) for each in range(data.ndim)]


@composite
def gather_elements(data: Operand, indices: Operand, axis: Axis = 0) -> Expr:
    """For each element of `indices`, that of `data` at the same place, but for `axis`."""
    return gather(data, _element_places(data, indices, axis))


@composite
def scatter_elements(
    data: Operand,
    indices: Operand,
    updates: Operand,
    axis: Axis = 0,
    reduction: Reduction = "update",
) -> Expr:
    """`data` with `updates` at the places that `gather_elements` reads.

    The reduction is "update" (the last of repeats wins), "add", "mul", "mean", "max" or "min", and
    takes in the element of `data`.
    """
    return _combine(data, _element_places(data, indices, axis), updates, reduction)


def _coordinate_places(data: Expr, indices: Expr, batch_dims: int) -> list[Expr]:
    """One index tensor for each leading axis of `data`, from the coordinates in `indices`."""
    width = indices.shape[-1] if indices.ndim else 0
    if not 0 <= batch_dims < indices.ndim or not isinstance(width, int):
        raise ShapeError(
            f"{indices.type} must have {batch_dims} batch axes and a last axis of a fixed size"
        )
    if not 0 < width <= data.ndim - batch_dims:
        raise ShapeError(f"cannot index {data.type} with the coordinates {indices.type}")
    if not same_shape(data.shape[:batch_dims], indices.shape[:batch_dims]):
        raise ShapeError(f"the batch axes of {data.type} and {indices.type} differ")
    leading = indices.shape[:-1]
    places = [positions(leading, axis) for axis in range(batch_dims)]
    for column in range(width):
        part = slice_(indices, (*[0] * len(leading), column), (*leading, 1), [1] * indices.ndim)
        places.append(_checked(data, batch_dims + column, reshape(part, leading)))
    return places


@composite
def gather_nd(data: Operand, indices: Operand, batch_dims: Int = 0) -> Expr:
    """The slices of `data` at the coordinates along the last axis of `indices`.

    The first `batch_dims` axes of the two go together.
    """
    return gather(data, _coordinate_places(data, indices, batch_dims))


@composite
def scatter_nd(
    data: Operand, indices: Operand, updates: Operand, reduction: Reduction = "update"
) -> Expr:
    """`data` with `updates` at the places that `gather_nd` reads; see `scatter_elements`."""
    return _combine(data, _coordinate_places(data, indices, 0), updates, reduction)


def _tensor_places(data: Expr, indices: Sequence[Expr]) -> list[Expr]:
    if not 0 < len(indices) <= data.ndim:
        raise ShapeError(f"cannot index {data.type} with {len(indices)} tensors")
    return [_checked(data, axis, each) for axis, each in enumerate(indices)]


@composite
def index_tensor(data: Operand, indices: Operands) -> Expr:
    """`data[*indices]`: integer tensors that broadcast together address the leading axes."""
    return gather(data, _tensor_places(data, indices))


@composite
def index_put(data: Operand, indices: Operands, values: Operand, accumulate: Flag = False) -> Expr:
    """`data` after `data[*indices] = values`, where the last repeat wins, or after `+=`."""
    places = _tensor_places(data, indices)
    updates = broadcast_to(values, _selection(data, places))
    return _combine(data, places, updates, "add" if accumulate else "update")


@composite
def one_hot(
    indices: Operand,
    on_value: Number,
    off_value: Number,
    depth: Size,
    axis: Annotated[int, partial(one_axis, added=1)] = -1,
    dtype: OptionalDType = None,
) -> Expr:
    """A new axis of size `depth`, with `on_value` at each index and `off_value` elsewhere.

    Indices are labels, so a negative one is an error.
    """
    common_dtype([indices], INTEGERS)
    labels = expand_dims(check_index(indices, depth, what="label"), axis)
    classes = positions((*indices.shape[:axis], depth, *indices.shape[axis:]), axis)
    dtype = dtype or dtype_for(on_value, off_value)
    return where(equal(labels, classes), scalar(on_value, dtype), scalar(off_value, dtype))
