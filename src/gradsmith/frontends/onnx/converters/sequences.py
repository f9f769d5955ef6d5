"""Sequences and optionals. A sequence is a list, unless a loop appends to it."""

from typing import Any

from gradsmith.errors import InvalidValueError, OutOfRangeError, UnsupportedError
from gradsmith.frontends.folding import tensor_of
from gradsmith.frontends.onnx.converters.axes import joined, stacked, unstacked
from gradsmith.frontends.onnx.converters.shapes import split_into
from gradsmith.frontends.onnx.node import (
    Collected,
    Growing,
    Node,
    Value,
    add_converters,
    converts,
    fixed,
)
from gradsmith.ir import Dim, Expr, const
from gradsmith.ir.types import replaced
from gradsmith.ops import op
from gradsmith.ops.tensor.shapes import moved

MOST_UNROLLED = 4096  # each step is a copy of the body in the graph, so compiling takes ever longer


def steps_to_unroll(count: Dim, most: int = MOST_UNROLLED) -> int:
    steps = fixed(count, "length")
    if steps > most:
        raise UnsupportedError(f"with more than {most} steps")
    return steps


def _index(node: Node, position: Expr | None, length: int, past_end: bool = False) -> int:
    """A place in a sequence, by default the last."""
    last = length if past_end else length - 1
    index = last if position is None else int(node.constant(position, "a position").item())
    if not -length <= index <= last:
        raise OutOfRangeError(f"a sequence of {length} has no position {index}")
    return index + length if index < 0 else index


add_converters(
    SequenceEmpty=lambda node: [],
    SequenceConstruct=lambda node, *inputs: list(inputs),
    OptionalHasElement=lambda node, value=None: const(value is not None),
)


def _listed(items: Any) -> list[Expr]:
    """The tensors of a sequence, one by one."""
    if isinstance(items, Collected):
        return unstacked(items.steps, 0, steps_to_unroll(items.steps.shape[0]))
    if isinstance(items, Growing):
        raise UnsupportedError("on a sequence that its loop is still appending to")
    return list(items)


@converts("SequenceLength")
def sequence_length(node: Node, items: Value) -> Any:
    return tensor_of(items.steps.shape[0] if isinstance(items, Collected) else len(_listed(items)))


@converts("SequenceAt")
def sequence_at(node: Node, items: Value, position: Expr) -> Any:
    if isinstance(items, Collected):
        return op.take(items.steps, op.reshape(position, ()), 0)
    return (items := _listed(items))[_index(node, position, len(items))]


@converts("SequenceInsert")
def sequence_insert(node: Node, items: Value, x: Expr, position: Expr | None = None) -> Any:
    if isinstance(items, Growing) and position is None:
        return Growing(items, x)
    items = _listed(items)
    index = _index(node, position, len(items), past_end=True)
    return [*items[:index], x, *items[index:]]


@converts("SequenceErase")
def sequence_erase(node: Node, items: Value, position: Expr | None = None) -> Any:
    items = _listed(items)
    index = _index(node, position, len(items))
    return [*items[:index], *items[index + 1 :]]


@converts("SplitToSequence")
def split_to_sequence(node: Node, x: Expr, lengths: Expr | None = None) -> Any:
    axis = node.axis(x.ndim)
    if lengths is not None and lengths.ndim:
        return split_into(node, x, axis, node.dims(lengths, "lengths"))
    each = 1 if lengths is None else int(node.constant(lengths, "a length").item())
    if each < 1:
        raise InvalidValueError(f"a piece cannot have the size {each}")
    whole, rest = divmod(fixed(x.shape[axis], "length"), each)
    parts = split_into(node, x, axis, [each] * steps_to_unroll(whole) + [rest] * bool(rest))
    squeezed = lengths is None and not node["keepdims"]
    return [op.squeeze(part, axis) for part in parts] if squeezed else parts


@converts("ConcatFromSequence")
def concat_from_sequence(node: Node, items: Value) -> Any:
    if isinstance(items, Collected):
        axis = node.axis(items.steps.ndim - 1 + bool(node["new_axis"]))
        y, (steps, *shape) = moved(items.steps, 0, axis), items.steps.shape
        return y if node["new_axis"] else op.reshape(y, replaced(shape, axis, steps * shape[axis]))
    items = _listed(items)
    join = stacked if node["new_axis"] else joined
    return join(node.sizes, items, node.axis(items[0].ndim + bool(node["new_axis"])))


@converts("OptionalGetElement")
def optional_get_element(node: Node, value: Value) -> Value:
    if value is None:
        raise InvalidValueError("the optional is empty")
    return value
