"""A scan as one stage, whose body is planned as a routine is: the carry is its state."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gradsmith.backends.cpu.gemm.kernel import GemmSpec
from gradsmith.backends.cpu.gemm.prefetch import Upcoming
from gradsmith.backends.cpu.gemm.prepacking import PackSpec, prepacked
from gradsmith.backends.cpu.loop.kernel import FIRST_ROW, ROWS, STEP, LoopBody, LoopSpec
from gradsmith.ir import Call, Dim, Expr, Shape, postorder
from gradsmith.ir.dims import counts_of, product, split_linear, variables_of
from gradsmith.ir.graph import is_call
from gradsmith.ir.subgraph import Subgraph
from gradsmith.loops.scalars import Buffer, Load, Rewriter, loads_of, number
from gradsmith.lower.backend import Backend
from gradsmith.lower.kernel import buffers_in
from gradsmith.lower.nests.materialization import materialized_values
from gradsmith.lower.nests.stages import StageBuilder, build_stages
from gradsmith.lower.schedule.fusion import fuse
from gradsmith.lower.schedule.order import dependencies, schedule
from gradsmith.lower.sizes import nominal
from gradsmith.lower.stage import Fused, Stage, Stages
from gradsmith.lower.templates import Template
from gradsmith.lower.tensors import Tensor, counters_for, strides_in_order
from gradsmith.ops import op
from gradsmith.ops.control import Scan, scan
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.passes.loops.rows import split_for_threads
from gradsmith.passes.loops.stacking import is_aligned

_PRODUCTS_PER_FETCH = 16  # multiply-adds in the time that memory takes to deliver an element


class _Ports:
    """The buffers of a body that lie in tensors outside it, and where a step finds them."""

    def __init__(self) -> None:
        self.places: dict[Buffer, Load] = {}

    def add(self, tensor: Tensor, start: Dim, stacked: bool, row_axis: int | None) -> Tensor:
        start += STEP.dim * tensor.strides[0] if stacked else 0
        start += 0 if row_axis is None else FIRST_ROW.dim * tensor.strides[row_axis]
        return Tensor(self.at(tensor.buffer[start]), tensor.strides[stacked:], tensor.dtype)

    def at(self, place: Load) -> Buffer:
        buffer = Buffer(f"port{len(self.places)}", place.buffer.dtype)
        self.places[buffer] = place
        return buffer


def lower_loop(
    call: Call, stages: StageBuilder, backend: Backend, shares_rows: bool = True
) -> list[Tensor]:
    rules = Scan.of(call)
    count, split = len(rules.carry), split_for_threads(call) if shares_rows else None
    body: Subgraph = split.resized(rules.body, ROWS.dim) if split else rules.body
    operand_axes = split.operands(call) if split else [None] * len(call.args)
    result_axes = split.results(call) if split else [None] * len(body.results)

    outputs, orders = [], _axis_orders(rules.body, count)
    for index, (value, axis) in enumerate(zip(call, result_axes, strict=True)):
        # With the rows outermost in a step, a thread's share of it is one dense block.
        leading = [*([] if index < count else [0]), *([] if axis is None else [axis])]
        natural = [each + (index >= count) for each in orders[index]]
        order = [*leading, *(each for each in natural if each not in leading)]
        outputs.append(tensor := stages.allocate(value.shape, value.dtype, order))
        if index < count:
            stages.map(value.shape, stages.reader(call.args[index]), into=tensor)
        elif rules.gate is not None:
            stages.map(value.shape, lambda _, x=value: number(0, x.dtype), into=tensor)  # type: ignore[misc]

    ports = _Ports()
    placed = [ports.add(x, 0, n >= count, result_axes[n]) for n, x in enumerate(outputs)]
    given: dict[Expr, Tensor] = dict(zip(body.params[:count], placed, strict=False))
    for param, x, axis in list(zip(body.params, call.args, operand_axes, strict=True))[count:]:
        given[param] = ports.add(*_strided(stages, x), x.ndim > param.ndim, axis)

    lowerings = dict(backend.lowerings)
    lowerings[scan] = partial(lower_loop, backend=backend, shares_rows=shares_rows and not split)
    stored = materialized_values(postorder(body.results), body.results)
    sinks = list(zip(body.results, placed, strict=True))
    inner = build_stages(given, sinks, (), stored, lowerings, stages.target)
    assert not inner.constants and not inner.flags, "`optimize_loops` takes them out of a body"
    assert not any(each.ordering.can_fail for each in inner.stages), "and checks too"
    if rules.length != 1:
        moving = {each.buffer for each in placed}
        _pack_once(inner, stages, ports, moving)
    needs = dependencies(inner, {each.buffer for each in placed[:count]})
    kernels = fuse(inner, schedule(inner, needs), needs, backend)
    if rules.length != 1:
        _prefetch_next_step(kernels, [*given.items(), *sinks], ports, rules.reverse)

    planned = LoopBody(
        kernels,
        inner,
        tuple(ports.places),
        None if rules.gate is None else given[body.params[rules.gate]].buffer,
        stops=rules.gate is not None and rules.gate < count,
        parallel_cycles=backend.parallel_cycles,
    )
    written = tuple(each.buffer for each in outputs)
    updated = written if rules.gate is not None else written[:count]
    places, rows = tuple(ports.places.values()), split.size if split else None
    counts = tuple(counts_of(body.dims()))
    stages.add(
        LoopSpec(planned, places, written, updated, rules.length, rules.reverse, rows, counts)
    )
    return outputs


def _axis_orders(body: Subgraph, carried: int) -> list[Sequence[int]]:
    """For each result, its axes as the product that it comes from lays them out, outermost first.

    So a convolution's channels stay last from step to step.
    """
    known: dict[Expr, Sequence[int]] = {}
    for _ in range(2):  # the second time, from the carries too
        for node in body.order:
            if kind_of(node) is Kind.CONTRACT:
                known[node] = range(node.ndim)
            elif is_call(node, op.permute_dims) and node.args[0] in known:
                known[node] = [node.attrs.axes.index(axis) for axis in known[node.args[0]]]
            elif isinstance(node, Call) and (is_aligned(node) or node.op in (op.slice, op.unslice)):
                sources = [x for x in node.args if x in known and x.ndim == node.ndim]
                if sources:
                    known[node] = known[sources[0]]
        pairs = zip(body.params[:carried], body.results, strict=False)
        known |= {param: known[following] for param, following in pairs if following in known}
    return [known.get(result, range(result.ndim)) for result in body.results]


def _strided(stages: StageBuilder, node: Expr) -> tuple[Tensor, Dim]:
    """`node` as strides and a start in some buffer, copied only if it has to be."""
    counters, at = counters_for("a", node.shape)
    element = stages.element(node, at)
    if isinstance(element, Load) and element.buffer.dtype == node.dtype and not element.children:
        strides, start = dict[Dim, Dim](), element.index
        for counter in counters:
            parts = split_linear(start, counter)
            if parts is None or not variables_of(parts[0]).isdisjoint(counters):
                break
            strides[counter.dim], start = parts
        else:
            steps: Shape = tuple(strides.get(index, 0) for index in at)
            return Tensor(element.buffer, steps, node.dtype), start
    return stages.dense(node), 0


def _prefetch_next_step(
    kernels: list[Fused],
    tensors: Sequence[tuple[Expr, Tensor]],
    ports: _Ports,
    reverse: bool,
) -> None:
    """Have the largest product ask for the next step's slices, which lie far from the cache."""
    products = [(n, spec) for n, x in enumerate(kernels) if isinstance(spec := x.spec, GemmSpec)]
    if not products:
        return
    position, spec = max(products, key=lambda each: nominal(each[1].k.extent * each[1].n.extent))
    upcoming = []
    for value, tensor in tensors:
        distance, _ = split_linear(ports.places[tensor.buffer].index, STEP) or (0, 0)
        rows, inner = value.shape[:1], value.shape[1:]
        if (
            distance != 0
            and rows == (spec.m.extent,)
            and tensor.strides[1:] == strides_in_order(inner)
        ):
            start = tensor.buffer[-distance if reverse else distance]
            upcoming.append(Upcoming(start, tensor.strides[0], product(inner)))
    work, wanted = spec.k.extent * spec.n.extent, sum(each.width for each in upcoming)
    if nominal(work) >= _PRODUCTS_PER_FETCH * nominal(wanted):
        _, buffers, stages = kernels[position]
        buffers = tuple(dict.fromkeys([*buffers, *buffers_in(tuple(upcoming))]))
        spec = replace(spec, upcoming=tuple(upcoming))
        kernels[position] = Fused(Template(spec, buffers), buffers, stages)


