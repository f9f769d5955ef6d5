"""Walking and rewriting expression graphs, in linear time and without recursion."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from operator import is_
from typing import NamedTuple, TypeGuard

from gradsmith.ir import hooks
from gradsmith.ir.dims import Atom, Dim
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.nodes import Call, Expr, Tuple, TupleItem, Var, resize
from gradsmith.ir.origin import NOWHERE, current_origin, located
from gradsmith.ir.types import TensorType, Type

# A gradient is by a node, not by its value, so every rewrite must know these two ops.
GRAD, WATCH = "grad.vjp", "grad.watch"


class Graph(NamedTuple):
    """A function as passes see it: calls refer to each other directly, and to `params`."""

    params: tuple[Var, ...]
    result: Expr


def is_call(node: Expr, op: object) -> TypeGuard[Call]:
    return isinstance(node, Call) and node.op is op


def postorder(roots: Iterable[Expr], stop: Container[Expr] = ()) -> list[Expr]:
    """Every node that `roots` need, arguments first and left to right, short of those in `stop`."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        node, pending = stack[-1]
        for arg in pending:
            if arg not in seen and arg not in stop:
                seen.add(arg)
                if arg.args:
                    stack.append((arg, iter(arg.args)))
                    break
                order.append(arg)
        else:
            stack.pop()
            if node is not None:
                order.append(node)
    return order


def users_of(order: Sequence[Expr]) -> dict[Expr, list[Expr]]:
    """The distinct nodes that take each node of a postorder as an argument."""
    users: dict[Expr, list[Expr]] = {node: [] for node in order}
    for node in order:
        for arg in dict.fromkeys(node.args):
            users.setdefault(arg, []).append(node)
    return users


def rewrite(
    root: Expr,
    rule: Callable[[Expr], Expr | None] | None = None,
    replace: Mapping[Expr, Expr] | None = None,
    sizes: Mapping[Atom, Dim] | None = None,
    fresh: bool = False,
) -> Expr:
    """Rebuild `root` from the leaves up.

    Nodes in `replace` become their entries, and symbols their `sizes`. `rule` sees every other node
    once, with its arguments already rewritten, and returns a replacement or None. New nodes inherit
    the origin of the node that they stand for, and a field of a literal tuple is that field.
    Unchanged nodes are shared with `root` unless `fresh` is set. What replaces a node that a
    gradient is taken by is `pinned`.
    """
    images = dict(replace or {})
    outer, order = current_origin(), postorder([root], stop=images)
    wrt = differentiated_by(order)
    images.update({node: pinned(images[node]) for node in wrt if node in images})
    for node in order:
        args = tuple(map(images.__getitem__, node.args))
        is_changed = fresh or not all(map(is_, args, node.args))
        is_changed = is_changed or (bool(args) and isinstance(args[0], Tuple))
        if not (is_changed or rule or sizes):
            images[node] = node
            continue
        with located(outer if node.origin is NOWHERE else node.origin):
            if sizes:
                image = resize(node, args, sizes)
            elif is_changed:
                image = node.with_args(args)
            else:
                image = node
            changed = rule(image) if rule else None
            if changed is not None and node in wrt:
                changed = pinned(changed)
        images[node] = image if changed is None else changed
    return images[root]


def on_images(node: Expr, images: Mapping[Expr, Expr]) -> Expr:
    """`node` with each argument replaced by its image."""
    args = tuple(map(images.__getitem__, node.args))
    if all(map(is_, args, node.args)):
        return node
    with located(node.origin):
        return node.with_args(args)


def rebuilt(root: Expr, images: dict[Expr, Expr]) -> Expr:
    """The image of `root`. `images` gains the nodes beneath it, so many calls take linear time."""
    for node in postorder([root], stop=images):
        images[node] = on_images(node, images)
    return images[root]


def substituted(order: Sequence[Expr], answers: Mapping[Expr, Expr]) -> Expr:
    """The last of `order` with nodes replaced by `answers`, which are built on earlier nodes."""
    images: dict[Expr, Expr] = {}
    wrt = differentiated_by(order)
    for node in order:
        if (answer := answers.get(node, node)) is not node:
            images[node] = rebuilt(pinned(answer) if node in wrt else answer, images)
        elif node not in images:
            images[node] = on_images(node, images) if node.args else node
    return images[order[-1]]


def differentiated_by(nodes: Iterable[Expr]) -> set[Expr]:
    """The nodes that the `grad` nodes among `nodes` take gradients by, or by a field of."""
    calls = (node for node in nodes if isinstance(node, Call) and node.op.name == GRAD)
    return {holder(value)[0] for call in calls for value in call.operands()["wrt"]}


def pinned(value: Expr) -> Expr:
    """`value` in nodes of its own, whose gradients leave out the other uses of `value`."""
    leaves = (hooks.call_op(WATCH, x) if is_float(x.dtype) else x for x in flatten(value))
    return unflatten(value.type, leaves)


def holder(tensor: Expr) -> tuple[Expr, tuple[int, ...]]:
    """The node that computes `tensor`, and the fields that lead to it if that gives a tuple."""
    path: tuple[int, ...] = ()
    while isinstance(tensor, TupleItem | Tuple):
        if isinstance(tensor, TupleItem):
            path, tensor = (tensor.index, *path), tensor.args[0]
        else:
            tensor, path = tensor.args[path[0]], path[1:]
    return tensor, path


def field(value: Expr, index: int) -> Expr:
    """Field `index` of a tuple, seen through a literal one."""
    return value.args[index] if isinstance(value, Tuple) else value[index]


def fields(value: Expr) -> list[Expr]:
    """The fields of a tuple, or a tensor by itself."""
    if isinstance(value.type, TensorType):
        return [value]
    return [field(value, index) for index in range(len(value.type.fields))]


def flatten(value: Expr) -> list[Expr]:
    """The tensors in `value`, depth first."""
    if isinstance(value.type, TensorType):
        return [value]
    return [leaf for each in fields(value) for leaf in flatten(each)]


def unflatten(type_: Type, leaves: Iterator[Expr]) -> Expr:
    """The inverse of `flatten`."""
    if isinstance(type_, TensorType):
        return next(leaves)
    return Tuple([unflatten(each, leaves) for each in type_.fields])
