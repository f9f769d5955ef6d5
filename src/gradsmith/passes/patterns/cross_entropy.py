"""Recognising a linear layer that feeds a cross entropy, so that its logits need never exist.

    pick(log_softmax(x @ w.T), label)  ->  sum(x * w[label]) - linear_logsumexp(x, w)

Only the logsumexp needs every class. Smoothing's sum over classes is `x @ sum(w)`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gradsmith.ir import Call, Expr, Shape, TensorType, postorder, rewrite
from gradsmith.ir.dims import product
from gradsmith.ir.dtypes import HALVES, is_float
from gradsmith.ir.graph import is_call, substituted, users_of
from gradsmith.ir.types import same_shape
from gradsmith.ops import op
from gradsmith.ops.nn.linear_logsumexp import backward_from_logits, logsumexp_and_logits
from gradsmith.ops.primitives.contraction import Contract
from gradsmith.passes.autodiff.adjoints import with_rules_only

LEAST_CLASSES = 1024  # with fewer, the logits are no larger than other activations

_MATCHED = (op.nn.log_softmax, op.logsumexp, op.nn.pick)


class Logits(NamedTuple):
    """`x @ weight.T + bias`, with `x`'s leading axes as rows and the classes moved to `axis`."""

    x: Expr
    weight: Expr
    bias: Expr | None
    axis: int
    normalized: bool = False  # whether each row's logsumexp has been subtracted
    factor: Expr | None = None  # a weight for each class, applied last
    rounded: bool = False  # whether the product takes its operands in bfloat16

    @property
    def rows(self) -> Shape:
        return self.x.shape[:-1]

    def logsumexp(self) -> Expr:
        flat = op.reshape(self.x, (product(self.rows), self.x.shape[-1]))
        total = op.nn.linear_logsumexp(flat, self.weight, self.bias, self.rounded)
        return op.reshape(total, self.rows)

    def _dot(self, chosen: Expr) -> Any:
        if not self.rounded:
            return op.sum(self.x * chosen, -1)
        # As a contraction it is rounded too, so the loss cannot fall below zero.
        shape = (product(self.rows), self.x.shape[-1])
        a, b = (op.reshape(op.broadcast_to(each, self.x.shape), shape) for each in (self.x, chosen))
        return op.reshape(op.contract(a, b, "rd,rd->r"), self.rows)

    def pick(self, labels: Expr) -> Expr:
        picked: Expr = self._dot(op.gather(self.weight, [labels]))
        if self.bias is not None:
            picked = picked + op.gather(self.bias, [labels])
        return picked - self.logsumexp() if self.normalized else picked

    def sum(self) -> Expr:
        factor = (
            op.ones(self.weight.shape[:1], self.x.dtype) if self.factor is None else self.factor
        )
        total: Expr = op.sum(self.x * op.sum(self.weight * op.expand_dims(factor, 1), 0), -1)
        if self.bias is not None:
            total = total + op.sum(self.bias * factor)
        return total - self.logsumexp() * op.sum(factor) if self.normalized else total


def recognise_cross_entropy(
    root: Expr, least_classes: int = LEAST_CLASSES, rounded: bool = False
) -> Expr:
    """Rewrite the losses in `root` whose logits have `least_classes` or more and no other use.

    `rounded` says that `use_bfloat16` will follow.
    """

    def is_wide(node: Expr) -> bool:
        sizes = node.type.shape if isinstance(node.type, TensorType) else ()
        return any(isinstance(size, int) and size >= least_classes for size in sizes)

    if not any(map(is_wide, postorder([root]))):
        return root
    expanded = with_rules_only(root, _MATCHED)
    found: dict[Expr, Logits] = {}
    sources: dict[Expr, Expr] = {}  # for each tensor of logits, the product that it came from
    answers: dict[Expr, Expr] = {}
    order = postorder([expanded])
    for node in order:
        if not isinstance(node, Call) or not node.args:
            continue
        if (logits := _logits(node, found, least_classes)) is not None:
            found[node] = logits._replace(rounded=rounded and node.dtype == "float32")
            sources[node] = next((sources[arg] for arg in node.args if arg in found), node)
        elif node.args[0] in found and (answer := _per_row(node, found[node.args[0]])) is not None:
            answers[node] = answer
    users = users_of(order)
    needed = {
        sources[x] for x in found if any(u not in found and u not in answers for u in users[x])
    }
    needed |= {sources[expanded]} if expanded in found else set()
    answers = {n: a for n, a in answers.items() if sources[n.args[0]] not in needed}
    return substituted(order, answers) if answers else root


