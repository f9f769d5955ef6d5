"""Telling whether two runs of a backward rule compute the same, by value numbering."""

from typing import Any

from gradsmith.frontends.torch.rule_sites import Rule
from gradsmith.ir import Expr, TupleItem, postorder
from gradsmith.ir.graph import is_call
from gradsmith.ops.custom_gradient import custom
from gradsmith.ops.gradient import watch
from gradsmith.ops.primitives.markers import stop_gradient
from gradsmith.passes.simplify import identity_of


class ValueNumbers:
    """Only values count, so that a run with `create_graph` equals one without."""

    def __init__(self) -> None:
        self._numbers: dict[Expr, int] = {}
        self._by_identity: dict[Any, int] = {}

    def are_same(self, first: Rule, second: Rule) -> bool:
        for seed, place in (*first.peers.items(), *second.peers.items()):
            self._numbers[seed] = self._by_identity.setdefault(place, len(self._by_identity))
        return list(map(self._number, first.gradients)) == list(map(self._number, second.gradients))

    def _number(self, root: Expr | None) -> int | None:
        if root is None:
            return None
        numbers, known = self._numbers, self._by_identity
        for node in postorder([root], stop=numbers):
            args: Any = tuple(numbers[arg] for arg in node.args)
            if is_call(node, stop_gradient) or is_call(node, watch):
                numbers[node] = args[0]
            elif isinstance(node, TupleItem) and is_call(node.args[0], custom):
                numbers[node] = numbers[node.args[0].args[node.index]]
            else:
                numbers[node] = known.setdefault(identity_of(node, args), len(known))
        return numbers[root]
