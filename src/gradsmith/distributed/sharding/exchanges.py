"""Putting exchanges in one order, packing small ones together, and voting on failed checks."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeGuard

from gradsmith.distributed.sharding.placement import SUM, Group
from gradsmith.ir import Call, Dim, Expr, Tuple, const, located, postorder, rewrite
from gradsmith.ir.graph import rebuilt
from gradsmith.ops import op
from gradsmith.ops.collectives import COLLECTIVES, all_gather, all_reduce
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.primitives.domains import check_domain
from gradsmith.ops.primitives.guards import check_decision, check_gradients

SMALL = 4096  # elements of a tensor whose exchange costs more in latency than in bytes
_BUCKET_TENSORS = 32  # more save exchanges, but delay the first sum and lengthen the concat


def is_collective(node: Expr) -> TypeGuard[Call]:
    return isinstance(node, Call) and node.op in COLLECTIVES


def with_attrs(call: Call, args: Sequence[Expr], **changes: Any) -> Expr:
    return call.op(**call.operands(args), **{**call.attrs, **changes})


def collectives_of(roots: Sequence[Expr]) -> list[Call]:
    return sorted(filter(is_collective, postorder(roots)), key=lambda call: call.attrs.turn)


def in_running_order(roots: Sequence[Expr]) -> list[Expr]:
    """The nodes, shallowest first, with exchanges in turn. So gradients come as they are ready."""
    depths: dict[Expr, int] = {}
    latest = 0
    for node in postorder([*collectives_of(roots), *roots]):
        depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
        if is_collective(node):
            depths[node] = latest = max(depths[node], latest + 1)
    return sorted(depths, key=depths.__getitem__)


def _is_small(call: Call) -> bool:
    """Whether it is a few numbers, or a few for each row."""
    if isinstance(size := call.tensor_type.size, int):
        return size < SMALL
    return call.ndim < 2 or (call.ndim == 2 and isinstance(call.shape[0], int))


def _buckets(roots: Sequence[Expr], over: str) -> list[list[Call]]:
    """The exchanges in order. A bucket stays open until it is full or one of its sums is needed."""
    calls = list(filter(is_collective, postorder(collectives_of(roots))))
    bits: dict[Expr, int] = {call: 1 << number for number, call in enumerate(calls)}
    needs: dict[Expr, int] = {}
    for node in postorder(roots):
        needs[node] = reduce(operator.or_, (needs[arg] for arg in node.args), bits.get(node, 0))
    closed: list[list[Call]] = []
    filling: dict[tuple[str, str], list[Call]] = {}
    for call in calls:
        for key, bucket in list(filling.items()):
            if len(bucket) == _BUCKET_TENSORS or any(needs[call] & bits[each] for each in bucket):
                closed.append(filling.pop(key))
        if call.op is all_reduce and call.attrs.over == over and _is_small(call):
            filling.setdefault((call.dtype, call.attrs.reduction), []).append(call)
        else:
            closed.append([call])
    return [*closed, *filling.values()]


def pack_exchanges(roots: Sequence[Expr], over: str) -> list[Expr]:
    """`roots` with their small sums over the mesh axis `over` made in buckets."""
    images: dict[Expr, Expr] = {}
    for turn, bucket in enumerate(_buckets(roots, over), 1):
        first = bucket[0]
        with located(first.origin):
            if len(bucket) == 1:
                args = [rebuilt(arg, images) for arg in first.args]
                images[first] = with_attrs(first, args, turn=turn)
                continue
            flat = [op.reshape(rebuilt(c.args[0], images), (c.tensor_type.size,)) for c in bucket]
            packed = with_attrs(first, [op.concat(flat, 0)], turn=turn)
            start: Dim = 0
            for call, part in zip(bucket, flat, strict=True):
                images[call] = op.reshape(op.slice(packed, (start,), part.shape, (1,)), call.shape)
                start = start + part.shape[0]
    return [rebuilt(root, images) for root in roots]


def defer_checks(
    results: Sequence[Expr], writes: Sequence[Expr], everyone: Group
) -> tuple[list[Expr], list[Expr], list[Expr]]:
    """The results, the writes, and checks that fail on every rank or on none.

    A rank that stopped at a bad value would leave the others waiting. So it goes on with a harmless
    one, the ranks vote by listing what they found, and each of them checks the whole list.
    """
    roots = [*results, *writes]
    calls = collectives_of(roots)
    early = set(postorder([*results, *(arg for call in calls for arg in call.args)]))
    early.update(postorder(node for node in postorder(roots) if kind_of(node) is Kind.CHECK))
    # Gathering new weights waits for the vote, so that the updates before it can be in place.
    late = {c.attrs.turn for c in calls if c.op is all_gather and c not in early}
    everyone.turns = len(calls)
    found: list[tuple[Call, Expr]] = []

    def rule(node: Expr) -> Expr | None:
        if is_collective(node) and node.attrs.turn in late:
            return with_attrs(node, node.args, turn=node.attrs.turn + len(calls) + 1, commits=True)
        if not isinstance(node, Call) or kind_of(node) is not Kind.CHECK:
            return None
        harmless, offender = _inspected(node)
        found.append((node, offender))
        return harmless

    roots = list(rewrite(Tuple(roots), rule).args)
    checks = []
    if found:
        ballot = everyone.in_own_row(op.stack([offender for _, offender in found]))
        votes = everyone.combined(ballot, SUM, None)
        for number, (check, _) in enumerate(found):
            column = op.slice(votes, (0, number), (everyone.ranks, 1), (1, 1))
            with located(check.origin):
                if check.op is check_decision:
                    column = op.equal(column, 0)
                elif check.op is not op.check_finite:
                    column = column.astype("int64")
                checks.append(check.with_args([column]))
    return roots[: len(results)], roots[len(results) :], checks


def _inspected(check: Call) -> tuple[Expr, Expr]:
    """What to go on with, and a float64 that fails the check if any element does."""
    (x,) = check.args
    if check.op is op.check_finite:
        return x, op.sum(op.where(op.abs(x) < float("inf"), 0, x).astype("float64"))
    if check.op in (check_gradients, check_domain):
        return x, op.sum(x.astype("float64"))
    if check.op is check_decision:
        return x, op.sum(op.logical_not(x).astype("float64"))
    assert check.op is op.check_index, check.op
    x, size = x.astype("int64"), check.attrs.size
    passes = (x >= (-size if check.attrs.wrap else 0)) & (x < size)
    bad = op.reshape(op.where(passes, 0, x), (x.tensor_type.size,))
    bad = op.concat([bad, const([0], "int64")], 0)
    offender = op.where(op.max(bad) > 0, op.minimum(op.max(bad), 1 << 62), op.min(bad))
    return op.where(passes, op.where(x < 0, x + size, x), 0), offender.astype("float64")
