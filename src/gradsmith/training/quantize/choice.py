"""Which weights to quantize, and how finely, by what the graph does with them."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from gradsmith.ir import Call, Expr, TupleItem, Var, postorder
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.graph import is_call, users_of
from gradsmith.ops import op
from gradsmith.ops.composite import Composite, body_of
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.primitives.quantized import GROUP
from gradsmith.training.quantize.encoder import FORMATS, Encoding


def is_matrix(weight: Var) -> bool:
    """Whether it has floating rows, long enough for a group."""
    is_fixed = all(isinstance(size, int) and size > 0 for size in weight.shape)
    return is_float(weight.dtype) and weight.ndim > 1 and is_fixed and weight.shape[-1] >= GROUP


def usual_formats(root: Expr, weights: Iterable[Var], format_: Encoding) -> dict[Var, Encoding]:
    """For the matrices of products and the embedding tables among `weights`.

    The tables, and the output layer of a model that has some, keep eight bits. They are a small
    part of a large model, and no later layer averages out the errors of a word's scores.
    """
    order = postorder([root])
    users = users_of(order)
    uses = {var: set(_readers(var, users, ())) for var in filter(is_matrix, weights)}
    tables = {var for var, calls in uses.items() if any(map(_is_lookup, calls))}
    products = {call for calls in uses.values() for call in calls if not _is_lookup(call)}
    feeding = set(postorder(arg for call in products for arg in call.args))
    return {
        var: FORMATS["int8"] if var in tables or (tables and feeding.isdisjoint(calls)) else format_
        for var, calls in uses.items()
        if calls
    }


def _is_lookup(call: Expr) -> bool:
    return is_call(call, op.nn.embedding)


def _readers(
    value: Expr, users: Mapping[Expr, Sequence[Expr]], outer: Collection[Expr]
) -> Iterator[Expr]:
    """The products and lookups that read `value` or a view of it, or the `outer` call of them."""
    for user in users.get(value, ()):
        is_lone = len(user.args) == 1 and isinstance(user, Call)
        if _is_lookup(user) or kind_of(user) is Kind.CONTRACT:
            yield from outer or [user]
        elif isinstance(user, TupleItem) or (is_lone and _keeps_values(user)):
            yield from _readers(user, users, outer)
        elif isinstance(user, Call) and isinstance(user.op, Composite):
            inner = users_of(postorder([body_of(user)], stop=user.args))
            yield from _readers(value, inner, outer or [user])


def _keeps_values(call: Expr) -> bool:
    assert isinstance(call, Call)
    if not isinstance(call.op, Composite):
        return call.op is op.astype or kind_of(call) is Kind.REINDEX
    nodes = postorder([body_of(call)], stop=call.args)
    return all(_keeps_values(node) for node in nodes if isinstance(node, Call))
