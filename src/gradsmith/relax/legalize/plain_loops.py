"""Plain loop nests for a graph of primitives: readable, and not tuned."""

import collections
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from gradsmith.errors import UnsupportedError
from gradsmith.ir import Call, Constant, Dim, Expr, Requirement, Shape, TensorType, Tuple, postorder
from gradsmith.ir.dims import Atom, Counter, Symbol, provably_nonnegative, substitute, variables_of
from gradsmith.ir.dtypes import compute_dtype, is_float
from gradsmith.ir.graph import flatten, is_call, users_of
from gradsmith.ir.identifiers import Identifiers
from gradsmith.loops.indexing import linearize
from gradsmith.loops.nests import identity, nest
from gradsmith.loops.scalars import (
    Apply,
    Buffer,
    Computed,
    Index,
    IndexValue,
    Load,
    Local,
    Scalar,
    apply,
    cast,
    index_value,
    number,
    walk,
)
from gradsmith.loops.statements import Assign, Body, Let, Statement, Store
from gradsmith.loops.tensor_function import LoopStage, TensorBuffer, ValueCheck
from gradsmith.loops.writer import Elements, LoopWriter
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.primitive import Pointwise, Reader, ReduceRules, rules_of
from gradsmith.ops.primitives.contraction import Contract
from gradsmith.ops.primitives.grouped import grouped_outer, grouped_product
from gradsmith.ops.primitives.indexed import Scatter
from gradsmith.ops.primitives.views import permute_dims
from gradsmith.ops.serial import Serial, item_of

_DEEPEST_INLINING = 12  # ops in one nest
_LARGEST_STATEMENT = 24  # scalars, beyond which parts get names
_POINTWISE = (Kind.ELEMENTWISE, Kind.REINDEX, Kind.GATHER, Kind.DECODE, Kind.CHECK)


