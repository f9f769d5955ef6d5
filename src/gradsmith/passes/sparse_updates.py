"""Updating only the rows of a table that its gradient has.

The gradient of a table is a scatter into zeros. If an update leaves a row alone where that is zero,
as those of SGD and Adagrad do, it is computed on the gathered rows alone, and they are put back:

    p - g / sqrt(s), g = scatter(0, i, u)  ->  assign_rows(p, i, p[i] - g[i] / sqrt(s[i]))

`g[i]` is the sum of `u` over equal indices, so that no value of the table's size is left.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import TypeAlias

from gradsmith.ir import Call, Constant, Dim, Expr, Shape, const, located, postorder
from gradsmith.ir.dtypes import HALVES
from gradsmith.ir.graph import is_call, substituted
from gradsmith.ir.routine import Role, Routine
from gradsmith.ops import op
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.interpreter import evaluate
from gradsmith.ops.primitives.arithmetic import as_dtype_of, is_constant
from gradsmith.ops.primitives.distinct import assign_rows, first_occurrence
from gradsmith.ops.primitives.indexed import gather, scatter
from gradsmith.ops.primitives.slices import concat, slice_
from gradsmith.ops.primitives.views import broadcast_to, iota, unstretched
from gradsmith.ops.tensor.shapes import reshaped

# For each value that is made from scatters row by row, the indices of those.
Sources: TypeAlias = Mapping[Expr, frozenset[Expr]]


def restrict_to_rows(routine: Routine, nominal: Callable[[Dim], int]) -> Routine:
    """A table with fewer rows than its indices, at their `nominal` sizes, is updated whole."""
    order = postorder([routine.roots])
    if not routine.writes or not (sources := _sources(order)):
        return routine
    strict, lenient = _elsewhere(sources, False), _elsewhere(sources, True)
    old, position = {name: x for x, name in routine.reads.items()}, dict(zip(order, count()))
    groups: dict[tuple[str, Shape], dict[Expr, Expr]] = {}  # as the guard will have them
    for name, new in routine.writes.items():
        slot = routine.layout.slots[name]
        # The guard would keep the old value of a weight where zero times infinity arose.
        elsewhere = strict if slot.role is Role.UNGUARDED else lenient
        if elsewhere.get(new) is old[name] and new.dtype not in HALVES and not _only_scatters(new):
            groups.setdefault((slot.owner, new.shape), {})[old[name]] = new
    tables: dict[tuple[frozenset[Expr], int], _Rows] = {}
    answers: dict[Expr, Expr] = {}
    for (_, shape), writes in groups.items():
        values = list(writes.values())
        key = indices, size = frozenset().union(*(sources[x] for x in values)), int(shape[0])
        if sum(nominal(each.tensor_type.size) for each in indices) < size:
            with located(values[0].origin):
                if key not in tables:
                    tables[key] = _Rows(sorted(indices, key=position.__getitem__), size)
                answers.update(zip(values, tables[key].assigned(writes), strict=True))
    for node in (each for each in order if is_call(each, op.sum)):  # a gradient's norm
        (x,) = node.args
        is_total = x in sources and _is_zero(strict[x]) and len(node.attrs.axis) == x.ndim
        if is_total and (rows := tables.get((sources[x], int(x.shape[0])))):
            with located(node.origin):
                answers[node] = node.with_args([rows.once(x)])
    return routine.with_roots(substituted(order, answers)) if answers else routine


def _adds_rows(node: Expr) -> bool:
    is_plain = is_call(node, scatter) and node.attrs.reduction == "add" and len(node.args) == 3
    return is_plain and isinstance(node.shape[0], int)


def _only_scatters(x: Expr) -> bool:
    """Whether `x` adds into a parameter, which needs no sums of repeated rows."""
    while _adds_rows(x):
        x = x.args[0]
    return not x.args


def _has_rows(x: Expr, user: Expr) -> bool:
    """Whether `x` has a row for each row of `user`, and is not broadcast along them."""
    return x.ndim == user.ndim > 0 and x.shape[0] == user.shape[0]


def _is_row_map(node: Expr) -> bool:
    return kind_of(node) is Kind.ELEMENTWISE or is_call(node, broadcast_to)


def _by_row(x: Expr, user: Expr) -> bool:
    return _is_row_map(user) and _has_rows(x, user)


def _sources(order: Sequence[Expr]) -> Sources:
    found: dict[Expr, frozenset[Expr]] = {}
    for node in order:
        if _adds_rows(node):
            found[node] = found.get(node.args[0], frozenset()) | {node.args[1]}
        elif found and (parts := [found[x] for x in node.args if x in found and _by_row(x, node)]):
            found[node] = frozenset().union(*parts)
    return found


def _is_zero(x: Expr | None) -> bool:
    return x is not None and is_constant(x, 0)


def _elsewhere(sources: Sources, lenient: bool) -> dict[Expr, Expr | None]:
    """What each value is in the rows that no index names: a constant, another node, or unknown.

    Zero times a scalar is taken to be zero and, if `lenient`, so is zero times anything.
    """
    found: dict[Expr, Expr | None] = {}
    for node in sources:
        assert isinstance(node, Call)
        args = [
            found[x] if x in found and _has_rows(x, node) else unstretched(x) for x in node.args
        ]
        factors = args if node.op is op.multiply else args[:1] if node.op is op.divide else []
        absorbs = lenient or any(x.ndim == 0 for x in node.args)
        constants = [x for x in args if isinstance(x, Constant) and x.data.size == 1]
        value: Expr | None = None
        if node.op in (scatter, broadcast_to):
            value = args[0]
        elif absorbs and any(map(_is_zero, factors)):
            value = const(0, node.dtype)
        elif len(constants) == len(args):
            value = Constant(evaluate(node.with_args(constants)))
        elif node.op in (op.add, op.subtract) and _is_zero(args[1]):
            value = args[0]
        elif node.op is op.add and _is_zero(args[0]):
            value = args[1]
        elif node.op is op.where and isinstance(args[0], Constant) and args[0].data.size == 1:
            value = args[1 if args[0].data.item() else 2]
        elif node.op is op.where and args[1] is args[2]:
            value = args[1]
        found[node] = value
    return found


class _Rows:
    """Values at `rows`, which lists all of `indices`. A row that is repeated has one value."""

    def __init__(self, indices: Sequence[Expr], size: int) -> None:
        flat = [as_dtype_of(reshaped(x, (x.tensor_type.size,)), "int64") for x in indices]
        self.rows = flat[0] if len(flat) == 1 else concat(flat, 0)
        self._first = first_occurrence(self.rows, size)
        self._slots: dict[Expr, Expr] = {}
        start: Dim = 0
        for x, part in zip(indices, flat, strict=True):
            self._slots[x] = reshaped(slice_(self._first, (start,), part.shape, (1,)), x.shape)
            start += part.shape[0]
        self._images: dict[Expr, Expr] = {}

    def of(self, x: Expr) -> Expr:
        """`x[rows]`."""
        if x not in self._images:
            self._images[x] = self._restricted(x)
        return self._images[x]

    def assigned(self, writes: Mapping[Expr, Expr]) -> Expr:
        """Each table among the keys, with the rows of its value."""
        return assign_rows([*writes], [*map(self.of, writes.values())], self.rows, self._first)

    def once(self, x: Expr) -> Expr:
        """`x[rows]`, with zeros in the repeats."""
        is_first = op.equal(self._first, iota(self._first.shape[0]))
        return op.where(reshaped(is_first, (*is_first.shape, *[1] * (x.ndim - 1))), self.of(x), 0)

    def _restricted(self, x: Expr) -> Expr:
        shape = (*self.rows.shape, *x.shape[1:])
        if _adds_rows(x):
            return gather(self._sums(x), [self._first])
        if not _is_row_map(x):
            return gather(x, [self.rows])
        args = [self.of(arg) if _has_rows(arg, x) else arg for arg in x.args]
        return broadcast_to(args[0], shape) if is_call(x, broadcast_to) else x.with_args(args)

    def _sums(self, x: Expr) -> Expr:
        """The scatter `x` at `rows`, but that only the first of each row is complete."""
        base, indices, updates = x.args
        if indices not in self._slots:
            return gather(x, [self.rows])
        before = self._sums(base) if _adds_rows(base) else self.of(base)
        return scatter(before, [self._slots[indices]], updates)
