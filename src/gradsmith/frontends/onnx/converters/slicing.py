"""Slices and padding."""

from typing import Any

from gradsmith.frontends.folding import is_symbolic
from gradsmith.frontends.formulas import span
from gradsmith.frontends.onnx.node import Node, converts
from gradsmith.frontends.trip_counts import base_and_offset
from gradsmith.ir import Dim, Expr, const
from gradsmith.ir.dims import dim_max, dim_min
from gradsmith.ir.dtypes import is_float, is_integer
from gradsmith.ops import op
from gradsmith.ops.attributes import axis_list
from gradsmith.ops.tensor.indexing import gather_along
from gradsmith.ops.tensor.slicing import padded

_ENDLESS = (1 << 31) - 2  # exporters write "to the end" as the largest int32 or int64
_PAD_MODES = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}


def _sliced(x: Expr, axis: int, start: Dim, end: Dim, step: int) -> Any:
    size = x.shape[axis]
    if step < 0 and start != -1:  # from before the axis, ONNX takes element 0 and Python nothing
        start = 0 if isinstance(start, int) and start <= -_ENDLESS else dim_max(start, -size)
    if isinstance(size, int):
        return op.strided_slice(x, [axis], [start], [end], [step])
    endless = isinstance(end, int) and abs(end) >= _ENDLESS and (end > 0) == (step > 0)
    if isinstance(start, int) and step > 0 and (endless if start == -1 else end == start + 1):
        # One element must have the literal size 1 to broadcast. The slice checks that it exists.
        return span(x, axis, start + size if start < 0 else start, 1)
    return op.strided_slice(x, [axis], [start], [None if endless else end], [step])


@converts("Slice")
def slice_(
    node: Node,
    x: Expr,
    starts: Expr,
    ends: Expr,
    axes: Expr | None = None,
    steps: Expr | None = None,
) -> Any:
    if starts.shape == (1,) and node.weights.resolve(starts) is None:
        (base, first), (other, last) = base_and_offset(starts), base_and_offset(ends)
        is_window = base is other and is_integer(base.dtype) and last > first
        if is_window and node.ints(steps, "steps") in (None, [1]):
            # A window that moves, as in a loop. Its size is fixed, so it must fit in the axis.
            (axis,) = axis_list(node.ints(axes, "axes") or [0], x)
            places = op.check_index(op.iota(last - first) + starts.astype("int64"), x.shape[axis])
            return gather_along(x, places, axis)
    begin, finish = node.dims(starts, "starts"), node.dims(ends, "ends")
    listed = axis_list(node.ints(axes, "axes") or range(len(begin)), x)
    strides = node.ints(steps, "steps") or [1] * len(begin)
    for bounds in zip(listed, begin, finish, strides, strict=True):
        x = _sliced(x, *bounds)
    return x


@converts("Pad")
def pad(
    node: Node, x: Expr, pads: Expr, value: Expr | None = None, axes: Expr | None = None
) -> Any:
    listed = axis_list(range(x.ndim) if axes is None else node.ints(axes, "axes"), x)
    widths = node.dims(pads, "pads")
    mode = _PAD_MODES[node.choice("mode", *_PAD_MODES)]
    if mode != "constant":  # ONNX crops first, so that what is cut off is not reflected back in
        cuts = [dim_min(width, 0) for width in widths]
        x, widths = padded(x, listed, cuts), [dim_max(width, 0) for width in widths]
    pairs: list[Any] = [(0, 0)] * x.ndim
    for axis, *pair in zip(listed, widths[: len(listed)], widths[len(listed) :], strict=True):
        pairs[axis] = pair
    if mode != "constant" or value is None or value.shape == (0,):
        return op.pad(x, pairs, mode)
    known = node.weights.folder.value(value)
    # The op takes its value as a float, which cannot hold every int64.
    if known is not None and not is_symbolic(known) and (is_float(x.dtype) or not known.any()):
        return op.pad(x, pairs, mode, float(known.item()))
    inside = op.pad(op.broadcast_to(const(True), x.shape), pairs)
    return op.where(inside, op.pad(x, pairs), op.reshape(value, ()))
