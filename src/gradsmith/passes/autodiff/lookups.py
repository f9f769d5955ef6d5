"""Finding the tables that a backward pass reaches only through lookups, and their rows."""

from collections.abc import Collection, Sequence

from gradsmith.ir import Call, Expr, postorder
from gradsmith.ir.graph import is_call
from gradsmith.ops import op
from gradsmith.ops.custom_gradient import custom
from gradsmith.ops.nn.embedding import looked_up
from gradsmith.ops.primitives.markers import stop_gradient
from gradsmith.passes.autodiff.adjoints import holds_floats


def lookups_of(outputs: Sequence[Expr], tables: Collection[Expr]) -> dict[Expr, list[Call]]:
    """Those of `tables` whose gradients come from `nn.embedding` calls alone, with the calls."""
    found: dict[Expr, list[Call]] = {}
    reached, dense = set(outputs), set(outputs)
    for node in reversed(postorder(outputs)):
        if node not in reached or is_call(node, stop_gradient) or not holds_floats(node.type):
            continue
        args = node.operands()["inputs"] if is_call(node, custom) else node.args
        reached.update(args)
        if is_call(node, op.nn.embedding):
            found.setdefault(args[0], []).append(node)
        else:
            dense.update(args)
    return {x: calls for x, calls in found.items() if x in tables and x not in dense}


def rows_looked_up(calls: Sequence[Call]) -> Expr:
    """A bool column: the rows of the table that `calls` give a gradient, be it zero."""
    size = calls[0].args[0].shape[0]
    counts = op.zeros((size, 1), "float32")
    for call in calls:
        rows, is_padding = looked_up(size, call.args[1], call.attrs.padding_idx)
        ones = op.ones(rows.shape, "float32")
        counted = ones if is_padding is None else op.where(is_padding, 0, ones)
        counts = op.scatter(counts, [rows], op.expand_dims(counted, -1))
    return counts > 0
