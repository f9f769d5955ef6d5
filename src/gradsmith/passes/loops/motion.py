"""Moving work out of a loop: what no step changes, and products that all steps can share.

One product over all steps packs its weight once and has many rows for the threads, where a step's
has few (Appleyard et al., "Optimizing Performance of Recurrent Neural Networks on GPUs", 2016).
"""

import operator
from collections.abc import Container, Sequence
from functools import reduce

from gradsmith.ir import Call, Constant, Dim, Expr, TensorType, Var, const, located, postorder
from gradsmith.ir.dims import product, provably_at_most, substitute, symbols_of
from gradsmith.ir.dims.bounds import at_bounds
from gradsmith.ir.dtypes import HALVES, is_float
from gradsmith.ir.graph import is_call, rebuilt, users_of
from gradsmith.ops import op
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.primitives.arithmetic import is_constant
from gradsmith.ops.primitives.contraction import Contract
from gradsmith.ops.primitives.views import unstretched
from gradsmith.ops.tensor.shapes import reshaped
from gradsmith.passes.loops.editing import Loop
from gradsmith.passes.loops.stacking import (
    can_stack,
    cost_of,
    is_free_view,
    stack_call,
    stacked_subscripts,
)
from gradsmith.passes.simplify import simplify

FEW_ROWS = 256  # a product with more runs at full speed by itself, and stacking only takes memory
_USUAL_SIZE = 60  # of a symbolic dimension


def usual(size: Dim) -> int:
    """The value of a dimension when each symbol has a middling size."""
    return int(substitute(at_bounds(size), dict.fromkeys(symbols_of([size]), _USUAL_SIZE)))


def _stays_inside(node: Expr) -> bool:
    """Whether the operands of `node` take no more memory than it, and reading it is cheap."""
    return is_free_view(node) or kind_of(node) is Kind.DECODE


def absorb_operands(loop: Loop) -> None:
    """Pass each operand once and in its smallest form, so that the body sees what it is."""
    images: dict[Expr, Expr] = {}

    def inside(x: Expr) -> Expr:
        if isinstance(x, Constant) and x.data.size == 1:
            return x
        if _stays_inside(x) and not is_call(x, op.reshape):
            return x.with_args([inside(arg) for arg in x.args])
        return loop.captured(x)

    for param, each in list(loop.carries.items()):
        if each.following is param and param is not loop.gate:
            loop.compute_outside(loop.carries.pop(param).final, each.initial)
            loop.captures[param] = each.initial
    for param, x in list(loop.xs.items()):
        source = unstretched(x)
        if source is not x and (source.ndim < x.ndim or source.shape[0] == 1):
            step = reshaped(source, source.shape[source.ndim == x.ndim :])
            images[param] = op.broadcast_to(inside(step), param.shape)
        else:
            images[param] = loop.sliced(x)
    images |= {param: inside(x) for param, x in list(loop.captures.items())}
    loop.replace(images)
    loop.rewrite_body(simplify)


def _invariants(loop: Loop, order: Sequence[Expr]) -> set[Expr]:
    """The nodes that are the same at every step, and that do no harm if there is no step."""
    runs = loop.gate is None and provably_at_most(1, loop.length)
    found: set[Expr] = set(loop.captures)
    for node in order:
        is_safe = runs or kind_of(node) is not Kind.CHECK
        if not isinstance(node, Var) and found.issuperset(node.args) and is_safe:
            found.add(node)
    return found


def hoist_invariants(loop: Loop) -> None:
    order = postorder(loop.values)
    # A branch must not compute what it does not take, but a kernel gets its constants as operands.
    fixed = _invariants(loop, order) if loop.length != 1 else set()
    fixed.update(node for node in order if isinstance(node, Constant))
    needed = {*loop.values, *(arg for node in order if node not in fixed for arg in node.args)}
    outside: dict[Expr, Expr] = {**loop.captures}  # type: ignore[dict-item]
    images: dict[Expr, Expr] = {}
    for node in reversed(order):
        if node not in needed or node not in fixed or isinstance(node, Var):
            continue
        if _stays_inside(node) or not isinstance(node.type, TensorType):
            needed.update(node.args)
        elif not isinstance(node, Constant) or node.data.size != 1:
            images[node] = loop.captured(rebuilt(node, outside))
    loop.replace(images)


