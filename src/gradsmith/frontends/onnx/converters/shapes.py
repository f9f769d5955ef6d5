"""Ops that make tensors, read their shapes, or rearrange them without looking at their values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.errors import InvalidValueError, ShapeError, UnsupportedError
from gradsmith.frontends.folding import Ratio, is_symbolic, tensor_of
from gradsmith.frontends.onnx.converters.axes import joined, pieces, widened
from gradsmith.frontends.onnx.node import Node, add_converters, converts
from gradsmith.frontends.onnx.protos import array_of, dtype_of
from gradsmith.frontends.onnx.resizing import resized_target
from gradsmith.frontends.onnx.sizes import broadcast_shape
from gradsmith.ir import Constant, Dim, Expr, const
from gradsmith.ir.dims import ceil_divide, dim_max, product
from gradsmith.ir.dtypes import is_float
from gradsmith.ops import op
from gradsmith.ops.attributes import axis_set, wrap_axis
from gradsmith.ops.tensor.shapes import positions

add_converters(
    Identity=lambda node, x: x,
    Optional=lambda node, x=None: x,
    Shape=lambda node, x: tensor_of(x.shape[node.get("start", 0) : node.get("end")]),
    Size=lambda node, x: tensor_of(x.tensor_type.size),
    Transpose=lambda node, x: op.permute_dims(x, node.get("perm")),
    Concat=lambda node, *inputs: joined(node.sizes, inputs, node.axis(inputs[0].ndim)),
)


@converts("Constant")
def constant(node: Node) -> Any:
    if len(node.attributes) != 1:
        raise InvalidValueError("it must have exactly one value")
    ((name, value),) = node.attributes.items()
    if name == "value":
        return Constant(array_of(value))
    if name.startswith(("value_int", "value_float")):
        return Constant(np.array(value, np.int64 if "int" in name else np.float32))
    raise UnsupportedError(f"with {name}")


@converts("ConstantOfShape")
def constant_of_shape(node: Node, shape: Expr) -> Any:
    value = array_of(node["value"]).reshape(()) if "value" in node.attributes else np.float32(0)
    return op.broadcast_to(const(value), node.dims(shape, "a shape"))


@converts("EyeLike")
def eye_like(node: Node, x: Expr) -> Any:
    dtype = dtype_of(node["dtype"]) if "dtype" in node.attributes else x.dtype
    return op.equal(positions(x.shape, 0) + node["k"], positions(x.shape, 1)).astype(dtype)


@converts("Range")
def range_(node: Node, start: Expr, limit: Expr, delta: Expr) -> Any:
    first, last = (node.known(each, "bounds") for each in (start, limit))
    step = node.constant(delta, "a step").item()
    if step == 0:
        raise InvalidValueError("the step is zero")
    count: Dim
    if is_float(start.dtype) and not is_symbolic(first) and not is_symbolic(last):
        count = math.ceil((float(last.item()) - float(first.item())) / float(step))
    else:
        count = -(-(Ratio.of(last.item()) - Ratio.of(first.item())) // Ratio.of(step)).top

    def values(origin: Expr) -> Any:
        steps = op.iota(dim_max(count, 0)).astype(origin.dtype)
        return (steps if step == 1 else steps * step) + op.reshape(origin, ())

    return widened(values, start)


@converts("Reshape")
def reshape(node: Node, x: Expr, shape: Expr) -> Any:
    sizes = node.dims(shape, "a shape")
    if not node.get("allowzero"):
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    exported = node.sizes.exported
    return op.reshape(x, resized_target(x.shape, sizes, exported) if exported else sizes)


@converts("Flatten")
def flatten(node: Node, x: Expr) -> Any:
    axis = x.ndim if node["axis"] == x.ndim else node.axis(x.ndim)
    return op.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@converts("Squeeze")
def squeeze(node: Node, x: Expr, axes: Expr | None = None) -> Any:
    listed = node.ints(axes, "axes")
    if not listed:
        # The rank must be the same for all sizes, and an exporter that meant a dynamic axis to go
        # would have named it.
        listed = [axis for axis, size in enumerate(x.shape) if size == 1]
    gone = axis_set(listed, x)
    x = node.sizes.fit(x, [1 if axis in gone else size for axis, size in enumerate(x.shape)])
    return op.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


@converts("Unsqueeze")
def unsqueeze(node: Node, x: Expr, axes: Expr | None = None) -> Any:
    listed = node.ints(axes, "axes") or []
    rank, sizes = x.ndim + len(listed), iter(x.shape)
    new = {wrap_axis(axis, rank) for axis in listed}
    if len(new) != len(listed):
        raise ShapeError(f"{listed} names an axis twice")
    return op.reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


@converts("Expand")
def expand(node: Node, x: Expr, shape: Expr) -> Any:
    sizes = tuple(node.dims(shape, "a shape"))
    x, like = node.sizes.broadcastable(x, op.broadcast_to(const(False), sizes))
    return op.broadcast_to(x, broadcast_shape(x.shape, like.shape))


@converts("Tile")
def tile(node: Node, x: Expr, repeats: Expr) -> Any:
    # Our op would take fewer counts than axes, and ONNX does not.
    pairs = zip(node.dims(repeats, "repeats"), x.shape, strict=True)
    return op.tile(x, [count for count, _ in pairs])


@converts("Split")
def split(node: Node, x: Expr, lengths: Expr | None = None) -> Any:
    axis, parts = node.axis(x.ndim), len(node.outputs)
    counts = node.get("split") if lengths is None else node.dims(lengths, "lengths")
    if not counts:
        if node.get("num_outputs", parts) != parts:
            raise InvalidValueError(f"num_outputs is {node['num_outputs']}, not {parts}")
        each = ceil_divide(x.shape[axis], parts)
        counts = [*[each] * (parts - 1), x.shape[axis] - each * (parts - 1)]
    return tuple(split_into(node, x, axis, counts))


def split_into(node: Node, x: Expr, axis: int, counts: Sequence[Dim]) -> list[Expr]:
    for count in counts:
        node.sizes.assume(count, "a piece cannot have the size {}", [count])
    return pieces(node.sizes.fit_axis(x, axis, sum(counts)), axis, counts)


@converts("DepthToSpace")
def depth_to_space(node: Node, x: Expr) -> Any:
    (n, c, h, w), b = x.shape, node["blocksize"]
    if node.choice("mode", "DCR", "CRD") == "DCR":
        y = op.permute_dims(op.reshape(x, (n, b, b, c // (b * b), h, w)), (0, 3, 4, 1, 5, 2))
    else:
        y = op.permute_dims(op.reshape(x, (n, c // (b * b), b, b, h, w)), (0, 1, 4, 2, 5, 3))
    return op.reshape(y, (n, c // (b * b), h * b, w * b))


@converts("SpaceToDepth")
def space_to_depth(node: Node, x: Expr) -> Any:
    (n, c, h, w), b = x.shape, node["blocksize"]
    channels_first = node.choice("mode", "DCR", "CRD") == "CRD"
    order = (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4)
    y = op.permute_dims(op.reshape(x, (n, c, h // b, b, w // b, b)), order)
    return op.reshape(y, (n, c * b * b, h // b, w // b))


@converts("Trilu")
def triangle(node: Node, x: Expr, k: Expr | None = None) -> Any:
    offset = positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0)
    diagonal = 0 if k is None else op.reshape(k, ())
    return op.where(
        offset >= diagonal if node["upper"] else offset <= diagonal, x, const(0, x.dtype)
    )
