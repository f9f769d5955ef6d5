"""Exporting `torch.cond`, `scan` and `while_loop` without Dynamo, which cannot follow our modes.

Each body is traced in line, between two marks, and is then cut out as a graph module of its own.
That leaves the graph as PyTorch would have exported it.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from gradsmith.errors import UnsupportedError

_library: Any = torch.library.Library("gradsmith_control", "DEF")  # type: ignore[no-untyped-call]


def _mark(schema: str, fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, fake, "CompositeExplicitAutograd")
    target = getattr(torch.ops.gradsmith_control, name).default
    torch.library.register_fake(target, fake, lib=_library)
    return target


def _results(kind: str, bodies: Any, first: Any, xs: Any, likes: Sequence[Tensor]) -> list[Tensor]:
    stacked = range(len(first), len(likes)) if kind == "scan" else ()
    shapes = [(xs[0].shape[0], *y.shape) if n in stacked else y.shape for n, y in enumerate(likes)]
    return [y.new_empty(shape) for y, shape in zip(likes, shapes, strict=True)]


# `_enter` gives a token and the body's parameters. `_leave` takes the token, and gives another.
_enter = _mark(
    "enter(Tensor[] likes) -> Tensor[]", lambda likes: [x.new_empty(x.shape) for x in likes]
)
_leave = _mark("leave(Tensor token, Tensor[] results) -> Tensor", lambda x, _: x.new_empty(()))
_control = _mark(
    "control(str kind, Tensor[] bodies, Tensor[] first, Tensor[] xs, Tensor[] likes) -> Tensor[]",
    _results,
)


class InlineBodies:
    """The three ops, as marks in a trace, and as plain Python when the model really runs."""

    def cond(self, predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
        if not (torch.compiler.is_exporting() and torch.is_tensor(predicate)):
            return (if_true if predicate else if_false)(*operands)
        yes, no = (_traced(each, predicate, [], operands) for each in (if_true, if_false))
        if pytree.tree_structure(yes[1]) != pytree.tree_structure(no[1]):
            raise UnsupportedError("the branches of torch.cond return different structures")
        return _joined("cond", [yes[0], no[0]], [predicate], [], yes[1])

    def scan(self, combine: Any, first: Any, xs: Any, additional_inputs: Sequence[Any] = ()) -> Any:
        if torch.compiler.is_exporting():
            slices = [x.new_zeros(x.shape[1:]) for x in xs]
            body, result = _traced(combine, first[0], [*first, *slices], additional_inputs)
            return _joined("scan", [body], first, xs, result)
        carry, ys = first, []
        for row in zip(*xs, strict=True):
            carry, y = combine(*pytree.tree_leaves(carry), *row, *additional_inputs)
            ys.append(y)
        return carry, pytree.tree_map(lambda *y: None if y[0] is None else torch.stack(y), *ys)

    def while_loop(self, condition: Any, body: Any, first: Any, captures: Sequence[Any]) -> Any:
        carry = tuple(map(torch.as_tensor, first))
        if torch.compiler.is_exporting():
            test, step = (_traced(each, carry[0], carry, captures) for each in (condition, body))
            return _joined("while_loop", [test[0], step[0]], carry, [], step[1])
        while condition(*pytree.tree_leaves(carry), *captures):
            carry = body(*pytree.tree_leaves(carry), *captures)
        return carry


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if torch.is_tensor(x)]


def _traced(function: Any, anchor: Tensor, likes: Any, captures: Any) -> tuple[Tensor, Any]:
    token, *params = _enter([anchor, *likes])
    result = pytree.tree_map_only((bool, int, float), torch.as_tensor, function(*params, *captures))
    return _leave(token, _tensors(result)), result


def _joined(kind: str, bodies: list[Tensor], first: Any, xs: Any, like: Any) -> Any:
    results = iter(_control(kind, bodies, list(first), list(xs), _tensors(like)))
    return pytree.tree_map_only(Tensor, lambda _: next(results), like)


def outline_bodies(root: fx.GraphModule) -> None:
    """Turn the marks in `root` and its parts into PyTorch's higher-order ops, innermost first."""
    for module in [each for each in root.modules() if isinstance(each, fx.GraphModule)]:
        if marks := [node for node in module.graph.nodes if node.target is _control]:
            for node in marks:
                _outline(module, node)
            module.recompile()


def _outline(module: fx.GraphModule, node: Any) -> None:
    kind, leaves, first, xs, _ = node.args
    graph, regions = module.graph, [list(_region(leave))[::-1] for leave in leaves]
    inside = {each for region in regions for each in region}
    read = (arg for region in regions for each in region[1:] for arg in each.all_input_nodes)
    captures = tuple(dict.fromkeys(arg for arg in read if arg not in inside))
    bodies = []
    for number, region in enumerate(regions):
        module.add_submodule(name := f"{node.name}_body{number}", _module_of(region, captures))
        with graph.inserting_before(node):
            bodies.append(graph.get_attr(name))
    node.target = getattr(torch.ops.higher_order, kind)
    if kind == "cond":
        node.args = (*first, *bodies, captures)
    else:
        node.args = (*bodies, tuple(first), *([tuple(xs)] if xs else []), captures)
    for each in (each for region in regions for each in reversed(region)):
        if each.users:
            raise UnsupportedError(
                f"a tensor from a body of {kind} is used outside it, or has its own backward rule",
                hint="return it from the body, and write the body with plain ops",
            )
        graph.erase_node(each)


def _region(leave: Any) -> Iterator[fx.Node]:
    """A body's nodes and marks, from the last. Sizes stay out, since later nodes share them."""
    enter, node = leave.args[0].args[0], leave
    while node is not enter:
        is_size = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
        if node.op != "get_attr" and not (is_size and _is_known_outside(node, enter)):
            yield node
        node = node.prev
    yield enter


def _is_known_outside(size: fx.Node, enter: fx.Node) -> bool:
    return all(
        arg < enter or (not torch.is_tensor(arg.meta.get("val")) and _is_known_outside(arg, enter))
        for arg in size.all_input_nodes
    )


def _module_of(region: Sequence[Any], captures: Sequence[fx.Node]) -> fx.GraphModule:
    enter, *nodes, leave = region
    graph = fx.Graph()
    params = [graph.placeholder(f"carried{n}") for n in range(1, len(enter.args[0]))]
    images = {each: graph.placeholder(f"captured{n}") for n, each in enumerate(captures)}
    for node in nodes:
        if node.target is not operator.getitem or node.args[0] is not enter:
            images[node] = graph.node_copy(node, images.__getitem__)
        elif node.args[1]:
            images[node] = params[node.args[1] - 1]
    for node, image in images.items():
        image.meta.update(node.meta)
    graph.output(tuple(images[each] for each in leave.args[1]))
    return fx.GraphModule(torch.nn.Module(), graph)