class NestWriter:
    """Writes the stages that compute `result`. Its variables and array constants are `inputs`."""

    def __init__(self, result: Expr, inputs: dict[Expr, Buffer], names: Identifiers) -> None:
        self.names = names
        self.buffers = dict(inputs)
        self.orders: dict[Expr, Sequence[int]] = {}  # of the axes in memory, where not their own
        self.allocated: list[TensorBuffer] = []
        self.stages: list[LoopStage] = []
        self.size_checks: dict[Requirement, None] = {}
        self.value_checks: list[ValueCheck] = []
        self.elements: dict[tuple[Expr, Index], Scalar] = {}
        self.counters: list[str] = []  # the names in use in this stage

        outputs = dict.fromkeys(flatten(result))
        order = postorder(outputs)
        for node in order:
            if (
                kind_of(node) is Kind.OPAQUE
                or is_call(node, grouped_product)
                or is_call(node, grouped_outer)
            ):
                raise UnsupportedError(f"{node!r} brings its own kernel, and has no plain loops")
        self.users = users_of(order)
        self.outputs = {node: self.allocate("out", node) for node in outputs}
        self.write_all(order)
        self.result = self.returned(result)

    def returned(self, value: Expr) -> Any:
        is_tuple = isinstance(value, Tuple)
        return tuple(map(self.returned, value.args)) if is_tuple else self.outputs[value]

    def allocate(self, hint: str, node: Expr | TensorType) -> Buffer:
        buffer = Buffer(self.names.fresh(hint), node.dtype)
        self.allocated.append(TensorBuffer(buffer, TensorType(node.shape, node.dtype)))
        return buffer

    def write_all(self, order: Sequence[Expr]) -> None:
        depths: dict[Expr, int] = {}
        for node in order:
            depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
            if isinstance(node, Call):
                self.note_checks(node)
            if node in self.outputs:
                if not any(self.buffers.get(arg) is self.outputs[node] for arg in node.args):
                    self.write(node, self.outputs[node])
            elif node not in self.buffers and (
                self.needs_buffer(node) or depths[node] > _DEEPEST_INLINING
            ):
                self.write(node, self.home(node))
            if node in self.buffers:
                depths[node] = 0

    def needs_buffer(self, node: Expr) -> bool:
        """Whether computing `node` wherever it is read would repeat work, or is not possible."""
        users = self.users[node]
        if any(kind_of(user) in (Kind.CHECK, Kind.SERIAL) for user in users):
            return True
        if not isinstance(node, Call):
            return False
        if kind_of(node) not in _POINTWISE:
            return True
        if rules_of(node).cost == 0:
            return False
        same_place = kind_of(users[0]) is Kind.ELEMENTWISE and users[0].shape == node.shape
        return len(users) > 1 or not (same_place or kind_of(users[0]) is Kind.REDUCE)

    def home(self, node: Expr) -> Buffer:
        """A buffer for `node`: the output's own, if that is only `node` with its axes reordered."""
        match self.users[node]:
            case [Call(op) as user] if op is permute_dims and user in self.outputs:
                self.orders[node] = user.attrs.axes
                return self.outputs[user]
        return self.allocate("temp", node)

    def note_checks(self, call: Call) -> None:
        rules = rules_of(call)
        for requirement in rules.requirements():
            if not provably_nonnegative(requirement.margin):
                self.size_checks[requirement] = None
        if kind_of(call) is Kind.CHECK:
            checked = self.buffers[call.args[0]]
            self.value_checks.append(ValueCheck(call.op.name, checked, call.attrs))

    def offset(self, node: Expr, at: Index) -> Dim:
        axes = self.orders.get(node, range(node.ndim))
        return linearize([at[axis] for axis in axes], [node.shape[axis] for axis in axes])

    def read(self, node: Expr, at: Index) -> Scalar:
        if node in self.buffers:
            return self.buffers[node][self.offset(node, at)]
        if isinstance(node, Constant):
            return number(node.data.item(), node.dtype)
        assert isinstance(node, Call), node
        if (node, at) not in self.elements:
            self.elements[node, at] = Pointwise.of(node).lower(at, *self.readers(node))
        return self.elements[node, at]

    def readers(self, call: Call) -> list[Reader]:
        return [partial(self.read, arg) for arg in call.args]

    def span(self, hint: str, shape: Iterable[Dim]) -> tuple[tuple[Counter, ...], Index]:
        """Counters for the axes of `shape` that need one, and the index that they make."""
        counters: list[Counter] = []
        at: list[Dim] = []
        for size in shape:
            if size != 1:
                self.counters.append(self.names.fresh(f"{hint}{len(counters)}"))
                counters.append(Counter(self.counters[-1], size))
            at.append(0 if size == 1 else counters[-1].dim)
        return tuple(counters), tuple(at)

    def stage(self, parallel: tuple[Counter, ...], body: Body) -> None:
        if not parallel and self.stages and not self.stages[-1].parallel:
            body = (*self.stages.pop().body, *body)  # text shows no seam between serial stages
        self.stages.append(LoopStage(parallel, tuple(body)))
        while self.counters:
            self.names.release(self.counters.pop())

    def write(self, node: Expr, buffer: Buffer) -> None:
        kind = kind_of(node)
        if not isinstance(node, Call) or kind in _POINTWISE:
            self.fill(node, buffer, node)
        elif kind in (Kind.REDUCE, Kind.CONTRACT):
            self.reduce(node, buffer)
        elif kind is Kind.SCAN:
            self.scan(node, buffer)
        elif kind is Kind.SERIAL:
            self.serial(node, buffer)
        else:
            assert kind is Kind.SCATTER, kind
            self.scatter(node, buffer)
        self.buffers.setdefault(node, buffer)

    def fill(self, node: Expr, buffer: Buffer, source: Expr) -> None:
        axes = list(self.orders.get(node, range(node.ndim)))
        counters, in_memory = self.span("i", (node.shape[axis] for axis in axes))
        at = tuple(in_memory[axes.index(axis)] for axis in range(node.ndim))
        self.stage(counters, self.set(buffer[self.offset(node, at)], self.read(source, at)))

    def running(
        self, reducer: str, term: Scalar, target: Load
    ) -> tuple[Statement, list[Statement], list[Statement]]:
        """What starts a total, what takes `term` into it, and what stores it in `target`."""
        dtype = compute_dtype(target.buffer.dtype)
        # One running sum in float32 would lose digits on a long axis.
        wide = "float64" if is_float(dtype) and reducer in ("add", "mul") else dtype
        total = Local(self.names.fresh("total"), wide, 1)
        step = self.set(total, apply(reducer, total, cast(term, wide)))
        return Assign(total, identity(reducer, wide)), step, self.set(target, cast(total, dtype))

    def reduce(self, call: Call, buffer: Buffer) -> None:
        rules, readers = rules_of(call), self.readers(call)
        counters, at = self.span("i", call.shape)
        if isinstance(rules, Contract):
            reducer, sizes = "add", rules.sizes()
            inner, over = self.span("k", (sizes[letter] for letter in rules.summed()))
            term = apply("mul", *rules.factors(at, over, *readers))
        else:
            assert isinstance(rules, ReduceRules)
            reducer = rules.reducer()
            inner, over = self.span("k", rules.reduced())
            term = rules.lower(at, over, *readers)
        start, step, store = self.running(reducer, term, buffer[self.offset(call, at)])
        self.stage(counters, [start, *nest(inner, step), *store])

    def scan(self, call: Call, buffer: Buffer) -> None:
        axis, shape = call.attrs.axis, call.shape
        counters, rest = self.span("i", shape[:axis] + shape[axis + 1 :])
        inner, (step,) = self.span("k", [shape[axis]])
        at = (*rest[:axis], shape[axis] - 1 - step if call.attrs.reverse else step, *rest[axis:])
        term = self.read(call.args[0], at)
        start, add, store = self.running("add", term, buffer[self.offset(call, at)])
        self.stage(counters, [start, *nest(inner, add + store)])

    def serial(self, call: Call, buffer: Buffer) -> None:
        rules = Serial.of(call)
        counters, item = self.span("i", rules.batch())

        def array(name: str, dtype: str, shape: Shape) -> Elements:
            whole = (*rules.batch(), *shape)
            memory = self.allocate(name, TensorType(whole, dtype))
            return item_of(lambda at: memory[linearize(at, whole)], item, whole, dtype)

        code = LoopWriter(self.names.fresh, array)
        out = item_of(lambda at: buffer[self.offset(call, at)], item, call.shape, call.dtype)
        rules.write(code, out, *rules.items(item, self.readers(call)))
        self.stage(counters, code.body)

    def scatter(self, call: Call, buffer: Buffer) -> None:
        """Only the axes that the indices do not address are parallel, as those cannot collide."""
        self.fill(call, buffer, call.args[0])
        rules, (_, *indices, updates) = Scatter.of(call), self.readers(call)
        selection = rules.selection()
        split = len(selection) - (call.ndim - len(indices))
        counters, others = self.span("i", selection[split:])
        inner, which = self.span("k", selection[:split])
        element = buffer[self.offset(call, rules.place(which + others, indices))]
        update = self.set(element, apply(rules.reduction, element, updates(which + others)))
        self.stage(counters, nest(inner, update))

    def set(self, target: Load | Local, value: Scalar) -> list[Statement]:
        return _Straightener(self.names, value).set(target, value)


