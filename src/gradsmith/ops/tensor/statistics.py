"""Reductions and scans that are built on the primitive ones."""

import math
from collections.abc import Sequence

from gradsmith.ir import Dim, Expr, const
from gradsmith.ir.dims import product
from gradsmith.ir.dtypes import FLOATS, HALVES, compute_dtype, is_float, limits
from gradsmith.ops.attributes import Axes, Flag, Operand, OptionalAxis, Real
from gradsmith.ops.composite import composite
from gradsmith.ops.definition import Op
from gradsmith.ops.primitive import Gradients, common_dtype
from gradsmith.ops.primitives.arithmetic import (
    as_dtype_of,
    equal,
    isinf,
    isnan,
    logical_not,
    maximum,
    where,
)
from gradsmith.ops.primitives.functions import exp, log, sqrt
from gradsmith.ops.primitives.reductions import reduce_max, reduce_min, reduce_sum, running_sum
from gradsmith.ops.primitives.slices import slice_, unslice
from gradsmith.ops.primitives.views import broadcast_to
from gradsmith.ops.tensor.creation import OptionalDType, scalar
from gradsmith.ops.tensor.shapes import flatten, positions, reshaped


def count_over(x: Expr, axes: Sequence[int]) -> Dim:
    """How many elements a reduction over `axes` takes in for each result."""
    return product(x.shape[axis] for axis in axes)


def _aligned(y: Expr, x: Expr, axes: Sequence[int]) -> Expr:
    """A reduction of `x` over `axes`, ready to broadcast against `x`."""
    return reshaped(y, [1 if axis in axes else size for axis, size in enumerate(x.shape)])


@composite(widen=True)
def mean(x: Operand, axis: Axes = None, keepdims: Flag = False) -> Expr:
    """The mean over `axis`, by default all axes."""
    common_dtype([x], FLOATS)
    return reduce_sum(x, axis, keepdims) / count_over(x, axis)


@mean.gradient
def _mean_gradient(dy: Expr, y: Expr, x: Expr, axis: Axes, keepdims: bool) -> Gradients:
    share = 1 / scalar(count_over(x, axis), dy.dtype)
    return (broadcast_to(_aligned(dy * share, x, axis), x.shape),)


@composite(widen=True)
def variance(x: Operand, axis: Axes = None, keepdims: Flag = False, correction: Real = 0.0) -> Expr:
    """The squared deviations over `axis`, summed and divided by their number less `correction`."""
    common_dtype([x], FLOATS)
    deviation = x - mean(x, axis, True)
    count = scalar(count_over(x, axis), x.dtype)
    freedom = maximum(count - correction, 0) if correction else count
    return reduce_sum(deviation * deviation, axis, keepdims) / freedom


@composite(widen=True)
def std(x: Operand, axis: Axes = None, keepdims: Flag = False, correction: Real = 0.0) -> Expr:
    """The square root of `variance`. Where it is 0, so is the gradient."""
    common_dtype([x], FLOATS)
    spread = variance(x, axis, keepdims, correction)
    flat = equal(spread, 0)
    return where(flat, 0, sqrt(where(flat, 1, spread)))


@composite
def logsumexp(x: Operand, axis: Axes = None, keepdims: Flag = False) -> Expr:
    """`log(sum(exp(x)))` over `axis`, without overflow. A row of -inf has a zero gradient."""
    wide = as_dtype_of(x, compute_dtype(common_dtype([x], FLOATS)))
    if count_over(x, axis) == 0:
        return log(reduce_sum(x, axis, keepdims))
    # Any finite shift cancels out; this one keeps exp from overflowing.
    peak = reduce_max(wide, axis, True)
    shift = where(isinf(peak), 0, peak)
    total = log(reduce_sum(exp(wide - shift), axis, True)) + shift
    kept = [size for each, size in enumerate(total.shape) if keepdims or each not in axis]
    return as_dtype_of(reshaped(total, kept), x.dtype)


@logsumexp.gradient
def _logsumexp_gradient(dy: Expr, y: Expr, x: Expr, axis: Axes, keepdims: bool) -> Gradients:
    if x.dtype in HALVES:  # exp would magnify the rounding of y
        dy, x = dy.astype("float32"), x.astype("float32")
        y = logsumexp(x, axis, keepdims)
    total = _aligned(y, x, axis)
    return (_aligned(dy, x, axis) * exp(x - where(equal(total, -math.inf), 0, total)),)


def _first_extreme(extreme: Op, x: Expr, axis: int | None, keepdims: bool) -> Expr:
    if axis is None:
        found = _first_extreme(extreme, flatten(x), 0, False)
        return reshaped(found, [1] * x.ndim) if keepdims else found
    hits = equal(x, extreme(x, axis, True))
    if is_float(x.dtype):
        hits = hits | isnan(x)
    never = const(limits("int64")[1], "int64")
    return reduce_min(where(hits, positions(x.shape, axis), never), axis, keepdims)


@composite
def argmax(x: Operand, axis: OptionalAxis = None, keepdims: Flag = False) -> Expr:
    """The int64 position of the first maximum or NaN along `axis`, by default in all of `x`."""
    return _first_extreme(reduce_max, x, axis, keepdims)


@composite
def argmin(x: Operand, axis: OptionalAxis = None, keepdims: Flag = False) -> Expr:
    """The int64 position of the first minimum or NaN along `axis`, by default in all of `x`."""
    return _first_extreme(reduce_min, x, axis, keepdims)


@composite("any")
def reduce_any(x: Operand, axis: Axes = None, keepdims: Flag = False) -> Expr:
    """Whether any element over `axis`, by default all axes, is not zero."""
    # A count, unlike a maximum, has a value on an empty axis.
    return reduce_sum(as_dtype_of(x, "bool").astype("int64"), axis, keepdims) > 0


@composite("all")
def reduce_all(x: Operand, axis: Axes = None, keepdims: Flag = False) -> Expr:
    """Whether no element over `axis`, by default all axes, is zero."""
    return logical_not(reduce_any(logical_not(as_dtype_of(x, "bool")), axis, keepdims))


@composite
def cumsum(
    data: Operand, axis: OptionalAxis = None, dtype: OptionalDType = None, exclusive: Flag = False
) -> Expr:
    """Running sums along `axis`, by default of the flattened `data`. Bools are counted in int64.

    With `exclusive`, each sum leaves out its own element.
    """
    if axis is None:
        data, axis = flatten(data), 0
    dtype = dtype or ("int64" if data.dtype == "bool" else data.dtype)
    terms = as_dtype_of(as_dtype_of(data, dtype), compute_dtype(dtype))
    if exclusive:
        shift, steps = [int(each == axis) for each in range(data.ndim)], [1] * data.ndim
        longer = [size + extra for size, extra in zip(data.shape, shift, strict=True)]
        terms = slice_(unslice(terms, shift, longer, steps), [0] * data.ndim, data.shape, steps)
    return as_dtype_of(running_sum(terms, axis), dtype)
