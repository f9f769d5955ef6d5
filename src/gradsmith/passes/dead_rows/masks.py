"""The masks that say which rows are read: where they arise, and how slices move them."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from gradsmith.ir import Call, Expr, Shape, TensorType, Var, const
from gradsmith.ir.dims import product, provably_nonnegative
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.graph import is_call
from gradsmith.ops import op
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.nn.common import never_empty
from gradsmith.ops.primitives.slices import Lattice
from gradsmith.ops.primitives.views import unstretched
from gradsmith.ops.tensor.shapes import reshaped
from gradsmith.passes.dead_rows.access import Axes
from gradsmith.passes.patterns.attention import HIDING
from gradsmith.passes.simplify import Simplifier

_LIGHT = (Kind.ELEMENTWISE, Kind.REINDEX, Kind.REDUCE, Kind.GATHER, Kind.SCAN, Kind.CHECK)


class Demand(NamedTuple):
    """The rows, on `axes`, for which any of `masks` is true. Each mask is flat."""

    axes: Axes
    masks: tuple[Expr, ...]


class Masks:
    """Makes masks out of the batch alone. Equal ones are one node, so that layers share them."""

    def __init__(self, order: Sequence[Expr], trained: Collection[Expr]) -> None:
        self._plain: set[Expr] = set()  # the nodes that no layer of the model lies before
        for node in order:
            is_light = not isinstance(node, Call) or kind_of(node) in _LIGHT
            is_light |= isinstance(node.type, TensorType) and not is_float(node.dtype)
            is_light &= not is_call(node, op.grad.placeholder)  # its value is not yet known
            if is_light and node not in trained and self._plain.issuperset(node.args):
                self._plain.add(node)
        self._canonical = Simplifier().visit

    def _demand(self, mask: Expr, shape: Shape, axes: Sequence[int] | None = None) -> Demand | None:
        """The rows of a tensor of `shape` for a `mask` that broadcasts to it."""
        mask = unstretched(self._canonical(mask))
        mask = reshaped(mask, (1,) * (len(shape) - mask.ndim) + mask.shape)
        varying = [axis for axis, size in enumerate(mask.shape) if size != 1]
        if not varying:
            return None
        # With the axes before them, so that masks of positions agree with those of tokens.
        axes = [axis for axis in axes or range(varying[-1] + 1) if shape[axis] != 1]
        sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        flat = op.reshape(op.broadcast_to(mask, sizes), (product(sizes),))
        return Demand(tuple(axes), (self._canonical(flat),))

    def of_operand(self, call: Call, position: int) -> Demand | None:
        """The rows of an operand that a `where`, or a product with a mask, does not discard."""
        if call.args[position].shape != call.shape or call.args[position] in self._plain:
            return None
        if call.op is op.where and position and (mask := call.args[0]) in self._plain:
            return self._demand(mask if position == 1 else op.logical_not(mask), call.shape)
        if call.op is op.multiply and (mask := call.args[1 - position]) in self._plain:
            return self._demand(op.not_equal(mask, 0), call.shape) if _is_whole(mask) else None
        return None

    def of_slice(self, call: Call) -> Demand | None:
        """The rows that a slice keeps, if those are few."""
        rules = Lattice.of(call)
        axes = [a for a in range(call.ndim - 1) if _is_few(call.shape[a], rules.x.shape[a])]
        if not axes:
            return None
        kept = [size if axis <= axes[-1] else 1 for axis, size in enumerate(call.shape)]
        every = op.broadcast_to(const(True), kept)
        rows = range(axes[-1] + 1)
        return self._demand(_unsliced(every, rules, rows), rules.x.shape, rows)

    def through_slice(self, call: Call, demand: Demand) -> Demand | None:
        rules, axes = Lattice.of(call), demand.axes
        # An axis of size 1 counts no rows: it may be all that a sum over them has left.
        if list(axes) != sorted(axes) or any(rules.x.shape[axis] == 1 for axis in axes):
            return None
        kept = [size if axis in axes else 1 for axis, size in enumerate(call.shape)]
        masks = (_unsliced(op.reshape(mask, kept), rules, axes) for mask in demand.masks)
        flat = (op.reshape(mask, (mask.tensor_type.size,)) for mask in masks)
        return Demand(axes, tuple(map(self._canonical, flat)))

    def of_keys(self, call: Call) -> Demand | None:
        """The keys to which the bias of an attention leaves any weight."""
        operands: Any = call.operands()
        q, k, bias = operands["q"], operands["k"], operands["bias"]
        if bias not in self._plain or bias.shape[3] == 1:
            return None
        bias = op.stop_gradient(bias)
        if (diagonal := call.attrs.diagonal) is not None:
            seen = op.iota(k.shape[1]) <= op.expand_dims(op.iota(q.shape[1]), 1) + diagonal
            bias = op.where(seen, bias, -math.inf)
        # In a row that is all as low, every key has weight. A NaN hides nothing.
        best = op.max(never_empty(bias), 3, True)
        hidden = (bias < best + HIDING) | op.equal(bias, -math.inf)
        visible = op.sum(op.logical_not(hidden).astype("int32"), (1, 2)) > 0
        return self._demand(op.reshape(visible, (*visible.shape, 1, 1)), k.shape, (0, 1))


def _unsliced(mask: Expr, rules: Lattice, axes: Collection[int]) -> Expr:
    """A `mask` of the rows of a slice, as one of the rows of what was sliced."""
    spans = zip(rules.starts, rules.x.shape, rules.steps, strict=True)
    starts, shape, steps = zip(
        *(span if axis in axes else (0, 1, 1) for axis, span in enumerate(spans)), strict=True
    )
    return op.unslice(mask, starts, shape, steps)


def _is_few(count: Any, size: Any) -> bool:
    if isinstance(count, int) and not isinstance(size, int):
        return True
    return count != size and provably_nonnegative(size - 2 * count)


def _is_whole(mask: Expr) -> bool:
    """Whether `mask` was made of integers or bools, and so is likely to hold zeros."""
    while is_float(mask.dtype) and not isinstance(mask, Var) and len(mask.args) == 1:
        if not (is_call(mask, op.astype) or kind_of(mask) is Kind.REINDEX):
            return False
        mask = mask.args[0]
    return not is_float(mask.dtype)
