"""From a graph to the loop functions that run it, in one calling convention.

    status = entry(state, frozen, scratch, arguments, host)
    bytes = scratch_size(arguments)

`arguments` is an array of 64-bit words: the number of workers, the value of each symbol, the
address of each argument, then the address of each result. A status above zero counts from
one into `Plan.failures`, and means that the state is as it was, unless the failure is `Skipped`.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from gradsmith.errors import OutOfMemoryError
from gradsmith.ir import Call, Dim, Expr, Requirement, TensorType, postorder
from gradsmith.ir.dims import (
    Atom,
    Bounded,
    Extremum,
    Symbol,
    dim_max,
    provably_at_most,
    round_up,
    variables_of,
)
from gradsmith.ir.dims.bounds import upper_bound
from gradsmith.ir.dims.polynomial import terms_of
from gradsmith.ir.graph import flatten
from gradsmith.ir.routine import Routine
from gradsmith.ir.subgraph import nested_nodes
from gradsmith.loops import statements as loops
from gradsmith.loops.nests import loop, when
from gradsmith.loops.scalars import Buffer, Computed, Scalar, index_value, nonnegative, number
from gradsmith.loops.statements import Let, LoopFunction, Pointer, Return, Statement, Store, View
from gradsmith.lower.backend import Backend
from gradsmith.lower.counts import counts_used
from gradsmith.lower.descriptions import Describer, KernelInfo, Phases, phases_of
from gradsmith.lower.kernel import (
    FAILURE,
    HOST,
    STATUS,
    WORKERS,
    WORKSPACE,
    Kernel,
    KernelContext,
    KernelSpec,
    canonical_form,
)
from gradsmith.lower.memory.arena import Lifetime, plan_arena
from gradsmith.lower.memory.in_place import in_place_aliases
from gradsmith.lower.memory.state import ADDRESS_BYTES, strides_of
from gradsmith.lower.nests.materialization import materialized_values
from gradsmith.lower.nests.stages import build_stages
from gradsmith.lower.schedule.fusion import fuse
from gradsmith.lower.schedule.order import dependencies, schedule
from gradsmith.lower.sizes import SizeHints
from gradsmith.lower.stage import Fused, Stage, Stages
from gradsmith.lower.templates import numbered
from gradsmith.lower.tensors import ALIGNMENT, Tensor, strides_in_order
from gradsmith.target import Target

STATE, FROZEN, SCRATCH = (Buffer(name, "uint8") for name in ("state", "frozen", "scratch"))
WORDS = Buffer("arguments", "int64")
_MAPPED = Buffer("mapped", "int64")  # the frozen block, in which a mapped slot is an address
FLAGS = 16  # bytes into the scratch memory, after the value and the bound of a failed check
_COUNT = Buffer("count", "int64")  # one name for all, since they may take turns at one address
_CLEAR = number(0, "uint8")
_MOST_EXTREMA = 2  # in a comparison to prove: each doubles the cases
_MOST_TERMS = 4  # a longer offset gets a name, so that those above it stay short


class Skipped(NamedTuple):
    """The failure of a call that ran to its end, but left some elements as they were.

    The scratch memory then has a byte for each of `names` from `FLAGS` on, set for those concerned,
    and starts with the int64 number of the first, counted from one.
    """

    names: tuple[str, ...]


class _Generated(NamedTuple):
    kernel: Kernel
    function: LoopFunction
    buffers: tuple[Buffer, ...]  # those of the canonical form that it really uses
    workspace_bytes: Dim
    counts: tuple[Bounded, ...]


class KernelCall(NamedTuple):
    generated: _Generated
    buffers: tuple[Buffer, ...]
    stages: list[Stage]


@dataclass
class Plan:
    entry: LoopFunction
    scratch_size: LoopFunction
    constants: dict[Buffer, bytes]
    kernels: list[KernelInfo]
    failures: list[Call | Requirement | Skipped]
    sizing: list[Let]  # they give `total` its value, from the symbols and `WORKERS`
    total: Dim


def materialized(routine: Routine) -> set[Expr]:
    """The nodes of a routine of primitives that get a buffer."""
    values = routine.values.args
    return materialized_values(postorder([*routine.checks, *values]), values)


def plan(
    routine: Routine, backend: Backend, target: Target, profiled: bool, hints: SizeHints
) -> Plan:
    """`routine` holds only primitives, and the composites that `backend` lowers."""
    views, given, sinks = _bind(routine)
    stages = build_stages(
        given, sinks, routine.checks, materialized(routine), backend.lowerings, target
    )
    state = {tensor.buffer for _, tensor in sinks[len(sinks) - len(routine.writes) :]}
    needs = dependencies(stages, state)
    kernels = fuse(stages, schedule(stages, needs), needs, backend)
    steps = generate_calls(kernels, stages, routine.symbols, target, hints, {})
    header = int(round_up(FLAGS + len(stages.flags), ALIGNMENT))
    sizing, addresses, total = _allot(steps, stages, header, hints)
    addresses |= {flag: Pointer(SCRATCH, n) for n, flag in enumerate(stages.flags.values(), FLAGS)}

    scalars = (WORKERS, *routine.symbols)
    start: list[Statement] = [Let(s, Computed(WORDS[n]).dim) for n, s in enumerate(scalars)]
    requirements = [
        *routine.requirements,
        *_addressable([*routine.checks, *(x for x, _ in sinks)], target),
    ]
    failures: list[Call | Requirement | Skipped] = list(requirements)
    body = list(start)
    for status, requirement in enumerate(requirements, 1):
        body += when(nonnegative(-requirement.margin - 1), [Return(status)])
    body += sizing
    body += loop("flag", len(stages.flags), lambda n: [Store(SCRATCH, FLAGS + n, _CLEAR)])
    addresses |= {b: source for b, source in views.items() if isinstance(source, Pointer)}
    if any(slot.mapped for slot in routine.layout.slots.values()):
        body.append(View(_MAPPED, Pointer(FROZEN)))
    body += [View(b, source) for b, source in views.items() if not isinstance(source, Pointer)]
    for position, (generated, buffers, members) in enumerate(steps):
        if members[0].ordering.can_fail:
            assert isinstance(members[0].source, Call)
            failures.append(members[0].source)
        pointers = [addresses.get(buffer, Pointer(buffer)) for buffer in buffers]
        if profiled and position == 0:
            body.append(loops.HostCall(HOST, "mark", ()))
        body.append(_run(generated, pointers, scalars, len(failures), header, backend))
        for buffer in stages.counts.keys() & members[0].writes:
            body.append(View(_COUNT, addresses[buffer]))
            body.append(Let(count := stages.counts[buffer], Computed(_COUNT[0]).dim))
            if profiled:  # for the next mark to read
                body += [View(_COUNT, Pointer(SCRATCH)), Store(_COUNT, 0, index_value(count.dim))]
        if profiled:
            body.append(loops.HostCall(HOST, "mark", ()))
    if stages.flags:
        failures.append(Skipped(tuple(stages.flags)))
        body += _fail_if_flagged(len(stages.flags), len(failures))
    phases = phases_of(routine) if profiled else Phases()
    describe = Describer(stages, phases, state, backend.parallel_cycles)
    return Plan(
        LoopFunction("entry", (STATE, FROZEN, SCRATCH, WORDS, HOST), body, returns_status=True),
        LoopFunction(
            "scratch_size", (WORDS,), [*start, *sizing, Return(total)], returns_status=True
        ),
        stages.constants,
        [describe(each.generated.kernel, each.buffers, each.stages) for each in steps],
        failures,
        sizing,
        total,
    )


def _fail_if_flagged(count: int, status: int) -> list[Statement]:
    first = Buffer("first", "int64")

    def test(n: Dim) -> list[Statement]:
        report: list[Statement] = [Store(first, 0, index_value(n + 1)), Return(status)]
        return when(SCRATCH[FLAGS + n].ne(_CLEAR), report)

    return [View(first, Pointer(SCRATCH)), *loop("flag", count, test)]


def _addressable(values: Sequence[Expr], target: Target) -> list[Requirement]:
    """That no tensor, stored or not, is so large that offsets and their sums could overflow."""
    limit = min(1 << 56, (1 << target.pointer_bits - 1) - 1)
    types = dict.fromkeys(x.type for x in nested_nodes(postorder(values)) if isinstance(x, Call))
    sizes = {upper_bound(each.nbytes): each for each in types if isinstance(each, TensorType)}
    largest: dict[Dim, Requirement] = {}
    for nbytes, type_ in sizes.items():
        if not any(provably_at_most(nbytes, other) for other in (limit, *largest)):
            message = f"{type_} would take {{}} bytes, which is more than can be addressed"
            requirement = Requirement(limit - nbytes, message, (nbytes,))
            if isinstance(nbytes, int):
                raise OutOfMemoryError(requirement.explain([nbytes]))
            largest = {n: each for n, each in largest.items() if not provably_at_most(n, nbytes)}
            largest[nbytes] = requirement
    return list(largest.values())


def _bind(
    routine: Routine,
) -> tuple[dict[Buffer, Pointer | Scalar], dict[Expr, Tensor], list[tuple[Expr, Tensor]]]:
    """Where the outside buffers are, the tensor of each parameter, and where each result goes."""
    views: dict[Buffer, Pointer | Scalar] = {}
    arguments, passed = routine.arguments, []
    for word, value in enumerate(
        (*arguments, *flatten(routine.graph.result)), 1 + len(routine.symbols)
    ):
        buffer = Buffer(f"argument{word}", value.dtype)
        views[buffer] = WORDS[word]
        passed.append((value, Tensor(buffer, strides_in_order(value.shape), value.dtype)))
    given, results = dict(passed[: len(arguments)]), passed[len(arguments) :]
    slots = {name: given[var] for var, name in routine.reads.items() if var in given}
    for index, (name, slot) in enumerate(routine.layout.slots.items()):
        if slot.offset is not None:
            buffer = Buffer(f"slot{index}", slot.type.dtype)
            views[buffer] = Pointer(FROZEN if slot.frozen else STATE, slot.offset)
            if slot.mapped:
                views[buffer] = _MAPPED[slot.offset // ADDRESS_BYTES]
            slots[name] = Tensor(buffer, strides_of(slot), buffer.dtype)
    given |= {var: slots[name] for var, name in routine.reads.items()}
    return views, given, results + [(x, slots[name]) for name, x in routine.writes.items()]


def generate_calls(
    kernels: Sequence[Fused],
    stages: Stages,
    symbols: Sequence[Atom],
    target: Target,
    hints: SizeHints,
    shared: dict[object, LoopFunction],
) -> list[KernelCall]:
    """The call of each kernel. `shared` gains the helpers that many of them call."""

    @cache
    def generated(plain: KernelSpec, names: tuple[Buffer, ...], can_fail: bool) -> _Generated:
        buffers = tuple(buffer for buffer in names if buffer not in plain.private)
        fixed: tuple[Buffer | Atom, ...] = (WORKSPACE, FAILURE, HOST, STATUS, WORKERS, *symbols)
        counts = counts_used(plain) if stages.counts else ()
        context = KernelContext(target, (*fixed, *counts, *buffers), shared, hints)
        kernel = plain.generate(context)
        function = context.function(kernel.name, kernel.body, can_fail)
        return _Generated(kernel, function, buffers, context.workspace_bytes, counts)

    steps, aliases = [], in_place_aliases(kernels, stages)
    known: dict[Hashable, tuple[_Generated, list[int]]] = {}
    for each in kernels:
        sharing, buffers = numbered([aliases.get(buffer, buffer) for buffer in each.buffers])
        if (key := (each.template, sharing)) not in known:
            plain, names = canonical_form(each.spec, aliases)
            found = generated(plain, tuple(names.values()), each.stages[0].ordering.can_fail)
            places = {new: buffers.index(old) for old, new in names.items()}
            known[key] = found, [places[buffer] for buffer in found.buffers]
        found, used = known[key]
        steps.append(KernelCall(found, tuple(map(buffers.__getitem__, used)), each.stages))
    return steps


def _run(
    generated: _Generated,
    pointers: Sequence[Pointer],
    scalars: Sequence[Atom],
    status: int,
    header: int,
    backend: Backend,
) -> Statement:
    kernel = generated.kernel
    fixed = (Pointer(SCRATCH, header), Pointer(SCRATCH), Pointer(HOST), status)
    sizes = (each.dim for each in (*scalars, *generated.counts))
    args: tuple[Pointer | Dim, ...] = (*fixed, *sizes, *pointers)
    if kernel.tasks is None or kernel.tasks == 1:
        return loops.CallFunction(generated.function, (0, 0, *args))
    worthwhile = nonnegative(kernel.cycles - backend.parallel_cycles)
    return loops.Launch(generated.function, kernel.tasks, args, HOST, worthwhile)


def _is_hard_to_compare(a: Dim, b: Dim, opaque: set[Atom]) -> bool:
    """Whether a proof of which is greater would be slow or hopeless. The entry can tell instead."""
    mine, theirs = variables_of(a), variables_of(b)
    if sum(isinstance(atom, Extremum) for atom in mine | theirs) > _MOST_EXTREMA:
        return True
    return bool(mine & opaque and theirs & opaque and (mine ^ theirs) & opaque)


def spans_of(steps: Sequence[KernelCall], stages: Stages) -> dict[Buffer, tuple[int, int]]:
    """The first and the last of `steps` that use each temporary."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for position, step in enumerate(steps):
        for buffer in step.buffers:
            if buffer in stages.temporaries:
                spans[buffer] = (spans.get(buffer, (position,))[0], position)
    return spans


