"""A graph of primitives as stages: one loop nest or one kernel for each stored value."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

from gradsmith.errors import UnsupportedError
from gradsmith.ir import Call, Constant, Dim, Expr, Shape, TupleItem, postorder
from gradsmith.ir.dims import Bounded, Counter, counts_of, dim_max, dim_min, product, variables_of
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ir.graph import is_call, users_of
from gradsmith.loops.nests import combine
from gradsmith.loops.scalars import (
    Buffer,
    Index,
    Load,
    Rewriter,
    Scalar,
    apply,
    cast,
    index_value,
    loads_of,
    number,
    reported,
)
from gradsmith.lower.counts import CountSpec, counts_used
from gradsmith.lower.kernel import KernelSpec, Ordering, buffers_in, clamp
from gradsmith.lower.nests.layouts import order_of_sink, strided_rereads, transposed_loads
from gradsmith.lower.nests.materialization import is_map
from gradsmith.lower.nests.nest import Axis, Nest, by_stride, merge, refine
from gradsmith.lower.nests.repeats import Repeats
from gradsmith.lower.sizes import nominal
from gradsmith.lower.stage import Stage, Stages
from gradsmith.lower.tensors import Tensor, counters_for, strides_in_order
from gradsmith.ops.definition import Kind, Op, op_of
from gradsmith.ops.primitive import Pointwise, Reader, ReduceRules, broadcast_index
from gradsmith.ops.primitives.counts import DefineCount, check_size, define_count
from gradsmith.ops.primitives.guards import report
from gradsmith.ops.primitives.views import permute_dims
from gradsmith.target import Target

_UNROLLED_TERMS = 9  # a reduction this short is written out, and then fuses like any map
_SERIAL_TERMS = 64  # a column this short is summed in a register, a row of the input apart
_SHARE = 16_384  # the least work worth a partial sum of its own
ACCURATE_TERMS = 4096  # added one by one in float32, this many are off by 5e-5 at worst
_PARTS = 32  # partial sums of an ordinary reduction, and the fewest terms that each is worth
_ANY_TIME = Ordering()


# A lowering adds the stages for a call and returns its result: a tensor, or one for each field.
# That of an op goes before that of its kind. A composite that has one is not expanded. Equal
# reductions and contractions are lowered once, so those may not ask about users or sinks.
Lowerings: TypeAlias = Mapping[Op | Kind, Callable[[Call, "StageBuilder"], Any]]


def build_stages(
    given: Mapping[Expr, Tensor],
    sinks: Sequence[tuple[Expr, Tensor]],
    checks: Sequence[Expr],
    stored: Collection[Expr],
    lowerings: Lowerings,
    target: Target,
) -> Stages:
    """The stages that `checks` and `sinks` need, where `given` holds the tensors of the parameters.

    Each sink is a value and the tensor to put it in, which may be a parameter's: everything else
    still reads the parameter's old value. `stored` are the materialized values.
    """
    built = Stages(sizes={t.buffer: x.tensor_type.size for x, t in (*given.items(), *sinks)})
    sinks = [(x, tensor) for x, tensor in sinks if given.get(x) != tensor]
    order = postorder([*checks, *(value for value, _ in sinks)])
    builder = StageBuilder(built, target, given, sinks, users_of(order))
    for node in order:
        builder.source = node
        if node in stored:
            assert isinstance(node, Call)
            builder.hold(node, builder.lower(node, lowerings))
        elif isinstance(node, TupleItem):
            builder.hold(node, builder.tensors[node.args[0]][node.index])
        elif isinstance(node, Constant) and node.data.size != 1:
            buffer = Buffer(f"constant{len(built.constants)}", node.dtype)
            built.constants[buffer], built.sizes[buffer] = node.data.tobytes(), node.data.size
            builder.hold(node, Tensor(buffer, strides_in_order(node.shape), node.dtype))
        elif isinstance(node, Call | Constant):
            builder.inline(node)
    for value, tensor in sinks:
        builder.source = value
        builder.sink(value, tensor)
    built.stages = _live(built)
    return built


def _live(built: Stages) -> list[Stage]:
    """Elements may simplify so far that nothing reads a stored operand, as in `x[:0]`."""
    read: set[Buffer] = set()
    kept = []
    for stage in reversed(built.stages):
        is_read = any(b in read or b not in built.temporaries for b in stage.writes)
        if is_read or stage.ordering.can_fail:
            kept.append(stage)
            read.update(stage.reads)
    return kept[::-1]


class StageBuilder:
    """What a lowering reads its operands through, and adds its stages to."""

    source: Expr  # the node that is being lowered
    sink_order: list[int] | None = None  # of a product with two long axes: see `order_of_sink`

    def __init__(
        self,
        built: Stages,
        target: Target,
        given: Mapping[Expr, Tensor],
        sinks: Sequence[tuple[Expr, Tensor]],
        users: Mapping[Expr, list[Expr]],
    ) -> None:
        self._built, self.target, self.users = built, target, users
        self.tensors: dict[Expr, Any] = {}
        self.overwritten = {tensor.buffer for _, tensor in sinks}
        self._copies: dict[Expr, Tensor] = {}
        self._settled: dict[Bounded, Buffer] = {}  # written once a count is known and tested
        self._elements: dict[tuple[Expr, Index], Scalar] = {}
        self._sinks_of: dict[Expr, list[Tensor]] = {}
        for value, tensor in sinks:
            self._sinks_of.setdefault(value, []).append(tensor)
        self._repeats = Repeats(built, self.overwritten)
        for node, tensor in given.items():
            self.hold(node, tensor)

    def hold(self, node: Expr, stored: Any) -> None:
        """Have the users of `node` read the tensor `stored`, or one for each field."""
        self.tensors[node] = stored
        if isinstance(stored, Tensor):
            self._repeats.forms[node] = self._repeats.of_tensor(node, stored)

    def inline(self, node: Call | Constant) -> None:
        """Have the users of `node` compute it."""
        self._repeats.forms[node] = self._repeats.of_value(node)

    # Reading

    def element(self, node: Expr, at: Index) -> Scalar:
        if node.tensor_type.size == 0:
            return number(0, node.dtype)
        if node in self.tensors:
            stored: Scalar = self.tensors[node].read(at)
            return stored
        if isinstance(node, Constant):
            return number(node.data.item(), node.dtype)
        if (node, at) not in self._elements:
            assert isinstance(node, Call), f"{node!r} is not a parameter"
            self._elements[node, at] = self._computed(node, at)
        return self._elements[node, at]

    def _computed(self, call: Call, at: Index) -> Scalar:
        if call.op is report:
            ok, matters = (self.element(x, broadcast_index(at, x.shape)) for x in call.args)
            return self.reported(ok, matters, call.attrs.name)
        if op_of(call).kind is Kind.REDUCE:  # of one term
            rules = ReduceRules.of(call)
            return rules.lower(at, (0,) * len(rules.reduced()), *self.readers(call))
        return Pointwise.of(call).lower(at, *self.readers(call))

    def reported(self, ok: Scalar, matters: Scalar, name: str) -> Scalar:
        """`ok`. If it is false where it `matters`, the call fails at its end, naming `name`."""
        return reported(ok, matters, self._built.flag(name))

    def reader(self, node: Expr) -> Reader:
        return partial(self.element, node)

    def readers(self, call: Call) -> list[Reader]:
        return [self.reader(arg) for arg in call.args]

    def dense(self, node: Expr) -> Tensor:
        """`node` in row-major order, copied if it is not stored so."""
        self._repeats.spoil()  # other users may have made the copy, or be yet to read it
        tensor: Tensor | None = self._copies.get(node) or self.tensors.get(node)
        strides = strides_in_order(node.shape)
        if tensor is None or tensor.strides != strides or tensor.buffer.dtype != node.dtype:
            tensor = self._copies[node] = self.allocate(node.shape, node.dtype)
            self.map(node.shape, self.reader(node), into=tensor)
        return tensor

    def only_sink(self, node: Expr) -> Tensor | None:
        """Where `node` is put, if that is its one use."""
        sinks = self._sinks_of.get(node, [])
        return sinks[0] if len(sinks) == 1 and not self.users[node] else None

    def is_spent_by(self, node: Expr, user: Expr) -> bool:
        """Whether `user` may overwrite the buffer of `node`."""
        tensor = self.tensors.get(node)
        return (
            tensor is not None
            and tensor.buffer in self._built.temporaries
            and self.users[node] == [user]
            and user.args.count(node) == 1
            and node not in self._sinks_of
        )

    # Writing

    def allocate(self, shape: Shape, dtype: str, order: Sequence[int] | None = None) -> Tensor:
        buffer = self._built.temporary(product(shape), dtype)
        return Tensor(buffer, strides_in_order(shape, order), dtype)

    def add(self, spec: KernelSpec, ordering: Ordering = _ANY_TIME) -> None:
        reads = [*spec.reads, *self._awaited(spec)]
        self._built.stages.append(Stage.of(spec, reads, self.source, ordering))

    def _awaited(self, work: Nest | KernelSpec) -> list[Buffer]:
        """What `work` must be taken to read, so that it waits for the counts that it uses."""
        return [self._settled[count] for count in counts_used(work)] if self._settled else []

    def _settle(self, counts: Sequence[Bounded], buffer: Buffer) -> None:
        self._settled |= dict.fromkeys(counts, buffer)
        self._repeats.await_count(buffer)

    def _define(self, rules: DefineCount) -> Tensor:
        tensor, given = self.allocate((), "int64"), self.element(rules.x, ())
        value = apply("max", apply("min", given, index_value(rules.bound)), 0)
        self.add(CountSpec(tensor.buffer, value))
        if rules.count not in self._settled:  # a second definition is only compared with the first
            self._settle([rules.count], tensor.buffer)
            self._built.counts[tensor.buffer] = rules.count
        return tensor

    def _with_whole_vectors(self, nest: Nest) -> Nest:
        """`nest` reading transposed copies of the small buffers that it would gather from."""
        for buffer, stride in list(strided_rereads(nest, self._built.sizes)):
            lane = nest.axes[-1].counter
            counters, at = counters_for("a", (stride, lane.extent))
            copy = self.allocate((stride, lane.extent), buffer.dtype)
            value = buffer[at[1] * stride + at[0]]
            self._add_nest(Nest(copy.place(at), value, tuple(map(Axis, counters))))
            nest = nest._replace(value=transposed_loads(nest.value, buffer, copy, lane))
        return nest

    def _add_nest(self, nest: Nest) -> None:
        if product(axis.extent for axis in nest.axes if not axis.reduced) != 0:
            nest = self._with_whole_vectors(nest)
            merged, result = merge(nest), nest.place.buffer
            others = (buffer for buffer in buffers_in(merged) if buffer is not result)
            reads = [*others, *buffers_in(nest.value), *self._awaited(nest)]
            self._built.stages.append(Stage.of(merged, reads, self.source, _ANY_TIME))

    def _leading_index(self, value: Scalar, counters: Sequence[Counter]) -> Dim:
        """The index of the load that matters most, which the order of loops should follow."""

        def weight(load: Load) -> tuple[int, int]:
            covered = product(c.extent for c in counters if c in variables_of(load.index))
            return nominal(covered), nominal(self._built.sizes[load.buffer])

        loads = loads_of(value)
        return max(loads, key=weight).index if loads else 0

    def _permutation(self) -> tuple[int, ...]:
        """The order that the source's one user gives its axes, if that is all that it does."""
        users = self.users[self.source]
        return users[0].attrs.axes if len(users) == 1 and is_call(users[0], permute_dims) else ()

    def _allocate_like(self, shape: Shape, dtype: str, index: Dim) -> Tensor:
        """A tensor whose axes lie in the order that `index` walks them.

        An axis that `index` has no say on, such as the new one of a stack, goes where a user that
        permutes the value would have it.
        """
        axes = [Axis(Counter(f"a{axis}", size)) for axis, size in enumerate(shape)]
        wanted = axes
        if (permutation := self._permutation()) and self.source.shape == shape:
            wanted = [axes[axis] for axis in permutation]
        return self.allocate(shape, dtype, [axes.index(axis) for axis in by_stride(wanted, index)])

    def map(
        self, shape: Shape, read: Reader, dtype: str = "", into: Tensor | None = None
    ) -> Tensor:
        """Store every element of `read`, in `into` or else in a new tensor of `dtype`."""
        counters, at = counters_for("a", shape)
        value = read(at)
        tensor = into or self._allocate_like(shape, dtype, self._leading_index(value, counters))
        nest = refine(Nest(tensor.place(at), value, tuple(map(Axis, counters))))
        self._add_nest(nest._replace(axes=tuple(by_stride(nest.axes, nest.place.index))))
        return tensor

    def reduction(
        self,
        shape: Shape,
        dtype: str,
        reducer: str,
        extents: Shape,
        term: Callable[[Index, Index], Scalar],
    ) -> Tensor:
        """Store `term(at, over)` combined over all `over` within `extents`."""
        (kept, at), (summed, over) = counters_for("a", shape), counters_for("r", extents)
        value, count = term(at, over), product(extents)
        if isinstance(count, int) and 0 < count <= _UNROLLED_TERMS:
            turns = itertools.product(*(range(int(c.extent)) for c in summed))
            terms = [Rewriter(dict(zip(summed, turn, strict=True)))(value) for turn in turns]
            total = cast(reduce(partial(combine, reducer), terms), dtype)
            return self.map(shape, lambda _: total, dtype)
        index = self._leading_index(value, kept + summed)
        tensor = self._allocate_like(shape, compute_dtype(dtype), index)
        axes = (*map(Axis, kept), *(Axis(c, reduced=True) for c in summed))
        nest = refine(Nest(tensor.place(at), value, axes, reducer))
        index = self._leading_index(nest.value, [axis.counter for axis in nest.axes])
        self._add_reduction(nest._replace(axes=tuple(by_stride(nest.axes, index))))
        return tensor._replace(dtype=dtype)

    def _add_reduction(self, nest: Nest) -> None:
        """Choose the form of a reduction whose loops are in the order of its input."""
        summed = [axis for axis in nest.axes if axis.reduced]
        kept = by_stride([axis for axis in nest.axes if not axis.reduced], nest.place.index)
        count, width = (product(axis.extent for axis in axes) for axes in (summed, kept))
        if kept and nest.axes[-1].reduced:  # along rows
            return self._add_nest(nest._replace(axes=(*kept, *summed)))
        short = isinstance(count, int) and count <= _SERIAL_TERMS
        leading = nest.axes.index(summed[0])
        if kept and (short or (not leading and isinstance(width, int) and width >= _SHARE)):
            terms = tuple(axis.counter for axis in summed)
            return self._add_nest(nest._replace(axes=tuple(kept), terms=terms))
        if isinstance(count, int) and count > _PARTS * ACCURATE_TERMS:
            leading = 0  # only leading axes are cut into shares
        nest = nest._replace(axes=(*kept[:leading], *summed, *kept[leading:]))
        # Shares are cut by shape alone, so that the sum is the same on any number of threads.
        parts = clamp(count // _PARTS, 1, _PARTS)
        # A long sum stays accurate in many short pieces.
        parts = dim_max(
            parts, dim_min(count // (ACCURATE_TERMS if kept else _SHARE), ACCURATE_TERMS)
        )
        if leading or parts == 1:
            return self._add_nest(nest)
        part, result = Counter("part", parts), nest.place
        partials = self.allocate((parts, width), result.buffer.dtype).buffer
        self._add_nest(nest._replace(place=partials[part.dim * width + result.index], part=part))
        self.combine_parts(result.buffer, partials, parts, nest.reducer)

    def combine_parts(self, result: Buffer, partials: Buffer, parts: Dim, reducer: str) -> None:
        """Combine `parts` partial results, which lie one after another."""
        width, part = self._built.sizes[result], Counter("r0", parts)
        counters, (at,) = counters_for("a", (width,))
        term = partials[part.dim * width + at]
        self._add_nest(Nest(result[at], term, tuple(map(Axis, counters)), reducer, (part,)))

    def lower(self, call: Call, lowerings: Lowerings) -> Any:
        kind, lower = op_of(call).kind, partial(self._lower, call, lowerings)
        if kind not in (Kind.REDUCE, Kind.CONTRACT) and not is_map(call):
            return lower()
        is_matrix = kind is Kind.CONTRACT and call.ndim - call.shape.count(1) == 2
        self.sink_order = order_of_sink(call, self.users, self.only_sink) if is_matrix else None
        context = self._permutation(), tuple(self.sink_order or ())
        return self._repeats.lowered(call, self._repeats.of_value(call), context, lower)

    def _lower(self, call: Call, lowerings: Lowerings) -> Any:
        definition = op_of(call)
        if is_map(call):
            return self.map(call.shape, partial(self._computed, call), call.dtype)
        if definition is define_count:
            return self._define(DefineCount.of(call))
        lowering = lowerings.get(definition) or lowerings.get(definition.kind)
        if lowering is None:
            raise UnsupportedError(f"{definition.name} cannot be compiled", where=str(call.origin))
        result = lowering(call, self)
        if definition is check_size:
            self._settle(counts_of([call.attrs.margin]), result.buffer)
        return result

    def sink(self, node: Expr, tensor: Tensor) -> None:
        if self.tensors.get(node) != tensor:
            repeats = self._repeats
            form = repeats.joined("sink", [repeats.forms[node], repeats.of_tensor(node, tensor)])
            repeats.lowered(node, form, self._permutation(), partial(self._sink, node, tensor))

    def _sink(self, node: Expr, tensor: Tensor) -> Tensor:
        read, (_, at) = self.reader(node), counters_for("a", node.shape)
        # Reading what another sink overwrites could make each wait for the other.
        changing = [load for load in loads_of(read(at)) if load.buffer in self.overwritten]
        if any(load is not tensor.place(at) for load in changing):
            read = self.map(node.shape, read, node.dtype).read
        return self.map(node.shape, read, into=tensor)


def lower_reduction(call: Call, stages: StageBuilder) -> Tensor:
    rules, readers = ReduceRules.of(call), stages.readers(call)
    return stages.reduction(
        call.shape,
        call.dtype,
        rules.reducer(),
        rules.reduced(),
        lambda at, over: rules.lower(at, over, *readers),
    )
