"""Branches, loops, sequences and optionals. Loops are unrolled, and sequences are lists."""

from collections.abc import Callable, Sequence
from typing import Any

from gradsmith.errors import InvalidValueError, OutOfRangeError, UnsupportedError
from gradsmith.frontends.onnx.converters.axes import joined, stacked, unstacked
from gradsmith.frontends.onnx.converters.shapes import split_into
from gradsmith.frontends.onnx.node import Node, Value, add_converters, converts, fixed
from gradsmith.ir import Dim, Expr, const
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.types import same_type
from gradsmith.ops import op
from gradsmith.ops.attributes import wrap_axis

_MOST_STEPS = 4096  # each is a copy of the body in the graph, so compiling takes ever longer


def steps_to_unroll(count: Dim) -> int:
    steps = fixed(count, "length")
    if steps > _MOST_STEPS:
        raise UnsupportedError(f"with more than {_MOST_STEPS} steps")
    return steps


@converts("If")
def if_(node: Node, condition: Expr) -> Any:
    known = node.weights.resolve(condition)
    if known is not None:
        return tuple(node.run(node["then_branch" if known.item() else "else_branch"], []))
    taken = op.reshape(condition, ())

    def guard(active: Expr) -> Callable[[Expr], Expr]:
        # Both branches run. The idle one may compute NaN, which must not reach any gradient.
        def guarded(x: Expr) -> Any:
            if not is_float(x.dtype) or node.weights.folder.value(x) is not None:
                return x
            return op.where(active, x, op.stop_gradient(x))

        return guarded

    yes = node.run(node["then_branch"], [], guard(taken))
    no = node.run(node["else_branch"], [], guard(op.logical_not(taken)))
    pairs = list(zip(yes, no, strict=True))
    if not all(
        isinstance(a, Expr) and isinstance(b, Expr) and same_type(a.type, b.type) for a, b in pairs
    ):
        raise UnsupportedError("whose branches differ in shape and are chosen as the model runs")
    return tuple(op.where(taken, a, b) for a, b in pairs)


def _histories(rows: Sequence[Sequence[Expr]], count: int) -> list[list[Expr]]:
    if count and not rows:
        raise UnsupportedError("that collects outputs from no steps")
    return [list(column) for column in zip(*rows, strict=True)]


@converts("Loop")
def loop(node: Node, limit: Expr | None, condition: Expr | None, *initial: Value) -> Any:
    steps = None if limit is None else fixed(node.dims(limit, "a trip count")[0], "trip count")
    carried, rows = list(initial), list[list[Expr]]()
    going = const(True) if condition is None else condition
    while steps is None or len(rows) < steps:
        if condition is not None and not node.constant(going, "a condition").item():
            break
        steps_to_unroll(len(rows) + 1)
        going, *results = node.run(node["body"], [const(len(rows), "int64"), going, *carried])
        carried = results[: len(initial)]
        rows.append(results[len(initial) :])
    histories = _histories(rows, len(node.outputs) - len(initial))
    return *carried, *(stacked(node.sizes, history, 0) for history in histories)


@converts("Scan")
def scan(node: Node, *inputs: Expr) -> Any:
    count = len(inputs) - node["num_scan_inputs"]
    carried, scanned = list(inputs[:count]), inputs[count:]

    def option(name: str, index: int) -> int:
        return int(node[name][index]) if name in node.attributes else 0

    columns = []
    for index, x in enumerate(scanned):
        axis = wrap_axis(option("scan_input_axes", index), x.ndim)
        column = unstacked(x, axis, steps_to_unroll(x.shape[axis]))
        columns.append(column[::-1] if option("scan_input_directions", index) else column)
    rows = []
    for elements in zip(*columns, strict=True):
        results = node.run(node["body"], [*carried, *elements])
        carried = results[:count]
        rows.append(results[count:])
    collected = [
        stacked(
            node.sizes,
            history[::-1] if option("scan_output_directions", index) else history,
            wrap_axis(option("scan_output_axes", index), history[0].ndim + 1),
        )
        for index, history in enumerate(_histories(rows, len(node.outputs) - count))
    ]
    return *carried, *collected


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
    SequenceLength=lambda node, items: const(len(items), "int64"),
    SequenceAt=lambda node, items, position: items[_index(node, position, len(items))],
    OptionalHasElement=lambda node, value=None: const(value is not None),
)


@converts("SequenceInsert")
def sequence_insert(node: Node, items: list[Expr], x: Expr, position: Expr | None = None) -> Any:
    index = _index(node, position, len(items), past_end=True)
    return [*items[:index], x, *items[index:]]


@converts("SequenceErase")
def sequence_erase(node: Node, items: list[Expr], position: Expr | None = None) -> Any:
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
def concat_from_sequence(node: Node, items: list[Expr]) -> Any:
    join = stacked if node["new_axis"] else joined
    return join(node.sizes, items, node.axis(items[0].ndim + bool(node["new_axis"])))


@converts("OptionalGetElement")
def optional_get_element(node: Node, value: Value) -> Value:
    if value is None:
        raise InvalidValueError("the optional is empty")
    return value