def _logits(node: Call, found: dict[Expr, Logits], least_classes: int) -> Logits | None:
    """`node` as logits, if it is a linear layer or keeps one's classes together."""
    if node.op is op.contract:
        return _linear(node, least_classes)
    position = next((n for n, arg in enumerate(node.args) if arg in found), None)
    if position is None:
        return None
    source, logits = node.args[position], found[node.args[position]]
    x, axis, classes = logits.x, logits.axis, logits.weight.shape[0]

    def without_classes(values: Sequence[Any]) -> list[Any]:
        return [each for n, each in enumerate(values) if n != axis]

    if node.op is op.astype and node.dtype == source.dtype:
        return logits
    if node.op is op.permute_dims:
        order = [a - (a > axis) for a in node.attrs.axes if a != axis]
        moved = op.permute_dims(x, [*order, x.ndim - 1])
        return logits._replace(x=moved, axis=node.attrs.axes.index(axis))
    if node.op is op.reshape and axis == source.ndim - 1 and node.shape[-1:] == (classes,):
        return logits._replace(x=op.reshape(x, (*node.shape[:-1], x.shape[-1])), axis=node.ndim - 1)
    if node.op is op.slice:
        cuts = (node.attrs.starts, node.shape, node.attrs.steps)
        if tuple(each[axis] for each in cuts) == (0, classes, 1):
            lasts = (0, x.shape[-1], 1)
            rows = ([*without_classes(each), last] for each, last in zip(cuts, lasts, strict=True))
            return logits._replace(x=op.slice(x, *rows))
    if logits.factor is not None:
        return None
    if node.op is op.nn.log_softmax and node.attrs.axis == axis:
        return logits._replace(normalized=True)
    if node.op in (op.add, op.multiply):
        other, by_class = node.args[1 - position], (classes, *[1] * (source.ndim - axis - 1))
        if other in found or other.tensor_type.size != classes or other.ndim > source.ndim:
            return None
        if same_shape(other.shape[-len(by_class) :], by_class):
            vector = op.reshape(other, (classes,))
            if node.op is op.multiply:
                return logits._replace(factor=vector)
            if not logits.normalized:
                return logits._replace(bias=vector if logits.bias is None else logits.bias + vector)
    return None


def _linear(node: Call, least_classes: int) -> Logits | None:
    (x, weight), classes = node.args, node.shape[-1] if node.ndim else None
    first, second, result = Contract.of(node).terms()
    if not isinstance(classes, int) or classes < least_classes or node.dtype in HALVES:
        return None
    if not is_float(node.dtype) or not first or first[:-1] != result[:-1]:
        return None
    if second == first[-1] + result[-1]:
        return Logits(x, op.permute_dims(weight), None, node.ndim - 1)
    return Logits(x, weight, None, node.ndim - 1) if second == result[-1] + first[-1] else None


def _per_row(node: Call, logits: Logits) -> Expr | None:
    """`node`, which takes one value from each row of `logits`, without them."""
    if node.op in (op.sum, op.mean) and logits.axis in node.attrs.axis:
        others = [axis - (axis > logits.axis) for axis in node.attrs.axis if axis != logits.axis]
        each_row = logits.sum() if node.op is op.sum else logits.sum() / logits.weight.shape[0]
        return op.reshape(node.op(each_row, others), node.shape)
    if logits.factor is not None:
        return None
    if node.op is op.nn.pick and node.attrs.axis == logits.axis:
        return logits.pick(node.args[1])
    if node.op is op.logsumexp and node.attrs.axis == (logits.axis,) and not logits.normalized:
        return op.reshape(logits.logsumexp(), node.shape)
    return None


def share_forward_passes(root: Expr) -> Expr:
    """Take a `linear_logsumexp` from its own backward pass, which has to compute it anyway.

    That saves a matmul in four, and works when the gradient flowing in does not depend on the
    value, as in any cross entropy. Run it after `simplify`, which makes equal operands identical.
    """
    calls = [node for node in postorder([root]) if isinstance(node, Call)]
    value, backward = op.nn.linear_logsumexp, op.nn.linear_logsumexp_backward
    forward = {(c.args, c.attrs.rounded): c for c in calls if c.op is value}
    for call in (call for call in calls if call.op is backward):
        twin = forward.get((call.args[1:], call.attrs.rounded))
        if twin is not None and twin not in postorder(call.args[:1]):
            return share_forward_passes(rewrite(root, replace={twin: call[0], call: call}))
    return root


def keep_logits(root: Expr) -> Expr:
    """Hand the logits of each `linear_logsumexp(keep=True)` to its backward passes as an operand.

    Run it after `share_forward_passes`, and after sharding, which has no rules for the new ops.
    """
    if not any(is_call(x, op.nn.linear_logsumexp) and x.attrs.keep for x in postorder([root])):
        return root
    kept: dict[tuple[tuple[Expr, ...], bool], Expr] = {}

    def rule(node: Expr) -> Expr | None:
        if is_call(node, op.nn.linear_logsumexp) and node.attrs.keep:
            rounded = node.attrs.rounded
            y, kept[node.args, rounded] = logsumexp_and_logits(**node.operands(), rounded=rounded)
            return y
        if is_call(node, op.nn.linear_logsumexp_backward):
            (dy, x, weight), rounded = node.args[:3], node.attrs.rounded
            if (logits := kept.get((node.args[1:], rounded))) is not None:
                return backward_from_logits(dy, logits, x, weight, rounded)
        return None

    return rewrite(root, rule)
