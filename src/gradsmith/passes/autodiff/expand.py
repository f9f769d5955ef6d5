"""Replacing each `grad` node with its backward pass, innermost first."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from gradsmith.ir import Call, Expr, Tuple, Var, located, postorder, rewrite
from gradsmith.ir.garbage import young_collections_only
from gradsmith.ir.graph import differentiated_by, is_call, pinned
from gradsmith.ir.subgraph import bodies_of, map_bodies
from gradsmith.ops.composite import Composite, body_of, expand
from gradsmith.ops.custom_gradient import custom
from gradsmith.ops.gradient import vjp, watch
from gradsmith.ops.primitive import rules_of
from gradsmith.passes.autodiff.adjoints import backpropagate, reachable, with_rules_only

Value = TypeVar("Value", bound=Expr)


class Differentiated(NamedTuple):
    """A graph without `grad` nodes. The outputs that they had are the roots of `forward` work."""

    root: Expr
    forward: tuple[Expr, ...]


def expand_gradients(root: Expr) -> Expr:
    """`root` with a backward pass in place of each `grad` node."""
    return _expanded(root).root


def differentiate(root: Expr) -> Differentiated:
    """`expand_gradients` for the last time, which tells the forward work from the backward."""
    root, forward = _expanded(root)
    root, *rest = without_custom_rules(Tuple([root, *forward])).args
    return Differentiated(root, tuple(rest))


def without_custom_rules(root: Expr) -> Expr:
    """`root`, of which no gradient will be taken, with the values of its `grad.custom` nodes."""
    if not any(is_call(node, custom) for node in postorder([root])):
        return root
    return rewrite(root, lambda x: rules_of(x).simplified() if is_call(x, custom) else None)


@young_collections_only()
def _expanded(root: Expr) -> Differentiated:
    forward: tuple[Expr, ...] = ()
    while any(map(holds_gradient, postorder([root]))):
        expander = _Expander()
        both = expander.visit(Tuple([root, *forward]))
        both = Tuple([*both.args, *expander.forward])
        if any(is_call(node, watch) for node in expander.depths):
            both = rewrite(both, lambda node: node.args[0] if is_call(node, watch) else None)
        if expander.hidden:  # any rules of their own have served, so they can be opened
            both = expand(both, keep=lambda call: not holds_gradient(call))
        root, forward = both.args[0], both.args[1:]
    return Differentiated(root, forward)


@young_collections_only()
def reached(output: Expr, wrt: Sequence[Value]) -> list[Value]:
    """Those of the variables `wrt` from which a differentiable path leads to `output`."""
    found = reachable(with_rules_only(expand_gradients(output)), wrt)
    return [value for value in wrt if value in found]


def with_backward_passes(root: Expr) -> Expr:
    """`expand_gradients`, but the result keeps its `watch` nodes, for a further gradient."""
    return _Expander().visit(root)


def holds_gradient(node: Expr) -> bool:
    """Whether `node` is a `grad` node, or a loop or a user's composite with one inside."""
    if not isinstance(node, Call):
        return False
    if bodies := bodies_of(node):
        return any(holds_gradient(x) for body in bodies.values() for x in body.order)
    if isinstance(node.op, Composite) and not node.op.builtin:
        return any(map(holds_gradient, postorder([body_of(node)], stop=set(node.args))))
    return node.op is vjp


class _Expander:
    """Expands `grad` nodes, and the composites before them that take their rule from their body.

    A node's depth counts the backward passes that lie one after another before it. Nothing depends
    on a deeper node, so a pass need not walk the history before its `wrt`: many take linear time.
    """

    def __init__(self) -> None:
        self.depths: dict[Expr, int] = {}  # of every finished node
        self.forward: list[Expr] = []
        self.hidden = False  # whether a composite that stays whole holds a `grad` node

    def visit(self, root: Expr, least_depth: int = 0, is_body: bool = False) -> Expr:
        order = postorder([root], stop=self.depths)
        wrt, images = differentiated_by(order), dict[Expr, Expr]()
        calls = [node for node in order if is_call(node, vjp)]
        outputs = [output for call in calls for output in call.operands()["outputs"]]
        forward = set(order if is_body else postorder(outputs, stop=self.depths))
        for node in order:
            args = tuple([images.get(arg, arg) for arg in node.args])
            with located(node.origin):
                same = args == node.args and not (args and isinstance(args[0], Tuple))
                image = node if same else node.with_args(args)
                image = self._finished(image, least_depth, node in forward)
                if node in wrt and not isinstance(node, Var):
                    image = self.visit(pinned(image), least_depth)
            images[node] = image
        return images.get(root, root)

    def _finished(self, node: Expr, least_depth: int, is_forward: bool) -> Expr:
        depth = max([least_depth, *[self.depths[arg] for arg in node.args]]) if node.args else 0
        if bodies_of(node) and holds_gradient(node):
            node = map_bodies(node, expand_gradients)
        if is_call(node, vjp):
            return self.visit(self._backward_pass(**node.operands()), depth + 1)
        if isinstance(node, Call) and isinstance(node.op, Composite):
            if is_forward and node.op.gradient_rule is None:
                return self.visit(body_of(node), least_depth, is_body=True)
            self.hidden |= holds_gradient(node)
        self.depths.setdefault(node, depth)
        return node

    def _backward_pass(
        self, outputs: Sequence[Expr], wrt: Sequence[Expr], seeds: Sequence[Expr]
    ) -> Expr:
        self.forward += outputs
        earlier = _Shallower(self.depths, min((self.depths[value] for value in wrt), default=0))
        return Tuple(backpropagate(postorder(outputs, stop=earlier), outputs, wrt, seeds))


class _Shallower:
    """The nodes of less than a given depth."""

    def __init__(self, depths: dict[Expr, int], depth: int) -> None:
        self._depths, self._depth = depths, depth

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Expr) and self._depths[node] < self._depth
