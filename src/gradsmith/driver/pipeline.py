"""The way from a graph to object code, top to bottom."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from gradsmith.backends.cpu import CPU
from gradsmith.codegen.functions import ModuleText
from gradsmith.errors import ShapeError
from gradsmith.ir import Call, Expr, Graph, Tuple, Var, postorder
from gradsmith.ir.dims import Symbol, provably_nonnegative, symbols_of
from gradsmith.ir.graph import flatten
from gradsmith.ir.types import same_type
from gradsmith.lower.memory.state import StateLayout
from gradsmith.lower.nests.materialization import materialized_values
from gradsmith.lower.nests.stages import wants_plain_loads
from gradsmith.lower.plan import Interface, Plan, plan
from gradsmith.lower.sizes import nominal
from gradsmith.ops.composite import expand
from gradsmith.ops.definition import Requirement
from gradsmith.ops.primitive import Primitive, rules_of
from gradsmith.passes.guard_updates import Update, contract_updates, guard_updates
from gradsmith.passes.patterns.cross_entropy import keep_logits, share_forward_passes
from gradsmith.passes.rematerialize import not_worth_keeping, rematerialize
from gradsmith.passes.simplify import simplify
from gradsmith.target import Target

Observer: TypeAlias = Callable[[str, Expr], None]


class Source(NamedTuple):
    """What to compile. The parameters of `graph` that are not in `reads` are its arguments."""

    graph: Graph
    layout: StateLayout
    reads: Mapping[Var, str]
    writes: Mapping[str, Expr]
    dropped: tuple[int, ...] = ()  # more activations to recompute: see `passes.rematerialize`

    @property
    def arguments(self) -> list[Var]:
        return [param for param in self.graph.params if param not in self.reads]

    @property
    def symbols(self) -> list[Symbol]:
        return symbols_of(dim for argument in self.arguments for dim in argument.shape)

    @property
    def values(self) -> Expr:
        """The results, flat, then the values written."""
        return Tuple([*flatten(self.graph.result), *self.writes.values()])


class Simplified(NamedTuple):
    """A source's values as a graph of primitives, and the conditions on its sizes."""

    values: Expr
    requirements: list[Requirement]

    def stored(self) -> set[Expr]:
        """The nodes that get a buffer when nothing is recomputed."""
        return materialized_values(postorder(self.values.args), self.values.args, wants_plain_loads)


def _unobserved(name: str, values: Expr) -> None:
    pass


def lower(
    source: Source, target: Target, profiled: bool = False, observe: Observer = _unobserved
) -> Plan:
    """The loop functions for `source`. `observe` sees the graph after each pass."""
    return plan_source(source, simplified(source, observe), target, profiled, observe)


def simplified(source: Source, observe: Observer = _unobserved) -> Simplified:
    """The first half of `lower`, which is the same whatever is recomputed."""
    for name, value in source.writes.items():
        assert same_type(value.type, source.layout.slots[name].type), name
    observe("input", values := source.values)
    observe("expand", values := expand(values, keep=lambda call: call.op in CPU.lowerings))
    # Before simplifying, which may drop the very op whose sizes would have been wrong.
    requirements = _requirements(values, set(source.symbols))
    observe("simplify", values := keep_logits(share_forward_passes(simplify(values))))
    if source.writes:
        observe("guard", values := _guarded(source, values))
    return Simplified(values, requirements)


def _guarded(source: Source, values: Expr) -> Expr:
    values = contract_updates(values, values.args[-len(source.writes) :])
    results = values.args[: -len(source.writes)]
    old = {name: var for var, name in source.reads.items()}
    updates = [
        Update(name, source.layout.slots[name].owner, old[name], new)
        for name, new in zip(source.writes, values.args[len(results) :], strict=True)
    ]
    return Tuple([*results, *guard_updates(updates, results).values()])


def plan_source(
    source: Source,
    graph: Simplified,
    target: Target,
    profiled: bool = False,
    observe: Observer = _unobserved,
) -> Plan:
    """The second half of `lower`."""
    values, requirements = graph
    stored = graph.stored()
    if dropped := {*source.dropped, *not_worth_keeping(values, stored, nominal)}:
        observe("recompute", values := rematerialize(values, dropped, stored))
    results = values.args[: len(values.args) - len(source.writes)]
    writes = dict(zip(source.writes, values.args[len(results) :], strict=True))
    interface = Interface(
        source.symbols, source.arguments, results, source.layout, source.reads, writes, requirements
    )
    return plan(interface, CPU, target, profiled)


def _requirements(root: Expr, known: set[Symbol]) -> list[Requirement]:
    """The conditions on sizes that must be checked at entry, one for each distinct margin."""
    found = {}
    for node in postorder([root]):
        if not isinstance(node, Call):
            continue
        if unknown := [str(s) for s in symbols_of(node.attrs.dims()) if s not in known]:
            raise ShapeError(
                f"{node.op.name} uses the dimension {', '.join(unknown)}, which no argument has",
                where=str(node.origin),
            )
        for each in rules_of(node).requirements() if isinstance(node.op, Primitive) else ():
            if each.margin not in found and not provably_nonnegative(each.margin):
                found[each.margin] = each
    return list(found.values())


def module_text(lowered: Plan, target: Target) -> ModuleText:
    """The LLVM module that exports `entry` and `scratch_size`."""
    module = ModuleText(target, lowered.constants)
    module.add_entry("entry", lowered.entry)
    module.add(lowered.scratch_size, exported=True)
    return module
