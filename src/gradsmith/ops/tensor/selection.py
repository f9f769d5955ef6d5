"""Ops whose results have a size that depends on data, up to a bound.

That size is a dimension like any other, named by `defines`. Memory is planned at the bound, and
loops run to the count.
"""

from typing import Annotated, Any

from gradsmith.errors import ShapeError
from gradsmith.ir import Dim, Expr, const
from gradsmith.ir.counts import fresh_name
from gradsmith.ir.dims import Bounded, product
from gradsmith.ir.dtypes import INTEGERS
from gradsmith.ir.types import same_shape
from gradsmith.ops.attributes import Operand, Size, text
from gradsmith.ops.composite import composite
from gradsmith.ops.primitive import common_dtype
from gradsmith.ops.primitives.arithmetic import as_dtype_of, where
from gradsmith.ops.primitives.counts import define_count
from gradsmith.ops.primitives.domains import check_domain
from gradsmith.ops.primitives.indexed import gather, scatter
from gradsmith.ops.primitives.markers import check_index
from gradsmith.ops.primitives.reductions import reduce_sum, running_sum
from gradsmith.ops.primitives.slices import unslice
from gradsmith.ops.primitives.views import broadcast_to, iota
from gradsmith.ops.tensor.ordering import after
from gradsmith.ops.tensor.shapes import reshaped, stack

CountName = Annotated[Any, lambda value, _: fresh_name() if value is None else text(value)]


def _counting(count: Expr, bound: Dim, name: str) -> Expr:
    return after(iota(Bounded(name, bound).dim), define_count(count, bound, name))


def _flags(x: Expr) -> Expr:
    """The flattened `x` as int64, with 1 for each element that is not zero."""
    return reshaped(as_dtype_of(x, "bool"), (x.tensor_type.size,)).astype("int64")


@composite
def bounded_range(count: Operand, bound: Size, defines: CountName = None) -> Expr:
    """The int64 vector `0, 1, ..., count - 1`, for an integer scalar `count` of at most `bound`.

    Its size is a new dimension, named `defines`, which `shape[0]` gives for use in other shapes.
    """
    common_dtype([count], INTEGERS)
    return _counting(check_index(count, bound + 1, what="count"), bound, defines)


@composite
def flatnonzero(x: Operand, defines: CountName = None) -> Expr:
    """The int64 positions, rising, of the elements of the flattened `x` that are not zero.

    Their number is a new dimension, named `defines`.
    """
    flags, size = _flags(x), x.tensor_type.size
    # Stream compaction: a prefix sum ranks the chosen elements. The others go to a spare place.
    ranks = where(flags > 0, running_sum(flags, 0) - 1, size)
    positions = scatter(broadcast_to(const(0, "int64"), (size + 1,)), [ranks], iota(size))
    return gather(positions, [_counting(reduce_sum(flags), size, defines)])


@composite
def nonzero(x: Operand, defines: CountName = None) -> Expr:
    """A row of int64 coordinates for each element of `x` that is not zero; see `flatnonzero`."""
    flat = flatnonzero(x, defines)
    if not x.ndim:
        return after(broadcast_to(const(0, "int64"), (*flat.shape, 0)), reduce_sum(flat))
    coordinates = []
    for size in x.shape[:0:-1]:
        coordinates.append(flat % size)
        flat = flat // size
    return stack([flat, *coordinates[::-1]], 1)


def _as_rows(x: Expr, mask: Expr) -> Expr:
    common_dtype([mask], ("bool",))
    if not same_shape(mask.shape, x.shape[: mask.ndim]):
        raise ShapeError(f"the mask {mask.type} must match the leading axes of {x.type}")
    return reshaped(x, (product(mask.shape), *x.shape[mask.ndim :]))


@composite
def masked_select(x: Operand, mask: Operand, defines: CountName = None) -> Expr:
    """`x[mask]`, for a mask of the leading axes. They become one, of a new size named `defines`."""
    return gather(_as_rows(x, mask), [flatnonzero(mask, defines)])


@composite
def masked_scatter(x: Operand, mask: Operand, values: Operand) -> Expr:
    """`x` with the rows of `values`, in order, where a mask of its leading axes is true.

    Spare rows are ignored, and too few are an error.
    """
    rows = _as_rows(x, mask)
    if values.ndim != rows.ndim or not same_shape(values.shape[1:], rows.shape[1:]):
        raise ShapeError(f"the values must be rows of the shape {rows.shape[1:]}: {values.type}")
    flags, given = _flags(mask), values.shape[0]
    lacks = (reduce_sum(flags) > given).astype("int64")
    passed = check_domain(lacks, "the mask selects more places than there are values to put there")
    # A spare row serves the places that are not chosen, even if there are no values.
    spared = unslice(values, [0] * rows.ndim, (given + 1, *rows.shape[1:]), [1] * rows.ndim)
    chosen = gather(spared, [where(flags > 0, running_sum(flags, 0) - 1, given) + passed])
    is_chosen = reshaped(flags > 0, (rows.shape[0], *[1] * (rows.ndim - 1)))
    return reshaped(where(is_chosen, chosen, rows), x.shape)
