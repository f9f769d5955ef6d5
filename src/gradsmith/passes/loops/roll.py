"""Loop rerolling: a run of equal steps, as a Python loop leaves in a trace, becomes a scan.

It runs before gradients, so the backward pass is a loop too. Steps with weights of their own stay
as they are: stacking those would copy them, and equal layers share their kernels anyway.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby

from gradsmith.ir import Call, Expr, TensorType, Tuple, Var, located, postorder, rewrite
from gradsmith.ir.counts import definitions
from gradsmith.ir.dims import product
from gradsmith.ir.garbage import young_collections_only
from gradsmith.ir.graph import is_call, users_of
from gradsmith.ir.subgraph import close
from gradsmith.ir.types import replaced, tensor_types
from gradsmith.ops import op
from gradsmith.ops.composite import expand
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.primitives.guards import check_decision
from gradsmith.ops.tensor.shapes import moved
from gradsmith.ops.tensor.slicing import Span, cut
from gradsmith.passes.loops.columns import Column, GradientPaths, StepMatch
from gradsmith.passes.loops.motion import FEW_ROWS, usual
from gradsmith.passes.loops.repeats import Repeat, label_of, longest_repeat

_MOST_FAILURES = 4  # each costs a walk over the graph
_PEELED = ((0, 0), (1, 0), (0, 1), (1, 1), (2, 1), (2, 2), (3, 3))  # first and last steps differ
# Steps on tensors with many rows and elements gain no speed from a loop, and can be recomputed more
# finely without one. They are rolled only when they are so many that compiling them takes long.
_LARGE, _MANY_STEPS = 1 << 15, 128
_MANY_NODES = 1024  # fewer elementwise ops are better fused with each other than run in a loop

_Users = Mapping[Expr, list[Expr]]


@young_collections_only()
def roll_loops(root: Expr) -> Expr:
    spent: set[Expr] = set()
    failures = 0
    while failures < _MOST_FAILURES:
        order = postorder([root])
        if (repeat := longest_repeat(order, spent)) is None:
            break
        types = {x for node in repeat.nodes for x in tensor_types(node.type)}
        if any(map(_is_large, types)) and len(repeat.nodes) < _MANY_STEPS * repeat.period:
            break
        if (rolled := _rolled(order, repeat)) is None:
            spent.update(repeat.nodes)
            failures += 1
        else:
            root = rolled
    return root


def _is_large(type_: TensorType) -> bool:
    return usual(type_.size) >= _LARGE and usual(product(type_.shape[:-1])) > FEW_ROWS


def _rolled(order: Sequence[Expr], repeat: Repeat) -> Expr | None:
    gradients = GradientPaths(order)
    for ends in repeat.cuts():
        steps: dict[Expr, int] = {}
        for number, end in enumerate(ends):
            steps |= dict.fromkeys(postorder([end], stop=steps), number)
        for first, last in _PEELED:
            columns, anchor = (
                StepMatch(steps, first, gradients),
                tuple(ends[first : len(ends) - last]),
            )
            if columns.add(anchor) and columns.carries:
                users = users_of(order)
                _add_readers(columns, order, users)
                return _replaced(columns, anchor, order, users)
    return None


def _add_readers(columns: StepMatch, order: Sequence[Expr], users: _Users) -> None:
    """Take in what every step goes on to compute, although the next step does not need it."""
    dependent = {node for column in columns.carries for node in column[1:]}
    for node in order:
        if not dependent.isdisjoint(node.args):
            dependent.add(node)
    independent = set(order) - dependent
    taken = {node for column in columns.computed for node in column}
    pending = list(columns.computed)
    for column in pending:
        for reader in [each for each in users[column[0]] if each not in taken]:
            label, place = label_of(reader), reader.args.index(column[0])
            found: list[Expr] = []
            for node in column:
                alike = (x for x in users[node] if x not in taken and label_of(x) == label)
                found += [x for x in alike if x.args[place] is node][:1]
            if len(set(found)) == len(column) and columns.add(tuple(found), independent):
                taken.update(found)
                pending.append(tuple(found))


def _replaced(
    columns: StepMatch, anchor: Column, order: Sequence[Expr], users: _Users
) -> Expr | None:
    """The graph with a scan for the steps, unless something else must come between them."""
    values, varying = _body_values(columns, order)
    inside = {node for column in varying for node in column}
    operands = [*(x[0] for x in (*columns.carries, *columns.fixed)), *columns.xs.values()]
    if not inside.isdisjoint(postorder(operands)):
        return None
    for decision in (node for node in order if is_call(node, check_decision)):
        before = set(postorder([decision]))
        if anchor[-1] not in before and not inside.isdisjoint(before):
            return None  # it may be what keeps the later steps from failing

    finals = {ahead[-1]: index for index, ahead in enumerate(columns.carries.values())}
    leaving = {x for x in inside if not inside.issuperset(users[x])}
    stacked = [each for each in varying if not (leaving - finals.keys()).isdisjoint(each)]
    if not all(isinstance(each[0].type, TensorType) for each in stacked):
        return None
    params = [x for each in (*columns.carries, *columns.xs) if isinstance(x := values[each], Var)]
    results = [values[each] for each in (*columns.carries.values(), *stacked)]
    outside = {values[each]: Var("fixed", each[0].type) for each in columns.fixed}
    primitives = postorder([expand(rewrite(Tuple(results), replace=outside))])
    is_light = {Kind.CONTRACT, Kind.REDUCE, Kind.OPAQUE}.isdisjoint(map(kind_of, primitives))
    if (is_light and len(inside) < _MANY_NODES) or definitions(primitives):
        return None
    (body,), captures = close(params, [results], {values[each] for each in columns.computed})
    with located(anchor[0].origin):
        starts, xs = [each[0] for each in columns.carries], list(columns.xs.values())
        outputs = list(op.scan(body, starts, xs, len(anchor), captures=captures))
    images = {node: outputs[index] for node, index in finals.items() if node in inside}
    places: dict[Expr, tuple[Expr, int]] = {}
    for column, stack in zip(stacked, outputs[len(starts) :], strict=True):
        for step, node in enumerate(column):
            with located(node.origin):
                images[node] = op.reshape(cut(stack, {0: Span(step, 1)}), node.shape)
            places[images[node]] = stack, step
    return rewrite(order[-1], lambda node: _rejoined(node, places), images)


def _body_values(
    columns: StepMatch, order: Sequence[Expr]
) -> tuple[dict[Column, Expr], list[Column]]:
    """The node of each column in the body, and the columns that are computed from a carry."""
    values: dict[Column, Expr] = {column: column[0] for column in columns.fixed}
    for column in (*columns.carries, *columns.xs):
        node = column[-1]
        values[column] = Var(node.origin.name or "value", TensorType(node.shape, node.dtype))
    positions = {node: position for position, node in enumerate(order)}
    varying = dict.fromkeys(columns.carries)
    for column in sorted(columns.computed, key=lambda column: positions[column[0]]):
        args = columns.computed[column]
        with located(column[0].origin):
            values[column] = column[0].with_args([values[arg] for arg in args])
        if any(arg in varying for arg in args):
            varying[column] = None
    return values, [column for column in varying if column not in columns.carries]


def _rejoined(node: Expr, places: Mapping[Expr, tuple[Expr, int]]) -> Expr | None:
    """A stack or a concatenation of successive steps, as one piece of what the scan has stacked."""
    if not (is_call(node, op.stack) or is_call(node, op.concat)):
        return None
    if not any(arg in places for arg in node.args):
        return None
    assert isinstance(node, Call)
    axis, pieces = node.attrs.axis, []

    def run_of(entry: tuple[int, Expr]) -> object:
        position, arg = entry
        return (places[arg][0], places[arg][1] - position) if arg in places else position

    for _, entries in groupby(enumerate(node.args), run_of):
        first, *rest = (arg for _, arg in entries)
        count, size = 1 + len(rest), 1 if node.op is op.stack else first.shape[axis]
        if first in places:
            stack, step = places[first]
            first = moved(cut(stack, {0: Span(step, count)}), 0, axis)
        pieces.append(op.reshape(first, replaced(node.shape, axis, count * size)))
    return op.concat(pieces, axis)
