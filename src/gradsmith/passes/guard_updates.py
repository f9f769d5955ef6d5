"""Keeping NaN and infinity out of the state, without giving up fused updates.

An update runs in the epilogue of the product that makes its gradient, so earlier layers are
written before later gradients exist. Each element is therefore tested as it is written: a bad one
keeps its old value, and the call fails once it has finished.
"""

import math
import operator
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from gradsmith.ir import Call, Expr, Shape, located, postorder
from gradsmith.ir.dtypes import HALVES, compute_dtype, is_float, itemsize
from gradsmith.ir.graph import holder, is_call, substituted
from gradsmith.ir.routine import Role, Routine
from gradsmith.ops import op
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.distinct import assign_rows
from gradsmith.ops.primitives.guards import finite_scatter, multiply_add, report
from gradsmith.ops.primitives.indexed import gather, scatter

_FUSED = ("float32", "float64")


class Update(NamedTuple):
    """A write to the state. Those of one `owner` and shape are made or skipped together."""

    name: str
    owner: str
    old: Expr
    new: Expr


def guard_updates(routine: Routine) -> Routine:
    routine = routine.with_roots(_contracted(routine.roots, routine.writes.values()))
    old, uses = {name: var for var, name in routine.reads.items()}, _uses(routine.roots.args)
    slots = routine.layout.slots
    updates = [Update(name, slots[name].owner, old[name], x) for name, x in routine.writes.items()]
    groups: dict[tuple[str, Shape], list[Update]] = {}
    for update in updates:
        is_guarded = is_float(update.new.dtype) and slots[update.name].role is not Role.UNGUARDED
        if is_guarded and update.new is not update.old:
            groups.setdefault((update.owner, update.new.shape), []).append(update)
    written = {update.name: update.new for update in updates}
    for group in groups.values():
        with located(group[0].new.origin):
            if len(group) == 1 and (sparse := _guarded_scatters(group[0], uses)) is not None:
                written[group[0].name] = sparse
            else:
                written |= _guarded_rows(group) or _guarded(group)
    return routine._replace(writes=written)


def _contracted(root: Expr, updates: Collection[Expr]) -> Expr:
    """`root` with each of `updates` that ends in a product and a sum as one multiply-add.

    An update is bound by its count of instructions, and this repays those that the guard adds.
    """
    order, uses = postorder([root]), _uses([root])
    answers: dict[Expr, Expr] = {}
    for new in updates:
        if not (is_call(new, op.add) or is_call(new, op.subtract)) or new.dtype not in _FUSED:
            continue
        for side in (1, 0) if new.op is op.add else (1,):
            term = new.args[side]
            if is_call(term, op.multiply) and uses[term] == 1:
                small, large = sorted(term.args, key=lambda factor: factor.ndim)
                with located(new.origin):
                    factor = small if new.op is op.add else -small
                    answers[new] = multiply_add(factor, large, new.args[1 - side])
                break
    return substituted(order, answers) if answers else root


def _uses(roots: Sequence[Expr]) -> Counter[Expr]:
    return Counter([*roots, *(arg for node in postorder(roots) for arg in set(node.args))])


def _guarded(group: Sequence[Update]) -> dict[str, Expr]:
    first, *rest = sorted(group, key=lambda each: each.name != each.owner)
    # A sum is finite only if its terms are, and takes one test. The weight is ready last.
    dtype = max((compute_dtype(each.new.dtype) for each in group), key=itemsize)
    total = reduce(operator.add, (as_dtype_of(each.new, dtype) for each in (*rest, first)))
    ok = op.abs(total) < math.inf
    # A weight may hold -inf on purpose, as a forbidden transition does, and then simply stays.
    reported = report(ok, op.abs(first.old) < math.inf, first.owner)
    written = {each.name: op.where(ok, each.new, each.old) for each in rest}
    return written | {first.name: op.where(reported, first.new, first.old)}


def _guarded_rows(group: Sequence[Update]) -> dict[str, Expr] | None:
    """The group if one `assign_rows` makes all of it. Only those rows are then tested."""
    call, _ = holder(group[0].new)
    if not is_call(call, assign_rows) or any(holder(x.new)[0] is not call for x in group):
        return None
    tables, values, rows, first = call.operands().values()
    new = dict(zip(tables, values, strict=True))
    if new.keys() != {x.old for x in group}:
        return None
    guarded = _guarded([x._replace(old=gather(x.old, [rows]), new=new[x.old]) for x in group])
    results = assign_rows([x.old for x in group], [guarded[x.name] for x in group], rows, first)
    return {x.name: result for x, result in zip(group, results, strict=True)}


def _guarded_scatters(update: Update, uses: Mapping[Expr, int]) -> Expr | None:
    """The update if it only scatters into the old value, which must not become a pass over all."""
    scatters: list[Call] = []
    value = update.new
    while is_call(value, scatter) and uses[value] == 1:
        scatters.append(value)
        value = value.args[0]
    if value is not update.old or value.dtype in HALVES:
        return None
    for call in reversed(scatters):
        operands = call.operands([value, *call.args[1:]])
        value = finite_scatter(**operands, **call.attrs, name=update.owner)
    return value
