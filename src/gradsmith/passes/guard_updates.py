"""Keeping NaN and infinity out of the state, without giving up fused updates.

An update runs in the epilogue of the product that makes its gradient, so earlier layers are
written before later gradients exist. Each element is therefore tested as it is written: a bad one
keeps its old value, and the call fails once it has finished.
"""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from gradsmith.ir import Call, Expr, Shape, located, postorder
from gradsmith.ir.dtypes import HALVES, compute_dtype, is_float
from gradsmith.ir.graph import users_of
from gradsmith.ops import op
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.guards import finite_scatter, report
from gradsmith.ops.primitives.indexed import scatter


class Update(NamedTuple):
    """A write to the state. Those of one `owner` and shape are made or skipped together."""

    name: str
    owner: str
    old: Expr
    new: Expr


def guard_updates(updates: Sequence[Update], results: Iterable[Expr]) -> dict[str, Expr]:
    """The value to write for each of `updates`, in a graph that also gives `results`."""
    roots = [*results, *(update.new for update in updates)]
    users = users_of(postorder(roots))
    uses = {node: len(each) for node, each in users.items()}
    for root in roots:
        uses[root] += 1
    groups: dict[tuple[str, Shape], list[Update]] = {}
    for update in updates:
        if is_float(update.new.dtype) and update.new is not update.old:
            groups.setdefault((update.owner, update.new.shape), []).append(update)
    written = {update.name: update.new for update in updates}
    for group in groups.values():
        with located(group[0].new.origin):
            if len(group) == 1 and (sparse := _guarded_scatters(group[0], uses)) is not None:
                written[group[0].name] = sparse
                continue
            ok = report(_acceptable(group), group[0].owner)
            written |= {each.name: op.where(ok, each.new, each.old) for each in group}
    return written


def _acceptable(group: Sequence[Update]) -> Expr:
    tests: list[Expr] = []
    sums: dict[str, Expr] = {}
    # A weight that is its master copy rounded is finite only if that is.
    masters = {each.new.args[0] for each in group if _is_rounded_copy(each)}
    for name, owner, old, new in group:
        if name == owner:  # a weight may hold -inf on purpose, as a forbidden transition does
            tests.append((op.abs(new) < math.inf) | op.equal(new, old))
        elif new not in masters:  # a sum is finite only if its terms are, and takes one test
            term = as_dtype_of(new, dtype := compute_dtype(new.dtype))
            sums[dtype] = sums[dtype] + term if dtype in sums else term
    tests += [op.abs(total) < math.inf for total in sums.values()]
    return reduce(operator.and_, tests)


def _is_rounded_copy(update: Update) -> bool:
    new = update.new
    return update.name == update.owner and isinstance(new, Call) and new.op is op.astype


def _guarded_scatters(update: Update, uses: Mapping[Expr, int]) -> Expr | None:
    """The update if it only scatters into the old value, which must not become a pass over all."""
    chain: list[Call] = []
    value = update.new
    while isinstance(value, Call) and value.op is scatter and uses[value] == 1:
        chain.append(value)
        value = value.args[0]
    if value is not update.old or value.dtype in HALVES:
        return None
    for call in reversed(chain):
        operands = call.operands([value, *call.args[1:]])
        value = finite_scatter(**operands, **call.attrs, name=update.owner)
    return value
