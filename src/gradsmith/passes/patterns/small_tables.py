"""A linear layer on the rows of a small table is applied to the table, before they are looked up.

    linear(table[ids], w)  ->  linear(table, w)[ids]

A model of characters then multiplies a hundred rows, forward and backward, in place of thousands.
"""

from collections.abc import Callable

from gradsmith.ir import Call, Dim, Expr, located, postorder
from gradsmith.ir.dims import product
from gradsmith.ir.graph import differentiated_by, is_call, substituted, users_of
from gradsmith.ops import op
from gradsmith.ops.nn.embedding import looked_up

_MOST_ROWS = 512  # so that little is lost if a symbolic batch turns out to be small
_LEAST_REPEATS = 4  # of each row, on average


def project_tables(root: Expr, size: Callable[[Dim], int]) -> Expr:
    """Run it before gradients. `size` gives the likely value of a dimension."""
    order = postorder([root])
    lookups = [x for x in order if is_call(x, op.nn.embedding) and _repeats_rows(x, size)]
    if not lookups or not differentiated_by(order):  # predictions often come a token at a time
        return root
    users, answers = users_of(order), dict[Expr, Expr]()
    for lookup in lookups:
        rows: Expr = lookup
        axes = list(range(lookup.ndim))
        while len(users[rows]) == 1 and is_call(user := users[rows][0], op.permute_dims):
            rows, axes = user, [axes[axis] for axis in user.attrs.axes]
        layer, *others = users[rows]
        if others or not is_call(layer, op.linear) or axes[-1] != lookup.ndim - 1:
            continue
        data, weight, *bias = layer.args
        if (
            data is rows
            and weight is not rows
            and [x.ndim for x in (weight, *bias)] in ([2], [2, 1])
        ):
            with located(layer.origin):
                answers[layer] = _projected(lookup, axes[:-1], layer)
    return substituted(order, answers) if answers else root


def _repeats_rows(lookup: Call, size: Callable[[Dim], int]) -> bool:
    (rows, _), ids = lookup.args[0].shape, lookup.args[1]
    if lookup.attrs.sparse or lookup.dtype not in ("float32", "float64"):
        return False
    return isinstance(rows, int) and 0 < rows <= min(
        _MOST_ROWS, size(product(ids.shape)) // _LEAST_REPEATS
    )


def _projected(lookup: Call, axes: list[int], layer: Call) -> Expr:
    (table, ids), padding = lookup.args, lookup.attrs.padding_idx
    count = table.shape[0]
    with located(lookup.origin):
        ids, _ = looked_up(count, ids, padding)
    if padding is not None:
        is_padding = op.expand_dims(op.equal(op.iota(count), padding % count), 1)
        table = op.where(is_padding, op.stop_gradient(table), table)
    # A row that nothing looks up may hold anything, and must not reach the layer's gradient.
    uses = op.scatter(op.zeros((count, 1), "float32"), [ids], op.ones((*ids.shape, 1), "float32"))
    projected = layer.with_args([op.where(uses > 0, table, 0), *layer.args[1:]])
    return op.gather(projected, [op.permute_dims(ids, axes)])