def _pack_once(inner: Stages, outer: StageBuilder, ports: _Ports, written: set[Buffer]) -> None:
    """Have the products of a body read the operands that no step changes from packed copies."""
    packed: dict[PackSpec, Buffer] = {}

    def is_fixed(load: Load) -> bool:
        place = ports.places.get(load.buffer)
        is_read_only = place is not None and load.buffer not in written
        return is_read_only and place is not None and place.variables.isdisjoint([STEP, FIRST_ROW])

    def outside(load: Load) -> Load:
        place = ports.places[load.buffer]
        return place.buffer[place.index + load.index]

    def provide(spec: PackSpec, dtype: str, size: Dim) -> Buffer:
        if spec not in packed:
            buffer = outer.allocate((size,), dtype).buffer
            outer.add(replace(spec, b=Rewriter(on_load=outside)(spec.b), output=buffer))
            packed[spec] = ports.at(buffer[0])
            inner.sizes[packed[spec]] = size
        return packed[spec]

    for position, stage in enumerate(inner.stages):
        spec = stage.work
        if isinstance(spec, GemmSpec) and all(map(is_fixed, loads_of(spec.b))):
            sizes: Sequence[Dim] = (spec.k.extent, spec.n.extent)
            if not any(ROWS in variables_of(size) for size in sizes):
                spec = prepacked(spec, outer.target, provide)
                inner.stages[position] = Stage.of(spec, spec.reads, stage.source, stage.ordering)
