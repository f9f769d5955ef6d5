"""Sorting along an axis. Equal elements keep their order, and NaN is the greatest."""

from typing import Annotated, Any

from gradsmith.ir import Dim, Expr
from gradsmith.ir.dtypes import is_float
from gradsmith.ops.attributes import Axis, Flag, Operand, Size, one_of
from gradsmith.ops.composite import composite
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.indexed import gather
from gradsmith.ops.primitives.sorting import SORTABLE, order
from gradsmith.ops.tensor.shapes import moved, positions, required

IndexDType = Annotated[str, one_of("int32", "int64")]


def sortable(x: Expr) -> Expr:
    return x if x.dtype in SORTABLE else x.astype("float32" if is_float(x.dtype) else "int32")


def _first(x: Expr, count: Dim, axis: int, descending: bool) -> Expr:
    return moved(order(moved(sortable(x), axis, -1), count, descending), -1, axis)


def elements_at(x: Expr, places: Expr, axis: int) -> Expr:
    """`gather_elements`, for places that need no check."""
    return gather(x, [places if a == axis else positions(x.shape, a) for a in range(x.ndim)])


def _narrowed(places: Expr, size: Dim, dtype: str) -> Expr:
    if dtype == "int32":
        places = required(places, 2**31 - size, "int32 cannot number {} elements", size)
    return as_dtype_of(places, dtype)


@composite
def sort(x: Operand, axis: Axis = -1, descending: Flag = False) -> Expr:
    """`x` sorted along `axis`. Equal elements keep their order, and NaN is the greatest."""
    return elements_at(x, _first(x, x.shape[axis], axis, descending), axis)


@composite
def argsort(
    data: Operand, axis: Axis = -1, descending: Flag = False, dtype: IndexDType = "int32"
) -> Expr:
    """The positions from which `sort` takes its elements."""
    size = data.shape[axis]
    return _narrowed(_first(data, size, axis, descending), size, dtype)


@composite
def topk(
    data: Operand,
    k: Size = 1,
    axis: Axis = -1,
    ret_type: Annotated[str, one_of("both", "values", "indices")] = "both",
    largest: Flag = True,
    dtype: IndexDType = "int32",
) -> Any:
    """The `k` largest or smallest elements along `axis`, in the order of `sort`, and their
    positions. `ret_type` is "both", "values" or "indices"."""
    places = _first(data, k, axis, largest)
    both = elements_at(data, places, axis), _narrowed(places, data.shape[axis], dtype)
    return both if ret_type == "both" else both[ret_type == "indices"]
