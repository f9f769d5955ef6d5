"""Reductions, scans and selections along an axis."""

from collections.abc import Callable, Sequence
from typing import Any

from gradsmith.errors import ShapeError
from gradsmith.frontends.formulas import norm
from gradsmith.frontends.onnx.converters.axes import widened
from gradsmith.frontends.onnx.node import Node, converts, converts_each, fixed
from gradsmith.ir import Expr, const
from gradsmith.ir.dims import product
from gradsmith.ir.dtypes import compute_dtype, is_float, limits
from gradsmith.ops import op
from gradsmith.ops.attributes import axis_set, wrap_axis
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.tensor.slicing import padded


def _mean(x: Expr, axes: Sequence[int], keepdims: bool) -> Any:
    if is_float(x.dtype):
        return op.mean(x, axes, keepdims)
    return op.sum(x, axes, keepdims) / product(x.shape[axis] for axis in axes)


Reducer = Callable[[Expr, Sequence[int], bool], Any]


def _or_if_empty(name: str, end: int) -> Reducer:
    """A reduction that gives an end of the dtype's range when there is nothing to reduce."""

    def reducer(x: Expr, axes: Sequence[int], keepdims: bool) -> Any:
        if all(x.shape[axis] != 0 for axis in axes):
            return getattr(op, name)(x, axes, keepdims)
        shape = op.sum(x.astype("float32"), axes, keepdims).shape
        return op.broadcast_to(const(limits(x.dtype)[end], x.dtype), shape)

    return reducer


def _real(reducer: Reducer) -> Reducer:
    """`reducer`, rounded only once; for integers too, whose result is cut to a whole number."""

    def through_floats(x: Expr, axes: Sequence[int], keepdims: bool) -> Any:
        real = as_dtype_of(x, compute_dtype(x.dtype) if is_float(x.dtype) else "float64")
        return as_dtype_of(reducer(real, axes, keepdims), x.dtype)

    return through_floats


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": op.sum,
    "ReduceProd": op.prod,
    "ReduceMean": _mean,
    "ReduceMax": _or_if_empty("max", 0),
    "ReduceMin": _or_if_empty("min", 1),
    "ReduceL1": lambda x, *over: norm(x, 1, *over),
    "ReduceL2": _real(lambda x, *over: norm(x, 2, *over)),
    "ReduceSumSquare": lambda x, *over: op.sum(x * x, *over),
    "ReduceLogSum": _real(lambda x, *over: op.log(op.sum(x, *over))),
    "ReduceLogSumExp": _real(_or_if_empty("logsumexp", 0)),
}


@converts_each(_REDUCERS)
def reduction(reducer: Reducer, node: Node, x: Expr, axes: Expr | None = None) -> Any:
    listed = [] if axes is not None and axes.shape == (0,) else node.ints(axes, "axes")
    over = axis_set(listed or ([] if node.get("noop_with_empty_axes") else None), x)
    return reducer(x, over, bool(node["keepdims"]))


@converts_each({"ArgMax": op.argmax, "ArgMin": op.argmin})
def position_of(find: Callable[..., Expr], node: Node, x: Expr) -> Any:
    axis, keepdims = node.axis(x.ndim), bool(node["keepdims"])
    if not node.get("select_last_index"):
        return find(x, axis, keepdims)
    return op.subtract(x.shape[axis] - 1, find(op.flip(x, axis), axis, keepdims))


@converts("TopK")
def top_k(node: Node, x: Expr, k: Expr) -> Any:
    axis, count = node.axis(x.ndim), int(node.constant(k, "k").item())
    if count < 0:
        raise ShapeError(f"k is {count}")
    node.sizes.assume(x.shape[axis] - count, f"cannot take {count} values of {{}}", [x.shape[axis]])
    return tuple(op.topk(x, count, axis, "both", bool(node["largest"]), "int64"))


def _shifted(x: Expr, axis: int, distance: int, value: float, backward: bool) -> Any:
    """`x` moved by `distance` along `axis`, with `value` in the gap."""
    return padded(x, [axis], [-distance, distance] if backward else [distance, -distance], value)


@converts("CumSum")
def cumulative_sum(node: Node, x: Expr, axis_operand: Expr) -> Any:
    axis = wrap_axis(int(node.constant(axis_operand, "an axis").item()), x.ndim)
    backward = bool(node["reverse"])
    terms = _shifted(x, axis, 1, 0, backward) if node["exclusive"] else x
    return op.running_sum(terms, axis, backward)


@converts("CumProd")
def cumulative_product(node: Node, x: Expr, axis_operand: Expr) -> Any:
    axis = wrap_axis(int(node.constant(axis_operand, "an axis").item()), x.ndim)
    backward, size = bool(node["reverse"]), fixed(x.shape[axis], "length")

    def scan(x: Expr) -> Expr:
        y = _shifted(x, axis, 1, 1, backward) if node["exclusive"] else x
        for doubling in range(max(size - 1, 0).bit_length()):
            y = y * _shifted(y, axis, 1 << doubling, 1, backward)
        return y

    return widened(scan, x)
