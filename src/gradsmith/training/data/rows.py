"""The rows of a step's arguments and results: their axis, joining them, and how few can train."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.ir import Array, Call, Dim, Shape, Var, postorder
from gradsmith.ir.dims import product, substitute, symbols_of
from gradsmith.ir.routine import Routine
from gradsmith.ops import op
from gradsmith.runtime.program import as_arguments, sizes_of


def axis_of_rows(shape: Shape, inputs: Sequence[Var]) -> int | None:
    """The axis of `shape` that grows with the batch, whose rows are those of the first input."""
    rows = next((param.shape[0] for param in inputs if param.ndim), 1)
    names = set(symbols_of([rows]))
    for axis, size in enumerate(shape):
        if names.intersection(symbols_of([size])):
            return axis
    if not shape:
        return None
    if isinstance(shape[0], int):
        return 0 if isinstance(rows, int) and shape[0] % max(rows, 1) == 0 else None
    return 0


def joined(parts: Sequence[Array], axis: int | None) -> Array | None:
    """Batches of one argument as one, or None if their other axes differ.

    An argument with no rows, such as class weights, is taken from the first.
    """
    if axis is None or len(parts) == 1:
        return parts[0]
    if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) > 1:
        return None
    return np.concatenate(parts, axis)


def refuses_one_row(train: Routine, batch: Sequence[Any]) -> bool:
    """Whether `train` cannot take a single row of `batch`, as with batch norm over features."""
    params = train.arguments
    rows = symbols_of(next((param.shape[:1] for param in params if param.ndim), ()))
    if len(rows) != 1:
        return False
    sizes = sizes_of(params, [array.shape for array in as_arguments(params, batch)])
    sizes[rows[0]] = 1
    calls = (node for node in postorder([train.graph.result]) if isinstance(node, Call))
    margins = (substitute(margin, sizes) for margin in set(map(_margin, calls)))
    return any(isinstance(margin, int) and margin < 0 for margin in margins)


def _margin(call: Call) -> Dim:
    """A size that `call` needs to be at least 0."""
    if call.op is op.nn.batch_norm and call.attrs.training:
        sizes = enumerate(call.args[0].shape)
        return product(size for axis, size in sizes if axis != call.attrs.axis) - 2
    return call.attrs.margin if call.op is op.require else 0
