"""Sharing work between loops: a backward loop reads what the forward one has computed."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradsmith.ir import Call, Constant, Expr, TensorType, Tuple, TupleItem, located, postorder
from gradsmith.ir.graph import is_call, on_images, rewrite
from gradsmith.ir.subgraph import Subgraph, map_bodies
from gradsmith.ops.control import Scan, scan
from gradsmith.passes.loops.editing import Loop
from gradsmith.passes.loops.stacking import cost_of, is_free_view
from gradsmith.passes.simplify import identity_of, simplify

_CHEAP = 8  # additions for each element: up to this, computing again beats a trip through memory


def with_ys(call: Call, values: Sequence[Expr]) -> Call:
    """The same scan with more `values` of its body stacked, after its own results."""
    body = Scan.of(call).body
    longer = Subgraph(body.params, (*body.results, *values))
    with located(call.origin):
        result: Call = scan(**call.operands(), **{**call.attrs, "body": longer})
    return result


def merge_loops(root: Expr) -> Expr:
    """One scan for all that carry the same values over the same operands."""
    order = postorder([root])
    groups: dict[Any, list[Call]] = {}
    for call in (node for node in order if is_call(node, scan)):
        rules = Scan.of(call)
        recurrence = Subgraph(rules.body.params, rules.body.results[: len(rules.carry)]).structure
        key = (call.args, call.arity, rules.length, rules.reverse, rules.gate, recurrence)
        groups.setdefault(key, []).append(call)
    leaders: dict[Expr, list[Call]] = {
        first: others for first, *others in groups.values() if others
    }
    images: dict[Expr, Expr] = {}
    for node in order if leaders else ():
        if node not in images:
            images[node] = image = on_images(node, images)
            if isinstance(image, Call) and node in leaders:
                images |= zip([node, *leaders[node]], _merged(image, leaders[node]), strict=True)
    return images.get(root, root)


def _merged(first: Call, others: Sequence[Call]) -> list[Expr]:
    """The results of each loop. They all run on the operands of the first."""
    rules = Scan.of(first)
    count, params = len(rules.carry), rules.body.params
    parts = [rules.body.results[count:]]
    for body in (Scan.of(other).body for other in others):
        given: dict[Expr, Expr] = dict(zip(body.params, params, strict=True))
        parts.append(rewrite(Tuple(body.results[count:]), replace=given).args)
    outputs = list(map_bodies(with_ys(first, [y for part in parts[1:] for y in part]), simplify))
    stacks = iter(outputs[count:])
    return [Tuple([*outputs[:count], *(next(stacks) for _ in part)]) for part in parts]


def share_residuals(root: Expr) -> Expr:
    """Replace what a scan computes again, from the outputs of another, by more of its outputs.

    Nothing is pruned, so that later loops find all of a body, and `merge_loops` the same operands.
    """

    def rule(node: Expr) -> Expr | None:
        if not is_call(node, scan):
            return None
        loop, rules = Loop(node, ()), Scan.of(node)
        sources = dict.fromkeys(x.args[0] for x in rules.xs if isinstance(x, TupleItem))
        for source in (each for each in sources if is_call(each, scan)):
            order = postorder(loop.values)
            twins = _twins(loop, source, order)
            if saved := _worth_saving(loop, order, twins):
                outputs = list(with_ys(source, [twins[x] for x in saved]))[-len(saved) :]
                loop.replace(dict(zip(saved, map(loop.sliced, outputs), strict=True)))
        if len(loop.xs) == len(rules.xs):
            return None
        return loop.assembled(loop.carries, loop.xs, loop.captures, list(loop.ys.values()))

    return rewrite(root, rule)


def _twins(loop: Loop, source: Call, order: Sequence[Expr]) -> dict[Expr, Expr]:
    """For nodes of the body of `loop`, the nodes of the body of `source` with the same values."""
    rules = Scan.of(source)
    body, count = rules.body, len(rules.carry)
    slices = dict(zip(rules.xs, body.params[count:], strict=False))
    captures = dict(zip(rules.captures, body.params[count + len(rules.xs) :], strict=True))
    twins: dict[Expr, Expr] = {p: captures[x] for p, x in loop.captures.items() if x in captures}
    for param, x in loop.xs.items():
        if isinstance(x, TupleItem) and x.args[0] is source and x.index >= count:
            twins[param] = body.results[x.index]
        elif x in slices:
            twins[param] = slices[x]
    skips_alike = rules.gate is None or (
        loop.gate is not None and twins.get(loop.gate) is body.params[rules.gate]
    )
    if rules.length != loop.length or not skips_alike:
        return {}
    theirs = {identity_of(node, node.args): node for node in body.order}
    for node in order:
        if node not in twins and all(arg in twins for arg in node.args):
            args = tuple(twins[arg] for arg in node.args)
            if isinstance(node, Call | Constant) and identity_of(node, args) in theirs:
                twins[node] = theirs[identity_of(node, args)]
            elif isinstance(node, TupleItem):
                twins[node] = theirs.get(identity_of(node, args), node.with_args(args))
    return twins


def _worth_saving(loop: Loop, order: Sequence[Expr], twins: Mapping[Expr, Expr]) -> list[Expr]:
    needed = {*loop.values, *(arg for node in order if node not in twins for arg in node.args)}
    needed &= twins.keys()
    for node in reversed(order):
        if node in needed and is_free_view(node):
            needed.remove(node)
            needed.add(node.args[0])
    # What no step changes will be computed once, outside.
    fixed: set[Expr] = set(loop.captures)
    prices: dict[Expr, int] = {}
    saved = []
    for node in (each for each in order if each in twins):
        cost = cost_of(node)
        if node not in loop.xs and fixed.issuperset(node.args) and loop.length != 1:
            fixed.add(node)
        if node in fixed or isinstance(node, Constant) or (node in loop.xs and node in needed):
            prices[node] = 0
        elif cost is not None and all(arg in prices for arg in node.args):
            prices[node] = cost + sum(prices[arg] for arg in node.args)
        is_dear = prices.get(node, _CHEAP + 1) > _CHEAP
        if node in needed and is_dear and isinstance(node.type, TensorType):
            saved.append(node)
            prices[node] = 0
    return saved