class _Straightener:
    """Names the shared parts of a value and its computed indices, so that it prints as trees.

    That may move a load out of its condition, which is safe: a load out of bounds gives zero.
    """

    def __init__(self, names: Identifiers, value: Scalar) -> None:
        self.names = names
        self.uses = collections.Counter(arg for node in walk([value]) for arg in node.children)
        self.statements: list[Statement] = []
        self.indices: dict[Atom, Dim] = {}
        self.images: dict[Scalar, Scalar] = {}
        self.weights: dict[Scalar, int] = {}

    def set(self, target: Load | Local, value: Scalar) -> list[Statement]:
        value = self.scalar(value)
        if isinstance(target, Local):
            return [*self.statements, Assign(target, value)]
        store = Store(target.buffer, self.index(target.index), value)
        return [*self.statements, store]

    def index(self, index: Dim) -> Dim:
        for atom in sorted(variables_of(index), key=lambda atom: atom.key):
            if isinstance(atom, Computed) and atom not in self.indices:
                value, name = self.scalar(atom.value), Symbol(self.names.fresh("j"))
                self.statements.append(Let(name, Computed(value).dim))
                self.indices[atom] = name.dim
        return substitute(index, self.indices)

    def scalar(self, node: Scalar) -> Scalar:
        if isinstance(node, Load):
            return Load(node.buffer, self.index(node.index))
        if isinstance(node, IndexValue):
            return index_value(self.index(node.index))
        if not isinstance(node, Apply):
            return node
        if node not in self.images:
            args = tuple(map(self.scalar, node.args))
            image: Scalar = Apply(node.op, node.dtype, args)
            self.weights[image] = 1 + sum(self.weights.get(arg, 1) for arg in args)
            if self.uses[node] > 1 or self.weights[image] > _LARGEST_STATEMENT:
                local = Local(self.names.fresh("t"), node.dtype, 1)
                self.statements.append(Assign(local, image))
                image = local
            self.images[node] = image
        return self.images[node]
