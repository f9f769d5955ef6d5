"""The cache key of a compilation, found without expanding the ops that we define ourselves."""

import hashlib
from dataclasses import replace
from typing import Any, NamedTuple

from gradsmith.driver.pipeline import PASSES, CompileOptions, run_passes
from gradsmith.ir import Call, Constant, Expr, Poly, Tuple, TupleItem, Var, postorder
from gradsmith.ir.dims import key_of
from gradsmith.ir.origin import current_origin
from gradsmith.ir.routine import Routine
from gradsmith.ir.subgraph import bodies_of
from gradsmith.ir.types import ShapeType
from gradsmith.loops.tensor_function import TensorFunction
from gradsmith.ops.composite import Composite, body_of
from gradsmith.ops.definition import has_replaced_rules, op_of


class Fingerprint(NamedTuple):
    """Routines with one `key` compile alike, except that each has its own `places` for errors.

    So moving a model within its file, or to another file, does not compile it again.
    """

    key: bytes | None  # None for a graph whose meaning lies in code that is not ours
    places: tuple[str, ...]
    routine: Routine  # to compile: it has been through any passes that finding the key took


class _ForeignError(Exception):
    pass


def fingerprint(routine: Routine, options: CompileOptions, *more: Any) -> Fingerprint:
    """The fingerprint of compiling `routine`, which any sharding is over for, and of `more`."""
    walk = _Walk()
    try:
        params = [walk.number(param) for param in routine.graph.params]
        roots = walk.number(routine.roots)
    except _ForeignError:
        return Fingerprint(None, (), routine)
    is_differentiated = routine.passes > list(PASSES).index("gradients")
    if not is_differentiated and (walk.has_rules or has_replaced_rules()):
        # A user's rule is known only by the graph that it gives.
        return fingerprint(run_passes(routine, options, "gradients"), options, *more)
    plain = routine._asdict() | {
        "graph": (params, roots, walk.lines),
        "reads": [routine.reads.get(param) for param in routine.graph.params],
        "writes": list(routine.writes),
        "checks": len(routine.checks),
        "forward": len(routine.forward),
    }
    origins = [(origin.name, origin.layer, str(origin)) for origin in walk.origins]
    places = {place: n for n, place in enumerate(dict.fromkeys(each[2] for each in origins))}
    names = [(name, layer, places[place]) for name, layer, place in origins]
    text = ascii(
        (
            plain,
            list(walk.calls.values()),
            names,
            replace(options, shard=None, memory_limit=None),
            more,
        )
    )
    return Fingerprint(hashlib.sha256(text.encode()).digest(), tuple(places), routine)


class _Walk:
    """Numbers the nodes of graphs, and describes each in a line of plain data."""

    def __init__(self) -> None:
        self.lines: list[Any] = []
        self.numbers: dict[Expr, int] = {}
        self.has_rules = False  # among the user's composites
        self.origins = {current_origin(): 0}
        self.calls: dict[Any, tuple[int, Any]] = {}  # layers repeat, so each is spelled once

    def number(self, root: Expr) -> int:
        numbers, origins = self.numbers, self.origins
        for node in postorder([root], stop=numbers):
            what, origin = self._describe(node), origins.setdefault(node.origin, len(origins))
            numbers[node] = len(self.lines)
            self.lines.append((what, origin, *[numbers[arg] for arg in node.args]))
        return numbers[root]

    def _describe(self, node: Expr) -> Any:
        if isinstance(node, Call):
            definition = op_of(node)
            if not definition.builtin:
                if not isinstance(definition, Composite):
                    raise _ForeignError
                self.has_rules |= definition.gradient_rule is not None
                return "body", self.number(body_of(node))
            if bodies := bodies_of(node):
                inner = [self.number(Tuple([*x.params, Tuple(x.results)])) for x in bodies.values()]
                settings = tuple(each for each in node.attrs.key if each[0] not in bodies)
                return definition.name, node.arity, _plain(settings), inner
            form = (definition.name, node.arity, node.attrs)
            if (known := self.calls.get(form)) is None:
                spelled = (definition.name, node.arity, _plain(node.attrs.key))
                known = self.calls[form] = (len(self.calls), spelled)
            return known[0]
        if isinstance(node, Constant):
            return "const", node.type, hashlib.sha256(node.data.tobytes()).hexdigest()
        if isinstance(node, Var):
            return "var", node.type, isinstance(node.type, ShapeType) and node.type.dims
        if isinstance(node, TupleItem):
            return "item", node.index
        assert isinstance(node, Tuple), node
        return "tuple"


def _plain(value: Any) -> Any:
    """An attribute as data whose `repr` tells it from every other."""
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, Poly):
        return ["dim", key_of(value)]
    if isinstance(value, TensorFunction):
        return ["loops", value.name, value._form]
    if value is None or value is float or isinstance(value, int | str):
        return value
    raise _ForeignError
