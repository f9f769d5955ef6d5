"""Which of autograd's leaves a value depends on, which is all that `requires_grad` means here."""

from collections.abc import Sequence
from typing import Any

from gradsmith.ir import Call, Expr, Tuple, TupleItem, postorder
from gradsmith.ir.graph import field, is_call
from gradsmith.ops.custom_gradient import custom
from gradsmith.ops.gradient import vjp, watch
from gradsmith.ops.primitives.markers import stop_gradient
from gradsmith.passes.autodiff.adjoints import holds_floats
from gradsmith.passes.autodiff.expand import with_backward_passes


class Leaves:
    """A leaf's value is read through a `grad.watch` with its number, from one."""

    def __init__(self) -> None:
        self.tensors: list[Any] = [None]
        self._sets: dict[Expr, int] = {}  # a bit for each leaf
        self._expanded: dict[Expr, Expr] = {}

    def add(self, tensor: Any) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def marked(self, value: Expr, number: int) -> Expr:
        return watch(stop_gradient(value), number)

    def reach(self, value: Expr) -> bool:
        """Whether a gradient of `value` would reach any leaf."""
        return self._set_of(value) != 0

    def marks(self, outputs: list[Expr], hidden: Sequence[Expr] = ()) -> dict[int, list[Expr]]:
        """The marks of each leaf that gradients of `outputs` reach: one for each of its values.

        `hidden` are formulas that the `grad` nodes behind `outputs` will come to hold.
        """
        reached = self._set_of(Tuple(outputs))
        self._set_of(Tuple(hidden))
        found: dict[int, list[Expr]] = {}
        for node in postorder([*outputs, *hidden], stop=_Unreached(self._sets)):
            if (number := number_of(node)) and reached >> number & 1:
                found.setdefault(number, []).append(node)
        return found

    def between(self, outputs: list[Expr]) -> set[Expr]:
        """The nodes that gradients of `outputs` pass through."""
        return set(postorder(outputs, stop=_Unreached(self._sets)))

    def assume_like(self, var: Expr, values: list[Expr]) -> None:
        """Take `var` to stand for something that depends on the leaves of `values`."""
        self._sets[var] = self._set_of(Tuple(values))

    def assume_tracked(self, var: Expr) -> None:
        """Take `var`, a parameter of a loop's body, to depend on a leaf that is not yet known."""
        self._sets[var] = 1

    def _set_of(self, root: Expr) -> int:
        sets = self._sets
        for node in postorder([root], stop=sets):
            found = 0
            if number := number_of(node):
                found = 1 << number
            elif isinstance(node, TupleItem) and node.args[0] in self._expanded:
                found = self._set_of(field(self._expanded[node.args[0]], node.index))
            elif not _is(node, stop_gradient) and holds_floats(node.type):
                for arg in node.operands()["inputs"] if is_call(node, custom) else node.args:
                    found |= sets[arg]
            sets[node] = found
        return sets[root]

    def differentiable(self, gradients: Expr, with_rules: Expr) -> None:
        """Note a `grad` node of which gradients will be taken in turn.

        Those reach only the leaves that its formulas use, so the formulas are written out once.
        """
        assert _is(gradients, vjp)
        self._expanded[gradients] = with_backward_passes(with_rules)


class _Unreached:
    def __init__(self, sets: dict[Expr, int]) -> None:
        self._sets = sets

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Expr) and not self._sets.get(node)


def _is(node: Expr, op: Any) -> bool:
    return isinstance(node, Call) and node.op is op


def number_of(node: Expr) -> int:
    """The number of the leaf that `node` marks, or zero."""
    return node.attrs.tag if isinstance(node, Call) and node.op is watch else 0
