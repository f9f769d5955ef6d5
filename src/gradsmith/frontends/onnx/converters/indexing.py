"""Gathers and scatters."""

from functools import partial
from typing import Any

from gradsmith.frontends.formulas import span
from gradsmith.frontends.onnx.converters.axes import unstacked
from gradsmith.frontends.onnx.node import Node, converts
from gradsmith.ir import Constant, Expr
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.types import replaced
from gradsmith.ops import op
from gradsmith.ops.attributes import wrap_axis
from gradsmith.ops.nn.common import along
from gradsmith.ops.tensor.shapes import positions


@converts("Gather")
def gather(node: Node, x: Expr, indices: Expr) -> Any:
    axis = node.axis(x.ndim)
    if isinstance(indices, Constant) and indices.ndim == 0:  # a view, with no scatter as gradient
        index = int(indices.data)
        return op.squeeze(span(x, axis, index + x.shape[axis] if index < 0 else index, 1), axis)
    return op.take(x, indices, axis)


@converts("GatherElements")
def gather_elements(node: Node, x: Expr, indices: Expr) -> Any:
    return op.gather_elements(x, indices, node["axis"])


@converts("GatherND")
def gather_nd(node: Node, x: Expr, indices: Expr) -> Any:
    batch = node.get("batch_dims", 0)
    return op.gather_nd(x, node.sizes.fit(indices, x.shape[:batch] + indices.shape[batch:]), batch)


def _scattered(node: Node, scatter: Any, x: Expr, indices: Expr, updates: Expr) -> Any:
    """The op `scatter` with the node's reduction."""
    reduction = node.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    if reduction == "mean" and not is_float(x.dtype):
        wide, terms = x.astype("int64"), updates.astype("int64")
        counts = scatter(op.ones_like(wide), indices, op.ones_like(terms), reduction="add")
        return (scatter(wide, indices, terms, reduction="add") // counts).astype(x.dtype)
    return scatter(x, indices, updates, reduction="update" if reduction == "none" else reduction)


@converts("ScatterElements", "Scatter")
def scatter_elements(node: Node, x: Expr, indices: Expr, updates: Expr) -> Any:
    scatter = partial(op.scatter_elements, axis=node["axis"])
    return _scattered(node, scatter, x, indices, node.sizes.fit(updates, indices.shape))


@converts("ScatterND")
def scatter_nd(node: Node, x: Expr, indices: Expr, updates: Expr) -> Any:
    updates = node.sizes.fit(updates, op.gather_nd(x, indices).shape)
    return _scattered(node, op.scatter_nd, x, indices, updates)


@converts("TensorScatter")
def tensor_scatter(node: Node, cache: Expr, update: Expr, starts: Expr | None = None) -> Any:
    axis = node.axis(cache.ndim)
    update = node.sizes.fit(update, replaced(cache.shape, axis, update.shape[axis]))
    places = positions(update.shape, axis)
    if starts is not None:
        places = places + along(node.sizes.fit(starts, cache.shape[:1]), 0, cache.ndim)
    if node.choice("mode", "linear", "circular") == "circular":
        places = places % cache.shape[axis]
    return op.scatter_elements(cache, op.broadcast_to(places, update.shape), update, axis)


@converts("OneHot")
def one_hot(node: Node, indices: Expr, depth: Expr, values: Expr) -> Any:
    # Unlike our labels, an index here may count from the end, or name no class at all.
    (classes,), axis = node.dims(depth, "a depth"), node.axis(indices.ndim + 1)
    labels = op.expand_dims(indices.astype("int64"), axis)
    labels = op.where(labels < 0, labels + classes, labels)
    off, on = unstacked(op.reshape(values, (2,)), 0, 2)
    return op.where(op.equal(labels, along(op.iota(classes), axis, labels.ndim)), on, off)


@converts("ReverseSequence")
def reverse_sequence(node: Node, x: Expr, lengths: Expr) -> Any:
    time, batch = (wrap_axis(node[name], x.ndim) for name in ("time_axis", "batch_axis"))
    lengths = node.sizes.fit(lengths, [x.shape[batch]])
    ends = along(op.check_index(lengths, x.shape[time] + 1, what="length"), batch, x.ndim)
    steps = positions(x.shape, time)
    sources = op.where(steps < ends, ends - 1 - steps, steps)
    return op.gather_elements(x, op.broadcast_to(sources, x.shape), time)