def _allot(
    steps: Sequence[KernelCall], stages: Stages, header: int, hints: SizeHints
) -> tuple[list[Let], dict[Buffer, Pointer], Dim]:
    """The scratch memory: `header` bytes for failures, the workspaces, then the temporaries."""
    spans = spans_of(steps, stages)
    allotments, highest = plan_arena(
        [
            Lifetime(b, round_up(upper_bound(stages.nbytes(b)), ALIGNMENT), *span)
            for b, span in spans.items()
        ],
        hints,
    )
    sizing: list[Let] = []
    names: set[Atom] = set()

    def named(value: Dim) -> Dim:
        if isinstance(value, int):
            return value
        sizing.append(Let(Symbol(f"$size{len(sizing)}"), value))
        names.add(sizing[-1].name)
        return sizing[-1].name.dim

    def greatest(values: Sequence[Dim]) -> Dim:
        best, *rest = dict.fromkeys(values)
        for value in rest:
            is_open = _is_hard_to_compare(best, value, names)
            best = Extremum("max", best, value).dim if is_open else dim_max(best, value)
            if not isinstance(best, int) and any(isinstance(a, Extremum) for a in best.atoms):
                best = named(best)
        return best

    workspace = greatest([0, *(step.generated.workspace_bytes for step in steps)])
    base = named(header + WORKERS.dim * workspace)
    starts: list[Dim] = []
    ends: list[Dim] = []
    for _, nbytes, below in allotments:
        starts.append(greatest([ends[index] for index in below] or [0]))
        end = starts[-1] + nbytes
        ends.append(named(end) if len(terms_of(end)) > _MOST_TERMS else end)
    addresses = {
        each.buffer: Pointer(SCRATCH, base + start)
        for each, start in zip(allotments, starts, strict=True)
    }
    return sizing, addresses, base + greatest([0, *(ends[index] for index in highest)])
