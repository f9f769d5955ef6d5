"""The way from a routine to object code, top to bottom. Every client of the compiler takes it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from gradsmith.backends.cpu import CPU
from gradsmith.codegen.functions import ModuleText
from gradsmith.errors import ShapeError
from gradsmith.ir import Call, Expr, Tuple, located, postorder
from gradsmith.ir.attrs import Attrs
from gradsmith.ir.counts import definitions
from gradsmith.ir.dims import counts_of, provably_nonnegative, symbols_of
from gradsmith.ir.graph import flatten, is_call
from gradsmith.ir.routine import Routine
from gradsmith.ir.subgraph import everywhere, nested_nodes
from gradsmith.lower.plan import Plan, materialized, plan
from gradsmith.lower.sizes import NO_HINTS, SizeHints, nominal
from gradsmith.ops.composite import expand
from gradsmith.ops.gradient import vjp
from gradsmith.ops.primitive import requirements_of
from gradsmith.ops.primitives.counts import as_check
from gradsmith.passes.autodiff.expand import differentiate, holds_gradient
from gradsmith.passes.counts import order_counts
from gradsmith.passes.dead_rows.packing import LEAST_INTENSITY, skip_dead_rows
from gradsmith.passes.guard_updates import guard_updates
from gradsmith.passes.labels import label_kinds
from gradsmith.passes.loops.optimize import optimize_loops
from gradsmith.passes.loops.roll import roll_loops
from gradsmith.passes.patterns.attention import recognise_attention
from gradsmith.passes.patterns.cross_entropy import (
    keep_logits,
    recognise_cross_entropy,
    share_forward_passes,
)
from gradsmith.passes.patterns.small_tables import project_tables
from gradsmith.passes.precision import use_bfloat16
from gradsmith.passes.rematerialize import not_worth_keeping, rematerialize
from gradsmith.passes.simplify import simplify
from gradsmith.passes.sparse_updates import restrict_to_rows
from gradsmith.target import Target

Observer: TypeAlias = Callable[[str, Routine], None]
LOOP_VALUES = -1  # among the `dropped`, it stands for all that loops compute but their carries


@dataclass(frozen=True)
class CompileOptions:
    target: Target
    precision: str = "float32"
    memory_limit: int | None = None
    shard: Callable[[Routine], Routine] | None = None  # gives one rank's part
    splits_classes: bool = False  # then even a narrow head is fused, which needs one exchange
    dropped: tuple[int, ...] = ()  # more activations to recompute, as a plan search finds them
    row_intensity: float = LEAST_INTENSITY  # from which dead rows are skipped
    hints: SizeHints = NO_HINTS
    profiled: bool = False


def _recognise_patterns(routine: Routine, options: CompileOptions) -> Routine:
    roots = label_kinds(routine.roots) if options.profiled else routine.roots
    roots = everywhere(roots, recognise_attention)
    roots = roots if options.shard else project_tables(roots, nominal)
    if options.splits_classes:  # in float32, where its label's term needs no exchange
        return routine.with_roots(recognise_cross_entropy(roots, least_classes=2))
    rounded = options.precision == "bfloat16"
    return routine.with_roots(recognise_cross_entropy(roots, rounded=rounded))


def _skip_dead_rows(routine: Routine, options: CompileOptions) -> Routine:
    # On ranks, the rows would be chosen from the whole batch, which every rank would then compute.
    if options.shard is not None:
        return routine
    return routine.with_roots(skip_dead_rows(routine.roots, options.row_intensity))


def _roll(routine: Routine, options: CompileOptions) -> Routine:
    """Not on ranks, which can split unrolled steps in more ways than a loop."""
    return routine if options.shard else routine.with_roots(roll_loops(routine.roots))


def _expand_gradients(routine: Routine, options: CompileOptions) -> Routine:
    """Under mixed precision too, since that must tell the backward passes from the optimizer."""
    order, backward = postorder([routine.roots]), set[Expr]()
    for node in order:
        if holds_gradient(node) or not backward.isdisjoint(node.args):
            backward.add(node)
    early = [x for x in (*flatten(routine.graph.result), *routine.checks) if x not in backward]
    nodes = [x for x in order if is_call(x, vjp)]
    whole, forward = differentiate(Tuple([routine.roots, Tuple(nodes), Tuple(early)]))
    roots, gradients, results = whole.args
    routine = routine.with_roots(roots)._replace(forward=forward and (*forward, *results.args))
    return use_bfloat16(routine, gradients) if options.precision == "bfloat16" else routine


def _shard(routine: Routine, options: CompileOptions) -> Routine:
    return routine if options.shard is None else options.shard(routine)


def _expand_composites(routine: Routine, options: CompileOptions) -> Routine:
    """It also notes counts and conditions on sizes, since simplifying may drop their ops."""
    roots = expand(routine.roots, keep=lambda call: call.op in CPU.lowerings)
    calls = [each for each in nested_nodes(postorder([roots])) if isinstance(each, Call)]
    known, found, counts = set(routine.symbols), {}, definitions(calls)
    tests = {}

    @cache
    def undefined(attrs: Attrs) -> list[str]:
        symbols = [str(s) for s in symbols_of(attrs.dims()) if s not in known]
        return symbols or [k.name for k in counts_of(attrs.dims()) if k.name not in counts]

    for node in calls:
        if unknown := undefined(node.attrs):
            raise ShapeError(
                f"{node.op.name} uses the dimension {', '.join(unknown)}, which no argument has",
                where=str(node.origin),
            )
        for each in requirements_of(node):
            if each.margin in found or each.margin in tests or provably_nonnegative(each.margin):
                continue
            if counts_of([each.margin]):
                with located(node.origin):
                    tests[each.margin] = as_check(each)
            else:
                found[each.margin] = each
    routine = routine.with_roots(roots)
    checks = (*routine.checks, *counts.values(), *tests.values())
    return routine._replace(checks=checks, requirements=tuple(found.values()))


def _simplify(routine: Routine, options: CompileOptions) -> Routine:
    return routine.with_roots(keep_logits(share_forward_passes(simplify(routine.roots))))


def _optimize_loops(routine: Routine, options: CompileOptions) -> Routine:
    return routine.with_roots(optimize_loops(routine.roots, LOOP_VALUES in options.dropped))


def _rematerialize(routine: Routine, options: CompileOptions) -> Routine:
    if not routine.forward:
        return routine
    stored = materialized(routine)
    dropped = {*options.dropped, *not_worth_keeping(routine, stored, nominal)}
    return rematerialize(routine, dropped, stored) if dropped else routine


PASSES: dict[str, Callable[[Routine, CompileOptions], Routine]] = {
    # Before gradients, which would be a second use of the scores and the logits.
    "patterns": _recognise_patterns,
    # Before gradients too, so that the backward passes have only the same rows.
    "rows": _skip_dead_rows,
    # After patterns, which must see the masks that a loop would take as operands.
    "roll": _roll,
    "gradients": _expand_gradients,
    # After gradients, so that no exchange needs a rule for its own.
    "shard": _shard,
    "expand": _expand_composites,
    "simplify": _simplify,
    "scans": _optimize_loops,
    # After simplifying, which is what turns a dense update of a table into a scatter.
    "guard": lambda routine, options: guard_updates(restrict_to_rows(routine, nominal)),
    # Last, since simplifying would merge the copies again.
    "rematerialize": _rematerialize,
}


def run_passes(
    routine: Routine,
    options: CompileOptions,
    last: str = "rematerialize",
    observe: Observer | None = None,
) -> Routine:
    """`routine` after those of the passes up to `last` that it has not been through."""
    names = list(PASSES)
    for number in range(routine.passes, names.index(last) + 1):
        routine = PASSES[names[number]](routine, options)._replace(passes=number + 1)
        if observe is not None:
            observe(names[number], routine)
    return routine


def lower(routine: Routine, options: CompileOptions, observe: Observer | None = None) -> Plan:
    """The loop functions for `routine`: scheduled, generated and given their memory."""
    routine = order_counts(run_passes(routine, options, observe=observe))
    return plan(routine, CPU, options.target, options.profiled, options.hints)


def module_text(lowered: Plan, target: Target) -> ModuleText:
    """The LLVM module that exports `entry` and `scratch_size`."""
    module = ModuleText(target, lowered.constants)
    module.add_entry("entry", lowered.entry)
    module.add(lowered.scratch_size, exported=True)
    return module
