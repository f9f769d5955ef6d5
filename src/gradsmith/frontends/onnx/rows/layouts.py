"""Where a tensor holds the rows of a batch, and how each primitive keeps rows apart.

Shapes here are those of one row, unless they are called batched.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from gradsmith.ir import Call, Dim, Expr, Shape
from gradsmith.ir.dims import exact_quotient, product
from gradsmith.ir.types import replaced
from gradsmith.ops import op
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.nn.common import along
from gradsmith.ops.primitive import rules_of
from gradsmith.ops.primitives.contraction import Contract
from gradsmith.ops.primitives.indexed import Indexed
from gradsmith.ops.primitives.markers import Identity
from gradsmith.ops.primitives.reductions import Reduction
from gradsmith.ops.primitives.slices import Lattice
from gradsmith.ops.tensor.shapes import reshaped


class RowAxis(NamedTuple):
    """The batched `axis` is three axes merged, of the sizes `outer`, the batch and the rest."""

    axis: int
    outer: Dim = 1

    def batched(self, shape: Shape, batch: Dim) -> Shape:
        return replaced(shape, self.axis, shape[self.axis] * batch)

    def inner(self, shape: Shape) -> Dim:
        return shape[self.axis] // self.outer

    def around(self, shape: Shape) -> tuple[Dim, Dim]:
        """The sizes before and after the batch, if all other axes are merged into those two."""
        before, after = product(shape[: self.axis]), product(shape[self.axis + 1 :])
        return before * self.outer, self.inner(shape) * after


# None for a tensor that all rows share. A tuple of tensors has a plain tuple of layouts.
Layout: TypeAlias = Any


class RowRule(NamedTuple):
    """With operands laid out so, each row of the result is what the op gives for that row alone.

    `build(batch, operands)` makes the result, where that takes more than the same op.
    """

    operands: Sequence[Layout]
    result: Layout
    build: Callable[[Dim, Sequence[Expr]], Expr] | None = None


def relaid(x: Expr, shape: Shape, have: Layout, want: Layout, batch: Dim) -> Expr:
    """The batched `x` in another layout. If the rows share it, each gets a copy."""
    if have == want:
        return x
    before, after = want.around(shape)
    if have is None:
        if shape[want.axis] == 1:
            return op.broadcast_to(x, want.batched(shape, batch))
        x = op.broadcast_to(reshaped(x, (before, 1, after)), (before, batch, after))
    elif (old := have.around(shape))[0] != before:
        rows = op.permute_dims(reshaped(x, (old[0], batch, old[1])), (1, 0, 2))
        x = op.permute_dims(reshaped(rows, (batch, before, after)), (1, 0, 2))
    return reshaped(x, want.batched(shape, batch))


def row_rules(
    call: Call, position: int, rows: RowAxis, shared: Sequence[bool]
) -> Iterator[RowRule]:
    """The rules of a primitive under which the operand at `position` has the layout `rows`.

    `shared` tells of each operand whether all rows share it.
    """
    if call.op is op.reshape:
        return (RowRule([rows], each) for each in _reshaped(rows, call.args[0].shape, call.shape))

    def laid(axis: int | None) -> Layout:
        return None if axis is None else RowAxis(axis, rows.outer)

    rules = [RowRule([*map(laid, axes)], laid(axis)) for axes, axis in _free_axes(call, shared)]
    if isinstance(indexed := rules_of(call), Indexed):
        rules += _own_entries(call, indexed, position, rows, shared)
    return (
        rule
        for rule in rules
        if rule.operands[position] == rows
        and all(
            given or want is not None for given, want in zip(shared, rule.operands, strict=True)
        )
    )


def _reshaped(rows: RowAxis, source: Shape, target: Shape) -> list[RowAxis]:
    """The layouts that leave the batch where it is in row-major order: an axis of its own if
    there is one, and otherwise the front of an axis sooner than the end of the one before."""
    before, found = rows.around(source)[0], []
    for axis, size in enumerate(target):
        outer = exact_quotient(before, product(target[:axis]))
        if outer is not None and exact_quotient(size, outer) is not None:
            found.append(RowAxis(axis, outer))
    return [each for each in found if target[each.axis] == 1] or found[::-1]


_Axes: TypeAlias = tuple[Sequence[int | None], int]


def _free_axes(call: Call, shared: Sequence[bool]) -> list[_Axes]:
    """Each axis of the result along which the op does the same to every slice, after the axis of
    each operand that it comes from."""
    rules: Any = rules_of(call)
    axes = range(call.ndim)
    if (
        kind_of(call) is Kind.ELEMENTWISE
        or isinstance(rules, Identity)
        or call.op is op.broadcast_to
    ):
        return [(_aligned(call.args, shared, call.shape, axis), axis) for axis in axes]
    if isinstance(rules, Contract):
        *terms, result = rules.terms()
        return [([t.index(c) if c in t else None for t in terms], a) for a, c in enumerate(result)]
    if isinstance(rules, Reduction):
        kept = [axis for axis in range(rules.x.ndim) if axis not in rules.axis]
        return [([old], old if rules.keepdims else new) for new, old in enumerate(kept)]
    if isinstance(rules, Indexed):
        return _unindexed_axes(call, rules, shared)
    if call.op is op.permute_dims:
        return [([old], new) for new, old in enumerate(rules.axes)]
    if isinstance(rules, Lattice):
        runs = zip(rules.starts, rules.steps, rules.shape, rules.x.shape, strict=True)
        free = [
            a for a, (start, step, new, old) in enumerate(runs) if (start, step, new) == (0, 1, old)
        ]
    elif call.op in (op.concat, op.running_sum):
        free = [axis for axis in axes if axis != rules.axis]
    elif call.op in (op.windows, op.fold):
        free = [axis for axis in axes[: rules.x.ndim] if axis not in rules.axes]
    else:
        free = []
    return [([axis] * len(call.args), axis) for axis in free]


def _aligned(args: Sequence[Expr], shared: Sequence[bool], shape: Shape, axis: int) -> list[Any]:
    """The axis of each operand that becomes `axis` of their broadcast, unless it is stretched."""
    found: list[int | None] = []
    for x, is_shared in zip(args, shared, strict=False):
        own = axis - len(shape) + x.ndim
        stretched = own < 0 or (x.shape[own] == 1 and (is_shared or shape[axis] != 1))
        found.append(None if stretched else own)
    return found


def _leading(rules: Indexed) -> Shape:
    """The broadcast shape of the indices."""
    selection = rules.selection()
    return selection[: len(selection) - rules.x.ndim + len(rules.indices)]


def _unindexed_axes(call: Call, rules: Indexed, shared: Sequence[bool]) -> list[_Axes]:
    count, leading = len(rules.indices), _leading(rules)
    trailing = [(axis, axis - count + len(leading)) for axis in range(count, rules.x.ndim)]
    if kind_of(call) is Kind.SCATTER:
        return [([own, *[None] * count, chosen], own) for own, chosen in trailing]
    return [
        *(
            ([None, *_aligned(rules.indices, shared[1:], leading, a)], a)
            for a in range(len(leading))
        ),
        *(([own, *[None] * count], chosen) for own, chosen in trailing),
    ]


def _own_entries(
    call: Call, rules: Indexed, position: int, rows: RowAxis, shared: Sequence[bool]
) -> Iterator[RowRule]:
    """Each row indexes its own part of the table, as `x[arange(batch), i]` does."""
    count, leading, table = len(rules.indices), _leading(rules), rules.x.shape
    if count == 1 and shared[1]:  # fixed positions along the rows' axis choose among the rows
        return
    is_scatter = kind_of(call) is Kind.SCATTER
    units = [RowAxis(axis) for axis, size in enumerate(table[:count]) if size == 1]
    for owner in (each for each in ([rows] if position == 0 else units) if each.axis < count):
        for axis in (axis for axis, size in enumerate(leading) if size == 1):
            axes = _aligned(rules.indices, shared[1:], leading, axis)
            operands = [owner, *(None if own is None else RowAxis(own) for own in axes)]
            build = partial(_indexed_by_row, call, owner, axis, len(leading))
            if is_scatter:
                yield RowRule([*operands, RowAxis(axis)], owner, build)
            else:
                yield RowRule(operands, RowAxis(axis), build)


def _indexed_by_row(
    call: Call, owner: RowAxis, axis: int, rank: int, batch: Dim, args: Sequence[Expr]
) -> Expr:
    table, at = call.args[0].shape, 1 + owner.axis
    index = op.minimum(op.maximum(args[at].astype("int64"), 0), table[owner.axis] - 1)
    row, inner = along(op.iota(batch), axis, rank), owner.inner(table)
    own = (index // inner * batch + row) * inner + index % inner
    return call.with_args([*args[:at], own, *args[at + 1 :]])


def applied(call: Call, rule: RowRule, batch: Dim, args: Sequence[Expr]) -> Expr:
    """`call` on batched operands that are laid out as `rule` says."""
    if rule.build is not None:
        return rule.build(batch, args)
    if "shape" in call.attrs and kind_of(call) is not Kind.COMPOSITE:
        shape = rule.result.batched(call.shape, batch)
        return call.op(**call.operands(args), **{**call.attrs, "shape": shape})
    return call.with_args(args)
