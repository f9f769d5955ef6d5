"""Closed graphs as attributes: the bodies of loops and of branches."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from gradsmith.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from gradsmith.ir.attrs import Attrs, Sized
from gradsmith.ir.counts import defined_by
from gradsmith.ir.dims import Atom, Dim, Poly
from gradsmith.ir.graph import differentiated_by, flatten, postorder, rewrite, unflatten
from gradsmith.ir.nodes import Call, Constant, Expr, Invoke, Tuple, TupleItem, Var
from gradsmith.ir.origin import located
from gradsmith.ir.types import TensorType, substitute_type


class Subgraph(Sized):
    """Tensors computed from `params` alone. Its dimensions are those of the graph around it.

    Two are equal if they are built alike, on the same lines of the user's program.
    """

    def __init__(self, params: Iterable[Var], results: Iterable[Expr]) -> None:
        self.params, self.results = tuple(params), tuple(results)
        self.order = postorder([*self.params, *self.results])
        for value in (*self.params, *self.results):
            if not isinstance(value.type, TensorType):
                raise InvalidTypeError(f"a body takes and gives tensors, not {value.type}")
        for node in self.order[len(self.params) :]:
            if isinstance(node, Var):
                raise InvalidValueError(f"a body uses {node}, which is none of its parameters")
            if defined_by(node) is not None:
                raise UnsupportedError(
                    "a size that depends on data cannot arise inside a loop or a branch",
                    hint="select before it, or keep every element and use op.where",
                    where=str(node.origin),
                )
            if isinstance(node, Invoke):
                raise UnsupportedError(
                    f"the body of a loop or a branch cannot call the function {node.callee}",
                    hint="make that a gs.composite",
                )

    def __call__(self, args: Iterable[Expr]) -> tuple[Expr, ...]:
        """The results on `args`, in nodes of their own."""
        given: dict[Expr, Expr] = dict(zip(self.params, args, strict=True))
        return rewrite(Tuple(self.results), replace=given, fresh=True).args

    @cached_property
    def structure(self) -> tuple[Any, ...]:
        """Plain data that is equal for graphs that are built alike."""
        numbers = {node: number for number, node in enumerate(self.order)}
        lines = ((_label(node), *(numbers[arg] for arg in node.args)) for node in self.order)
        return (*lines, tuple(numbers[result] for result in self.results))

    @cached_property
    def _key(self) -> tuple[Any, ...]:
        places = tuple((x.origin.file, x.origin.line, x.origin.layer) for x in self.order)
        return hash(self.structure), self.structure, places

    def __hash__(self) -> int:
        return int(self._key[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Subgraph) and (self is other or self._key == other._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Subgraph, (self.params, self.results)

    def __repr__(self) -> str:
        return f"<body of ({', '.join(map(repr, self.params))})>"

    def dims(self) -> Iterator[Poly]:
        yield from (dim for each in self.params for dim in each.shape if isinstance(dim, Poly))
        yield from (dim for x in self.order if isinstance(x, Call) for dim in x.attrs.dims())

    def substitute(self, sizes: Mapping[Atom, Dim]) -> Subgraph:
        params = [Var(each.name_hint, substitute_type(each.type, sizes)) for each in self.params]
        given: dict[Expr, Expr] = dict(zip(self.params, params, strict=True))
        return Subgraph(params, rewrite(Tuple(self.results), replace=given, sizes=sizes).args)


def _label(node: Expr) -> Any:
    if isinstance(node, Call):
        return node.op, node.arity, node.attrs
    if isinstance(node, Constant):
        return node.type, node.data.tobytes()
    return node.index if isinstance(node, TupleItem) else node.type


class HasBodies:
    """The mark of an op with a `Subgraph` among its attributes."""


def bodies_of(node: Expr) -> dict[str, Subgraph]:
    if not isinstance(node, Call) or not isinstance(node.op, HasBodies):
        return {}
    return {name: value for name, value in node.attrs.items() if isinstance(value, Subgraph)}


def map_bodies(node: Expr, transform: Callable[[Expr], Expr]) -> Expr:
    """`node` with `transform` applied to the tuple of results of each body that it has."""
    if not (bodies := bodies_of(node)):
        return node
    assert isinstance(node, Call)
    with located(node.origin):
        new = {k: Subgraph(x.params, transform(Tuple(x.results)).args) for k, x in bodies.items()}
        if new == bodies:
            return node
        return Call(node.op, node.args, node.arity, Attrs({**node.attrs, **new}), node.type)


def in_bodies(root: Expr, transform: Callable[[Expr], Expr]) -> Expr:
    """`root` with `transform` applied to the bodies in it, but not to the bodies in those."""
    if not any(map(bodies_of, postorder([root]))):
        return root
    return rewrite(root, lambda x: None if (new := map_bodies(x, transform)) is x else new)


def everywhere(root: Expr, transform: Callable[[Expr], Expr]) -> Expr:
    """`transform` applied to the bodies in `root`, innermost first, and then to `root`."""
    return transform(in_bodies(root, lambda body: everywhere(body, transform)))


def nested_nodes(order: Iterable[Expr]) -> Iterator[Expr]:
    """The nodes of `order`, each after those of its bodies."""
    for node in order:
        for body in bodies_of(node).values():
            yield from nested_nodes(body.order)
        yield node


class _Outside:
    def __init__(self, made: Container[Expr]) -> None:
        self._made = made

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Call | Var | Constant) and node not in self._made


def close(
    params: Sequence[Var], results: Sequence[Sequence[Expr]], made: Container[Expr]
) -> tuple[list[Subgraph], list[Expr]]:
    """A body for each list of `results`, and the captures that all of them take after `params`.

    The bodies hold the calls in `made` and constants of one element. The rest is captured.
    """
    inside: set[Expr] = set(params)
    roots = [Tuple(each) for each in results]
    order = postorder(roots, stop=_Outside(made))
    for node in order:
        if node in made or node in roots or not inside.isdisjoint(node.args):
            inside.add(node)
    if outer := differentiated_by(order) - inside:
        raise UnsupportedError(
            f"a gradient inside a loop or a branch cannot be by {outer.pop()!r}, from outside it",
            hint="pass that value in, or use op.grad.watch(value) inside",
        )
    captures: dict[Expr, Var] = {}

    def captured(value: Expr) -> Expr:
        if isinstance(value, Constant) and value.data.size == 1:
            return value
        name = value.name_hint if isinstance(value, Var) else value.origin.name or "captured"
        return captures.setdefault(value, Var(name, TensorType(value.shape, value.dtype)))

    read = dict.fromkeys(a for node in order if node in inside for a in node.args)
    images = {x: unflatten(x.type, map(captured, flatten(x))) for x in read if x not in inside}
    every = (*params, *captures.values())
    return [Subgraph(every, rewrite(root, replace=images).args) for root in roots], list(captures)
