"""Matching the steps of an unrolled loop. A *column* has one node of each step, all in one role.

The body gets a node for each column, which at step k computes what the column's k-th node does.
"""

from collections.abc import Container, Mapping, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from gradsmith.ir import Call, Constant, Expr, TensorType, Tuple, TupleItem, Var, rewrite
from gradsmith.ir.graph import holder, is_call, postorder
from gradsmith.ir.types import replaced
from gradsmith.ops import op
from gradsmith.ops.composite import Composite, expand
from gradsmith.ops.custom_gradient import custom, placeholder
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.gradient import vjp
from gradsmith.ops.primitive import rules_of
from gradsmith.ops.primitives.markers import Identity
from gradsmith.ops.tensor.shapes import moved
from gradsmith.passes.autodiff.adjoints import holds_floats
from gradsmith.passes.loops.repeats import label_of

Column: TypeAlias = tuple[Expr, ...]
_MOVABLE = (op.stop_gradient, op.check_index, op.require, op.scan, custom, placeholder)


class GradientPaths:
    """Which nodes of a graph its `grad` nodes are by, and which each of them passes through."""

    def __init__(self, order: Sequence[Expr]) -> None:
        self._wrt: set[Expr] = set()  # but for those whose gradients nothing reads
        for node in order:
            for call in (arg for arg in node.args if is_call(arg, vjp)):
                wrt = call.operands()["wrt"]
                read = [wrt[node.index]] if isinstance(node, TupleItem) else wrt
                self._wrt.update(holder(value)[0] for value in read)
        ends = {x for x in order if is_call(x, op.stop_gradient) or not holds_floats(x.type)}
        outputs = (x.operands()["outputs"] for x in order if is_call(x, vjp))
        self._paths = [set(postorder(each, stop=ends)) for each in outputs]

    def treat_alike(self, column: Column) -> bool:
        """A loop gives every step a gradient, and one of zero would meet any infinite slope."""
        all_or_none = (path.issuperset(column) or path.isdisjoint(column) for path in self._paths)
        return self._wrt.isdisjoint(column) and all(all_or_none)


class StepMatch:
    """The columns found so far, by role. `steps` has the number of the step that needs a node."""

    def __init__(self, steps: Mapping[Expr, int], first: int, gradients: GradientPaths) -> None:
        self._steps, self._first, self._gradients = steps, first, gradients
        self.computed: dict[Column, list[Column]] = {}  # each with the columns of its operands
        self.fixed: set[Column] = set()
        self.xs: dict[Column, Expr] = {}  # each stacked, at no cost
        self.carries: dict[Column, Column] = {}  # each with the column that is one step ahead

    def __contains__(self, column: object) -> bool:
        return any(column in role for role in (self.computed, self.fixed, self.xs, self.carries))

    def add(self, root: Column, independent: Container[Expr] | None = None) -> bool:
        """Add `root` and what it needs, if every step is alike. If not, nothing is added.

        With `independent`, any other new columns must be of those nodes.
        """
        computed: dict[Column, list[Column]] = {}
        fixed, xs, lagging = set[Column](), dict[Column, Expr](), list[Column]()
        pending, seen = [root], {root}
        while pending:
            column = pending.pop()
            if column in self:
                continue
            if independent is not None and column is not root and column[-1] not in independent:
                return False
            if _is_fixed(column):
                fixed.add(column)
            elif self._lag(column) == 1 and isinstance(column[0].type, TensorType):
                lagging.append(column)
            elif not self._gradients.treat_alike(column):
                return False
            elif (stack := _stacked(column)) is not None:
                xs[column] = stack
            elif self._lag(column) in (0, None) and _are_alike(column):
                computed[column] = list(zip(*(node.args for node in column), strict=True))
                pending += [each for each in computed[column] if each not in seen]
                seen.update(computed[column])
            else:
                return False
        ahead = {x[:-1]: x for role in (self.computed, self.xs, computed, xs) for x in role}
        if any(x[1:] not in ahead or x[0].type != x[1].type for x in lagging):
            return False
        # A rule finds its placeholders by identity, so each needs one node in the body.
        marks = [x for each in (*self.computed, *computed) for x in each if is_call(x, placeholder)]
        if len(set(marks)) < len(marks) or any(
            is_call(x[-1], placeholder) for x in (*fixed, *lagging)
        ):
            return False
        self.computed |= computed
        self.fixed |= fixed
        self.xs |= xs
        self.carries |= {column: ahead[column[1:]] for column in lagging}
        return True

    def _lag(self, column: Column) -> int | None:
        """How many steps earlier its nodes are first needed, if that is within the loop."""
        step = self._steps.get(column[-1], self._first)
        return self._first + len(column) - 1 - step if step > self._first else None


def _is_fixed(column: Column) -> bool:
    first = column[0]
    if isinstance(first, Constant):
        same = (isinstance(x, Constant) and x.type == first.type for x in column)
        return all(same) and len({x.data.tobytes() for x in set(column)}) == 1  # type: ignore[attr-defined]
    return all(node is first for node in column)


def _are_alike(column: Column) -> bool:
    first, label = column[0], label_of(column[0])
    if isinstance(first, Call) and not isinstance(first.op, Composite):
        # Markers mean something by where they stand, and opaque ops may too.
        is_marker = isinstance(rules_of(first), Identity) or kind_of(first) is Kind.OPAQUE
        if is_marker and first.op not in _MOVABLE:
            return False
    return all(label_of(node) == label for node in column)


def _stacked(column: Column) -> Expr | None:
    """The nodes along a new first axis, if they are constants or regular slices of one tensor."""
    if any(node.type != column[0].type for node in column):
        return None
    if all(isinstance(node, Constant) for node in column):
        return Constant(np.stack([node.data for node in column if isinstance(node, Constant)]))
    calls = [node.args[0] if isinstance(node, TupleItem) else node for node in column]
    if len(calls[0].args) != 1 or any(call.args != calls[0].args for call in calls):
        return None
    (source,), variable = calls[0].args, Var("source", calls[0].args[0].type)
    if label_of(column[0]) == label_of(column[1]):
        return None
    parts = expand(rewrite(Tuple(column), replace={source: variable})).args
    slices = [part for part in parts if is_call(part, op.slice) and part.args[0] is variable]
    return _stacked_slices(source, slices) if len(slices) == len(column) else None


def _stacked_slices(source: Expr, slices: Sequence[Call]) -> Expr | None:
    first, count = slices[0], len(slices)
    starts, shape, steps = first.attrs.starts, first.shape, first.attrs.steps
    pairs = pairwise(each.attrs.starts for each in slices)
    moves = {tuple(b - a for a, b in zip(*pair, strict=True)) for pair in pairs}
    axes = [
        (axis, distance) for move in moves for axis, distance in enumerate(move) if distance != 0
    ]
    if len(moves) != 1 or len(axes) != 1 or any(each.attrs.steps != steps for each in slices):
        return None
    ((axis, distance),) = axes
    if shape[axis] == 1 and isinstance(distance, int):
        steps = replaced(steps, axis, distance)
    elif distance != shape[axis] * steps[axis]:
        return None
    whole = op.slice(source, starts, replaced(shape, axis, count * shape[axis]), steps)
    return moved(op.reshape(whole, (*shape[:axis], count, *shape[axis:])), axis, 0)