class _Steps:
    """The values of a body at all steps: computed outside the loop where that can be done."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.order = loop, postorder(loop.values)
        self.fixed = _invariants(loop, self.order)
        self._fixed_images: dict[Expr, Expr] = {**loop.captures}  # type: ignore[dict-item]
        self.images: dict[Expr, Expr] = {**loop.xs}  # type: ignore[dict-item]
        self.movable: set[Expr] = set()

    def varies(self, node: Expr) -> list[bool]:
        return [arg not in self.fixed for arg in node.args]

    def can_stack(self, node: Expr) -> bool:
        return node not in self.fixed and can_stack(node, self.varies(node))

    def of_slices(self, node: Expr) -> bool:
        """Whether `node` can be stacked from what is known before the loop."""
        known = (x in self.fixed or x in self.movable or x in self.loop.xs for x in node.args)
        return all(known) and self.can_stack(node)

    def is_thin_product(self, node: Expr) -> bool:
        """Whether `node` multiplies a few rows by a weight that stays the same."""
        if not is_call(node, op.contract) or sum(varies := self.varies(node)) != 1:
            return False
        weight = Contract.of(node).terms()[varies.index(False)]
        rows = (size for c, size in Contract.of(node).sizes().items() if c not in weight)
        return usual(product(rows)) <= FEW_ROWS

    def once(self, node: Expr) -> Expr:
        return rebuilt(node, self._fixed_images)

    def stacked(self, root: Expr) -> Expr:
        if root in self.fixed:
            return op.broadcast_to(self.once(root), (self.loop.length, *root.shape))
        pending = [root]
        while pending:
            node = pending.pop()
            moves = node in self.movable or (is_free_view(node) and self.can_stack(node))
            missing = [x for x in node.args if x not in self.images and x not in self.fixed]
            if node in self.images:
                continue
            if not moves:
                self.images[node] = self.loop.stacked(node)
            elif missing:
                pending += [node, *missing]
            else:
                assert isinstance(node, Call)
                with located(node.origin):
                    args, varies = self.operands(node), self.varies(node)
                    self.images[node] = stack_call(node, args, varies, self.loop.length)
        return self.images[root]

    def operands(self, node: Expr) -> list[Expr]:
        return [self.once(x) if x in self.fixed else self.stacked(x) for x in node.args]


def _can_reorder(loop: Loop) -> bool:
    return loop.gate is None and loop.length != 1


def hoist_products(loop: Loop) -> None:
    """Compute before the loop the products and the checks that need no carry."""
    if not _can_reorder(loop):
        return
    steps, images = _Steps(loop), dict[Expr, Expr]()
    for node in steps.order:
        is_thin = steps.is_thin_product(node)
        if steps.of_slices(node) and (is_thin or kind_of(node) is not Kind.CONTRACT):
            steps.movable.add(node)
            if is_thin or kind_of(node) is Kind.CHECK:
                images[node] = loop.sliced(steps.stacked(node))
    for output, value in loop.ys.items():
        if value in steps.images:
            loop.compute_outside(output, steps.images[value])
    loop.replace(images)


def sink_products(loop: Loop) -> None:
    """Compute after the loop the products and the sums over rows that no later step reads."""
    if not _can_reorder(loop):
        return
    steps = _Steps(loop)
    users = users_of(postorder([*loop.values, *loop.carries]))
    sums = {param: _additions(loop, param, users) for param in loop.carries}
    recurrent = set(postorder(each.following for p, each in loop.carries.items() if not sums[p]))
    later: set[Expr] = set()  # what is better computed afterwards, and what follows from that
    for node in steps.order:
        over_rows = kind_of(node) is Kind.REDUCE and 0 in getattr(node, "attrs", {}).get("axis", ())
        is_wanted = steps.is_thin_product(node) or over_rows or not later.isdisjoint(node.args)
        if node not in recurrent and is_wanted and steps.can_stack(node):
            later.add(node)
    for node in steps.order:
        if cost_of(node) is not None and steps.of_slices(node):
            steps.movable.add(node)
    steps.movable |= later
    for output, value in list(loop.ys.items()):
        if value in later or value in steps.fixed or is_free_view(value):
            loop.compute_outside(output, steps.stacked(value))
    for param, additions in sums.items():
        if additions:
            _sink_sum(steps, param, additions, later)


def _additions(loop: Loop, param: Var, users: dict[Expr, list[Expr]]) -> list[Call]:
    """The calls that add to a carry, in order, if nothing else is done with it."""
    found: list[Call] = []
    node, values = param, loop.values  # type: Expr, list[Expr]
    while node is not loop.carries[param].following:
        if len(users[node]) != 1 or node in values:
            return []
        (user,) = users[node]
        scatters = is_call(user, op.scatter) and user.attrs.reduction == "add"
        adds = is_call(user, op.add) or (scatters and user.args[0] is node)
        if not adds or user.args.count(node) != 1 or user.type != node.type:
            return []
        assert isinstance(user, Call)
        found.append(node := user)
    is_alone = not users[node] and values.count(node) == 1
    return found if is_alone and param.dtype not in HALVES else []


def _sink_sum(steps: _Steps, param: Var, additions: Sequence[Call], later: Container[Expr]) -> None:
    loop = steps.loop
    old = loop.carries[param]
    kept: Expr = param
    moved: list[Expr] = []
    for before, call in zip([param, *additions], additions, strict=False):
        with located(call.origin):
            if call.op is op.scatter:
                zeros = op.broadcast_to(const(0, call.dtype), call.shape)
                term = call.with_args([zeros, *call.args[1:]])
                steps.fixed.update(postorder([zeros]))
            else:
                (term,) = (arg for arg in call.args if arg is not before)
            if (total := _total(steps, term, later)) is not None:
                moved.append(total)
            else:
                kept = call.with_args([kept if arg is before else arg for arg in call.args])
    if moved:
        rest = old.initial if kept is param else loop.carry(param, old.initial, kept)
        is_zeros = is_constant(unstretched(rest), 0) and moved[0].shape == rest.shape
        loop.compute_outside(old.final, reduce(operator.add, moved if is_zeros else [rest, *moved]))


_DEEPEST_SUM = 100  # of the linear ops that a sum is taken through; each is a recursive call


def _total(steps: _Steps, term: Expr, later: Container[Expr], depth: int = 0) -> Expr | None:
    """The sum of `term` over the steps, if that is better computed outside the loop."""
    if term in steps.fixed:
        return steps.once(term) if is_constant(unstretched(term), 0) else None
    varies, length = steps.varies(term), steps.loop.length
    with located(term.origin):
        if is_call(term, op.contract) and all(varies):
            first, second = steps.operands(term)
            return op.contract(first, second, stacked_subscripts(term, varies, summed=True))
        if is_call(term, op.scatter) and term.attrs.reduction == "add":
            table, *indices, updates = term.args
            if not is_constant(unstretched(table), 0):
                return None
            ndim = max(index.ndim for index in indices)
            shapes = [(length, *[1] * (ndim - index.ndim), *index.shape) for index in indices]
            places = [reshaped(steps.stacked(x), s) for x, s in zip(indices, shapes, strict=True)]
            return op.scatter(steps.once(table), places, steps.stacked(updates))
        if is_call(term, op.contract):  # with a fixed factor, which can wait for the sum
            factors = zip(steps.operands(term), varies, strict=True)
            return term.with_args([op.sum(x, 0) if on else x for x, on in factors])
        if isinstance(term, Call) and depth < _DEEPEST_SUM and (parts := _linear_in(term, varies)):
            totals = [
                _total(steps, x, later, depth + 1) if x in parts else steps.once(x)
                for x in term.args
            ]
            if len(args := [x for x in totals if x is not None]) == len(totals):
                return term.with_args(args)
        if is_call(term, op.sum):
            axes = (0, *(axis + 1 for axis in term.attrs.axis))
            return reshaped(op.sum(steps.stacked(term.args[0]), axes), term.shape)
        if term in later or term in steps.loop.xs or term.tensor_type.size == 1:
            return op.sum(steps.stacked(term), 0)
    return None


def _linear_in(call: Call, varies: Sequence[bool]) -> Sequence[Expr]:
    """The operands whose sums over the steps give the sum of `call`, if there are such."""
    plain = (op.add, op.subtract, op.negative, op.concat, op.slice, op.sum)
    views = (op.permute_dims, op.reshape, op.broadcast_to)
    if call.op in plain or call.op in views or (call.op is op.unslice and call.attrs.value == 0):
        return call.args
    scales = call.op is op.multiply or (call.op is op.divide and is_float(call.dtype) and varies[0])
    return [call.args[varies.index(True)]] if scales and sum(varies) == 1 else ()
