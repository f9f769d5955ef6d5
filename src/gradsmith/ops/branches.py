"""Tying a traced model's results to the branches that its trace took.

A *condition* is a bool scalar that is true unless a check in it has ended the call. A result is
`where(condition, x, 0)`, so no pass can drop the check while the result is used. A trainer takes
the conditions off the predictions, where they would hide patterns, and puts them on its results.
"""

from collections.abc import Iterable

from gradsmith.ir import Expr, Tuple, const
from gradsmith.ir.graph import is_call
from gradsmith.ops import op
from gradsmith.ops.primitives.arithmetic import is_constant
from gradsmith.ops.primitives.guards import check_decision


def provided(conditions: Iterable[Expr], x: Expr) -> Expr:
    """`x`, a tensor or a `Tuple` of them, in a call that passes the checks of `conditions`."""
    for condition in conditions:
        if isinstance(x, Tuple):
            x = Tuple([provided([condition], field) for field in x.args])
        else:
            x = op.where(condition, x, const(0, x.dtype))
    return x


def without_conditions(values: Iterable[Expr]) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    """`values` as they were before `provided`, and the conditions."""
    plain, conditions = [], {}
    for x in values:
        while is_call(x, op.where) and _is_condition(x.args[0]) and x.type == x.args[1].type:
            conditions[x.args[0]], x = True, x.args[1]
        plain.append(x)
    return tuple(plain), tuple(conditions)


def _is_condition(x: Expr) -> bool:
    if is_call(x, op.nn.by_mode):
        return all(_is_condition(arg) or is_constant(arg, True) for arg in x.args)
    return is_call(x, check_decision)
