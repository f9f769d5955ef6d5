"""Counts in a graph: dimensions whose values depend on data.

A call defines the count that its attribute `defines` names. Other nodes only mention the count, in
their types and attributes, so that is an edge which the graph's own walks do not see.
"""

import itertools
from collections.abc import Callable, Collection, Container, Iterable, Mapping

from gradsmith.errors import ShapeError
from gradsmith.ir import hooks
from gradsmith.ir.dims import Atom, Bounded, Dim, counts_of
from gradsmith.ir.graph import flatten, postorder, rewrite, unflatten
from gradsmith.ir.nodes import Call, Expr, Var
from gradsmith.ir.types import Type, tensor_types

_serials = itertools.count()


def fresh_name(stem: str = "count") -> str:
    return f"{stem}#{next(_serials)}"


def defined_by(node: Expr) -> str | None:
    """The name of the count that `node` defines, if any."""
    name = node.attrs.get("defines") if isinstance(node, Call) else None
    return name if isinstance(name, str) else None


def counts_in(type_: Type) -> list[Bounded]:
    return counts_of(size for tensor in tensor_types(type_) for size in tensor.shape)


def mentioned_by(node: Expr) -> list[Bounded]:
    """The counts in the attributes of `node`. Any other in its type is an operand's, or its own."""
    return counts_of(node.attrs.dims()) if isinstance(node, Call) and node.attrs.key else []


def definitions(nodes: Iterable[Expr]) -> dict[str, Expr]:
    """The first of `nodes` to define each count, by its name."""
    found: dict[str, Expr] = {}
    for node in nodes:
        if (name := defined_by(node)) is not None:
            found.setdefault(name, node)
    return found


def in_order_of_need(
    roots: Iterable[Expr],
    more: Callable[[Expr], Iterable[Expr]] = lambda node: (),
    known: Container[Atom] = (),
    stop: Collection[Expr] = (),
) -> list[Expr]:
    """A postorder in which a node also follows the definitions of its counts, and `more` of it.

    Counts that are `known` need no definition, and the walk leaves out the nodes in `stop`.
    """
    roots = list(roots)
    sources = definitions(postorder(roots, stop))
    done = dict.fromkeys(stop)
    waiting: set[str] = set()

    def visit(root: Expr) -> None:
        for node in postorder([root], stop=done):
            for count in (each for each in mentioned_by(node) if each not in known):
                if count.name not in sources or count.name in waiting:
                    raise ShapeError(
                        f"{node!r} uses the size {count.name}, which nothing before it defines",
                        where=str(node.origin),
                    )
                waiting.add(count.name)
                visit(sources[count.name])
                waiting.remove(count.name)
            for first in more(node):
                visit(first)
            done[node] = None

    for root in roots:
        visit(root)
    return list(done)[len(stop) :]


def with_definitions(value: Expr, sources: Mapping[str, Expr]) -> Expr:
    """`value`, in which a tensor that needs only the size of one of `sources` depends on it."""
    if not sources:
        return value
    needs: dict[Expr, frozenset[str]] = {}
    has: dict[Expr, frozenset[str]] = {}

    def tied(leaf: Expr) -> Expr:
        for node in postorder([leaf], stop=needs):
            given = [each.name for each in counts_in(node.type)] if isinstance(node, Var) else []
            own = frozenset([*given, defined_by(node) or ""])
            has[node] = own.union(*(has[arg] for arg in node.args))
            named = frozenset(count.name for count in mentioned_by(node))
            needs[node] = named.union(*(needs[arg] for arg in node.args))
        if not (loose := sorted((needs[leaf] - has[leaf]) & sources.keys())):
            return leaf
        first = flatten(sources[loose[0]])[0].astype("int64")
        return tied(hooks.call_op("grad.after", leaf, hooks.call_op("sum", first)))

    leaves = flatten(value)
    images = [tied(leaf) for leaf in leaves]
    return value if images == leaves else unflatten(value.type, iter(images))


def with_own_counts(root: Expr) -> Expr:
    """A copy of a function's result, with new names for the counts that its type does not show."""
    order, shown = postorder([root]), {count.name for count in counts_in(root.type)}
    names = {name: fresh_name(name) for name in definitions(order) if name not in shown}
    if not names:
        return root
    sizes: dict[Atom, Dim] = {}
    for count in (each for node in order for each in (*counts_in(node.type), *mentioned_by(node))):
        if count.name in names and count not in sizes:
            renamed = Bounded(names[count.name], count.bound)
            sizes[count] = renamed.rebuild(sizes)

    def rename(node: Expr) -> Expr | None:
        if not isinstance(node, Call) or (name := defined_by(node)) not in names:
            return None
        return node.op(**node.operands(), **{**node.attrs, "defines": names[name]})

    return rewrite(root, rename, sizes=sizes)
