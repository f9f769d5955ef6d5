"""Replacing the two marked turns of a loop, in an FX graph, by one call of `python_loop`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import optimization_hint

from gradsmith.frontends.torch.frames import line_in
from gradsmith.frontends.torch.ranges.tracing import COLLECTED, CURRENT, MARK, UnevenLoopError
from gradsmith.frontends.torch.trees import leaves_of

Read = tuple[Any, int, int]  # a tensor, the axis that the turns walk, and where they start


def python_loop(
    body: Callable[..., Any],
    count: int,
    carried: Sequence[Any],
    reads: Sequence[Read],
    shared: Sequence[Any],
) -> list[Any]:
    """`count` turns of `body(*carried, *slices, *shared)`, which gives the next `carried` and then
    other values. The result is the last `carried`, and then each of those values stacked."""
    others = []
    for turn in range(count):
        results = body(*carried, *(x.select(axis, at + turn) for x, axis, at in reads), *shared)
        carried = results[: len(carried)]
        others.append(results[len(carried) :])
    if not count:  # one turn, for the types alone
        slices = (x.select(axis, 0) for x, axis, _ in reads)
        results = body(*(x.clone() for x in carried), *slices, *shared)
        return [*carried, *(y[None][:0] for y in results[len(carried) :])]
    return [*carried, *map(torch.stack, zip(*others, strict=True))]


def fold_loops(program: Any) -> list[int]:
    """Fold every marked loop. Gives the number of turns that each takes in the example."""
    turns = []
    lifted = program.graph_signature.inputs_to_lifted_tensor_constants
    given = (node for node in program.graph.nodes if node.name in lifted)
    constants = {node: program.constants[lifted[node.name]] for node in given}
    for module in list(program.graph_module.modules()):
        if not isinstance(module, fx.GraphModule):
            continue
        marks = module.graph.find_nodes(op="call_function", target=MARK)
        if [mark.args[1] for mark in marks] != [1, 2, 3] * (len(marks) // 3):
            _refuse(marks[0], "it does not run to its end")
        for start in range(0, len(marks), 3):
            count = fx.map_arg(marks[start].args, lambda node: node.meta["val"])[2]
            turns.append(optimization_hint(count) + 1)
            _Loop(module, marks[start : start + 3], constants).fold(f"loop{start // 3}")
        if marks:
            module.recompile()
    return turns


def _refuse(node: fx.Node, reason: str) -> NoReturn:
    raise UnevenLoopError(reason, where=line_in(node.meta.get("stack_trace") or ""))


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)


def _type(node: fx.Node) -> str:
    value = node.meta.get("val")
    return str((value.shape, value.dtype) if isinstance(value, torch.Tensor) else value)


class _Loop:
    def __init__(
        self, module: fx.GraphModule, marks: Sequence[fx.Node], constants: dict[fx.Node, Any]
    ) -> None:
        self.constants = constants
        self.module, self.marks, self.inside = module, marks, set[fx.Node]()
        self.first, self.second = self._turn(*marks[:2]), self._turn(*marks[1:])
        if len(self.first) != len(self.second):
            _refuse(marks[0], "its turns do not have the same ops")
        self.twin = dict(zip(self.first, self.second, strict=True))
        self.starts: dict[fx.Node, fx.Node] = {}  # what turn 1 reads for each that it hands on
        for pair in self.twin.items():
            self._match(*pair)

    def _turn(self, start: fx.Node, end: fx.Node) -> list[fx.Node]:
        """The ops between two marks. Sizes and the marks' operands move out first."""
        nodes, node = [], start.next
        while node is not end:
            following = node.next
            is_fixed = _is_size(node) or node is end.args[0]
            is_fixed = is_fixed or "_assert_scalar" in str(node.target)
            if is_fixed and self.inside.isdisjoint(node.all_input_nodes):
                self.marks[0].prepend(node)
            else:
                self.inside.add(node)
                nodes.append(node)
            node = following
        return nodes

    def _match(self, first: fx.Node, second: fx.Node) -> None:
        forms = (fx.map_arg((x.args, x.kwargs), _type) for x in (first, second))
        if first.target != second.target or operator.ne(*map(repr, forms)):
            _refuse(second, "its turns do not have the same ops on the same shapes")
        for a, b in zip(*(leaves_of((x.args, x.kwargs)) for x in (first, second)), strict=True):
            if not isinstance(b, fx.Node):
                continue
            if b in self.twin:
                fits = a not in self.inside and self.starts.setdefault(b, a) is a
            elif b in self.inside:
                fits = self.twin.get(a) is b
            else:
                fits = a is b or _is_size(b) or self._are_equal_constants(a, b)
            if not fits:
                _refuse(second, "a turn reads more than the turn before it and what precedes them")
        if second.target is CURRENT and second.args[0] in self.inside:
            _refuse(second, "its variable indexes a tensor that is made in the loop")

    def _are_equal_constants(self, first: fx.Node, second: fx.Node) -> bool:
        a, b = self.constants.get(first), self.constants.get(second)
        return a is not None and b is not None and torch.equal(a, b)

    def _later_uses(self) -> tuple[list[fx.Node], list[fx.Node]]:
        """The joins of a value of every turn, and the values of the last turn that are read."""
        joins: dict[fx.Node, None] = {}
        lasts: dict[fx.Node, None] = {}
        for node in self.first + self.second:
            for user in (each for each in node.users if each not in self.inside):
                if (
                    user.target is COLLECTED
                    and self.twin.get(user.all_input_nodes[0]) is user.args[1]
                ):
                    joins[user] = None
                elif node in self.twin:
                    _refuse(user, "what its turns make is used other than by torch.stack or cat")
                else:
                    lasts[node] = None
        return list(joins), list(lasts)

    def fold(self, name: str) -> None:
        graph, (joins, lasts) = self.module.graph, self._later_uses()
        finals = [self.twin[node] for node in self.starts]
        lasts = [node for node in lasts if node not in finals]
        reads = [node for node in self.second if node.target is CURRENT]
        work = [node for node in self.second if node.target is not CURRENT]
        shared = {x: None for node in work for x in node.all_input_nodes if x not in self.inside}
        stacked: list[Any] = [*(join.args[1] for join in joins), *lasts]

        body = fx.Graph()
        images = {}
        for position, node in enumerate([*self.starts, *reads, *shared]):
            images[node] = body.placeholder(f"x{position}")
            images[node].meta["val"] = node.meta.get("val")
        for node in work:
            images[node] = body.node_copy(node, images.__getitem__)
        body.output([images[node] for node in finals + stacked])
        self.module.add_module(name, fx.GraphModule(self.module, body))

        count = self.marks[0].args[2]
        with graph.inserting_before(self.marks[2]):
            operands = list(self.starts.values()), [node.args for node in reads], list(shared)
            call = graph.call_function(python_loop, (graph.get_attr(name), count, *operands))
            call.meta.update(self.marks[0].meta, val=None)
            for position, old in enumerate([*finals, *joins, *lasts]):
                new = graph.call_function(operator.getitem, (call, position))
                if old in lasts:
                    new = graph.call_function(last_of, (new,))
                new.meta = dict(old.meta)
                old.replace_all_uses_with(
                    new, lambda user: user not in self.inside and user not in joins
                )
        for node in [*joins, *reversed(self.first + self.second), *self.marks]:
            graph.erase_node(node)


def last_of(stacked: torch.Tensor) -> torch.Tensor:
    return stacked[-1]
