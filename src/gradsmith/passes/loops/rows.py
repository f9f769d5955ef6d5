"""Axes along which a loop falls into independent rows, for threads and ranks to share out."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from gradsmith.ir import Call, Dim, Expr, TensorType, TupleItem, Var, located
from gradsmith.ir.dims import counts_of
from gradsmith.ir.graph import is_call
from gradsmith.ir.subgraph import Subgraph
from gradsmith.ir.types import replaced
from gradsmith.ops import op
from gradsmith.ops.control import Scan, scan
from gradsmith.ops.primitive import Primitive
from gradsmith.ops.primitives.deferred import once_checked
from gradsmith.passes.dead_rows.access import Other, accesses
from gradsmith.passes.loops.editing import Loop
from gradsmith.passes.loops.motion import usual
from gradsmith.passes.loops.residuals import with_ys

_ENOUGH_ROWS = 8  # to keep the threads of a common machine busy
_SMALL = 256  # elements of a value that all rows share, such as a clock, and that is worth stacking

_Axis: TypeAlias = tuple[Expr, int]


class RowSplit(NamedTuple):
    """`size` rows lie along `axes[node]` of some nodes of a body. The others serve all rows."""

    size: Dim
    axes: dict[Expr, int]

    def operands(self, call: Call) -> list[int | None]:
        rules = Scan.of(call)
        stacks = range(len(rules.carry), len(rules.carry) + len(rules.xs))
        return self._places(rules.body.params, stacks)

    def results(self, call: Call) -> list[int | None]:
        rules = Scan.of(call)
        return self._places(rules.body.results, range(len(rules.carry), len(rules.body.results)))

    def _places(self, values: Sequence[Expr], stacks: Container[int]) -> list[int | None]:
        return [
            self.axes[x] + (n in stacks) if x in self.axes else None for n, x in enumerate(values)
        ]

    def resized(self, body: Subgraph, rows: Dim) -> Subgraph:
        """`body` for so many of the rows."""
        images: dict[Expr, Expr] = {}
        for node in body.order:
            args, axis = [images[arg] for arg in node.args], self.axes.get(node)
            with located(node.origin):
                if isinstance(node, Var):
                    shape = node.shape if axis is None else replaced(node.shape, axis, rows)
                    images[node] = Var(node.name_hint, TensorType(shape, node.dtype))
                elif is_call(node, scan):
                    inner = self.resized(node.attrs.body, rows)
                    images[node] = scan(**node.operands(args), **{**node.attrs, "body": inner})
                elif isinstance(node, Call) and axis is not None and "shape" in node.attrs:
                    attrs = {**node.attrs, "shape": replaced(node.shape, axis, rows)}
                    images[node] = node.op(**node.operands(args), **attrs)
                else:
                    images[node] = node.with_args(args)
        params = [x for param in body.params if isinstance(x := images[param], Var)]
        return Subgraph(params, [images[result] for result in body.results])


def _carried(call: Call) -> Iterator[tuple[int, int, int]]:
    """Each operand and axis of it whose positions are those of an axis of the result, with that."""
    for axis in range(call.ndim):
        if call.op in (op.windows, op.fold):
            if axis < call.args[0].ndim and axis not in call.attrs.axes:
                yield 0, axis, axis
        elif call.op is op.gather:
            table, *indices = call.args
            leading = call.ndim - table.ndim + len(indices)
            if axis >= leading:
                yield 0, axis - leading + len(indices), axis
            own = ((n, axis - leading + index.ndim) for n, index in enumerate(indices, 1))
            yield from ((n, source, axis) for n, source in own if source >= 0 and axis < leading)
        elif call.op is once_checked:
            yield 0, axis, axis
        elif call.shape[axis] != 1 and (found := accesses(call, (axis,))) is not None:
            read = [(n, each) for n, each in enumerate(found) if each is not Other.WHOLE]
            sources = [
                (n, each[0]) for n, each in read if isinstance(each, tuple) and len(each) == 1
            ]
            if len(sources) == len(read):
                yield from ((n, source, axis) for n, source in sources)


class _Classes:
    """The axes of a body in sets that must be cut alike, and those that cannot be cut."""

    def __init__(self) -> None:
        self.parents: dict[_Axis, _Axis] = {}
        self.whole: set[_Axis] = set()

    def find(self, axis: _Axis) -> _Axis:
        while (parent := self.parents.setdefault(axis, axis)) != axis:
            self.parents[axis] = axis = self.parents[parent]
        return axis

    def join(self, a: Expr, b: Expr, shift: int = 0) -> None:
        """Cut `a` as `b` is, which has `shift` more axes in front."""
        for axis in range(a.ndim):
            self.link((a, axis), (b, axis + shift))
        self.whole.update((b, axis) for axis in range(shift))

    def link(self, a: _Axis, b: _Axis) -> None:
        self.parents[self.find(a)] = self.find(b)

    def add_body(self, rules: Scan) -> None:
        for param, following in zip(
            rules.body.params, rules.body.results[: len(rules.carry)], strict=False
        ):
            self.join(param, following)
        for node in rules.body.order:
            if is_call(node, scan):
                self.add_body(inner := Scan.of(node))
                for param, x in zip(inner.body.params, node.args, strict=True):
                    self.join(param, x, x.ndim - param.ndim)
            elif isinstance(node, TupleItem) and is_call(source := node.args[0], scan):
                value = source.attrs.body.results[node.index]
                self.join(value, node, node.ndim - value.ndim)
            elif not isinstance(node, Var):
                self.add_node(node)

    def add_node(self, node: Expr) -> None:
        def axes(x: Expr) -> list[_Axis]:
            return [(x, axis) for axis in range(x.ndim)] if isinstance(x.type, TensorType) else []

        # By position, since one tensor may be an operand twice and be summed over as one of them.
        loose = {(n, *axis) for n, x in enumerate(node.args) for axis in axes(x)}
        own = set(axes(node))
        if isinstance(node, Call) and isinstance(node.op, Primitive) and own:
            for n, source, axis in _carried(node):
                if node.args[n].shape[source] == node.shape[axis]:
                    self.link((node.args[n], source), (node, axis))
                    loose.discard((n, node.args[n], source))
                    own.discard((node, axis))
        self.whole.update((x, axis) for _, x, axis in loose)
        self.whole.update(() if is_call(node, op.broadcast_to) else own)


def row_splits(call: Call) -> list[RowSplit]:
    """The ways to cut a scan of primitives, those along earlier axes of its results first."""
    rules, classes = Scan.of(call), _Classes()
    classes.add_body(rules)
    values = sorted(rules.body.results, key=lambda x: -usual(x.tensor_type.size))
    roots = dict.fromkeys(classes.find((x, axis)) for x in values for axis in range(x.ndim))
    whole = {classes.find(axis) for axis in classes.whole}
    members: dict[_Axis, list[_Axis]] = {root: [] for root in roots if root not in whole}
    for axis in list(classes.parents):
        members.get(classes.find(axis), []).append(axis)
    return [
        RowSplit(node.shape[axis], dict(axes))
        for (node, axis), axes in members.items()
        if node.shape[axis] not in (0, 1) and max(Counter(x for x, _ in axes).values()) == 1
    ]


def split_for_threads(call: Call, spared: int = 0) -> RowSplit | None:
    """The best split that cuts every result of over `spared` elements, and no gate."""
    rules = Scan.of(call)
    if rules.length == 1 or (rules.gate is not None and rules.gate < len(rules.carry)):
        return None
    large = [x for x in rules.body.results if not spared or usual(x.tensor_type.size) > spared]
    splits = [each for each in row_splits(call) if all(x in each.axes for x in large)]
    splits = [each for each in splits if not counts_of([each.size])]  # they decide no memory
    return max(splits, key=lambda each: min(usual(each.size), _ENOUGH_ROWS), default=None)


def separate_shared(loop: Loop) -> None:
    """Compute in an earlier loop the small values that all rows share, so that rows stand alone."""
    call, rules = loop.call, Scan.of(loop.call)
    if split_for_threads(call) or (split := split_for_threads(call, _SMALL)) is None:
        return
    shared = [param for param in loop.carries if param not in split.axes]
    earlier = list(with_ys(call, shared))
    for index, value in enumerate(rules.body.results):
        if value not in split.axes and index in loop.results:
            loop.results[index] = earlier[index]
    for param, stack in zip(shared, earlier[len(rules.body.results) :], strict=True):
        del loop.carries[param]
        loop.xs[param] = stack
