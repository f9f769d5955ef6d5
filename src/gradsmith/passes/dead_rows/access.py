"""Which ops compute each row of their result from the same row of their operands.

A row is a position on some axes. A *packed* tensor has only chosen rows. It keeps its rank, with
the rows on the first of those axes and a size of 1 on the others, so ops' attributes still hold.
"""

import enum
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from gradsmith.errors import Error
from gradsmith.ir import Call, Dim, Expr, Shape, TensorType, Var, postorder
from gradsmith.ir.dims import product
from gradsmith.ir.graph import is_call
from gradsmith.ops import op
from gradsmith.ops.composite import Composite, body_of
from gradsmith.ops.definition import Kind, op_of
from gradsmith.ops.primitive import Primitive, rules_of
from gradsmith.ops.primitives.contraction import Contract
from gradsmith.ops.primitives.indexed import Gather
from gradsmith.ops.primitives.markers import Check, Identity
from gradsmith.ops.primitives.reductions import Reduction
from gradsmith.ops.primitives.slices import Lattice

Axes: TypeAlias = tuple[int, ...]  # those that count the rows, outermost first; none has size 1


class Other(enum.Enum):
    WHOLE = "every row reads all of it"
    STRETCHED = "it is broadcast along some of the rows' axes"
    POSITIONS = "it is an index that counts along one of them"


Access: TypeAlias = Axes | Other


def packed_shape(shape: Shape, axes: Axes, count: Dim) -> Shape:
    return tuple(count if a == axes[0] else 1 if a in axes else n for a, n in enumerate(shape))


def with_packed(call: Call, args: Sequence[Expr], axes: Axes, count: Dim) -> Expr:
    """A row-wise `call` on packed operands."""
    if "shape" not in call.attrs:
        return call.with_args(args)
    attrs = {**call.attrs, "shape": packed_shape(call.shape, axes, count)}
    return call.op(**call.operands(args), **attrs)


def accesses(call: Call, axes: Axes) -> Sequence[Access] | None:
    """How the rows of `call` read each operand, or None if it is not row-wise."""
    if not isinstance(call.type, TensorType) or not call.args:
        return None
    if isinstance(call.op, Composite):
        types = tuple(arg.type for arg in call.args)
        return _by_body(_Form(call, (call.op, call.arity, call.attrs, types)), axes)
    if not isinstance(call.op, Primitive):
        return None
    rules: Any = rules_of(call)
    is_marker = isinstance(rules, Identity) and not isinstance(rules, Check) and len(call.args) == 1
    if rules.kind is Kind.ELEMENTWISE or call.op is op.broadcast_to or is_marker:
        return [_broadcast(arg.shape, call.ndim, axes) for arg in call.args]
    if call.op is op.permute_dims:
        return [tuple(rules.axes[axis] for axis in axes)]
    if call.op is op.reshape:
        found = _regrouped(call.shape, axes, rules.x.shape)
        return None if found is None else [found]
    if isinstance(rules, Lattice):
        return [axes] if all(keeps_axis(rules, axis) for axis in axes) else None
    if call.op in (op.concat, op.running_sum):
        return None if rules.axis in axes else [axes] * len(call.args)
    if isinstance(rules, Reduction):
        kept = [a for a in range(rules.x.ndim) if rules.keepdims or a not in rules.axis]
        return [tuple(kept[axis] for axis in axes)]
    if isinstance(rules, Contract):
        return _contraction(rules, axes)
    return _selection(rules, call.ndim, axes) if isinstance(rules, Gather) else None


def keeps_axis(rules: Lattice, axis: int) -> bool:
    cut = rules.starts[axis], rules.steps[axis], rules.shape[axis]
    return cut == (0, 1, rules.x.shape[axis])


def _broadcast(shape: Shape, ndim: int, axes: Axes) -> Access:
    own = tuple(a for axis in axes if (a := axis - ndim + len(shape)) >= 0 and shape[a] != 1)
    return own if len(own) == len(axes) else Other.STRETCHED if own else Other.WHOLE


def _regrouped(shape: Shape, axes: Axes, source: Shape) -> Axes | None:
    """The axes of `source` that count the same rows, if a reshape leaves them apart."""
    runs: list[list[int]] = []
    for axis in axes:
        last = runs[-1][-1] if runs else axis
        if last < axis and product(shape[last + 1 : axis]) == 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    prefixes = [product(source[:stop]) for stop in range(len(source) + 1)]
    found: list[int] = []
    for run in runs:
        ends = product(shape[: run[0]]), product(shape[: run[-1] + 1])
        if not set(ends) <= set(prefixes):
            return None
        found += (axis for axis in range(*map(prefixes.index, ends)) if source[axis] != 1)
    return tuple(found)


def _contraction(rules: Contract, axes: Axes) -> list[Access] | None:
    *operands, result = rules.terms()
    letters = [result[axis] for axis in axes]
    found = [tuple(term.index(c) for c in letters if c in term) for term in operands]
    if any(0 < len(own) < len(axes) for own in found):
        return None
    return [own or Other.WHOLE for own in found]


def counted_axis(index: Expr, ndim: int) -> int | None:
    """The axis, of `ndim`, along which `index` is 0, 1, 2 and so on."""
    source = index
    while is_call(source, op.reshape):
        source = source.args[0]
    if not is_call(source, op.iota) or source.shape[0] not in index.shape:
        return None
    return index.shape.index(source.shape[0]) + ndim - index.ndim


def _selection(rules: Gather, ndim: int, axes: Axes) -> list[Access] | None:
    """A gather is row-wise if it takes from each row's own part of `x`."""
    leading, shape = ndim - rules.x.ndim + len(rules.indices), rules.selection()
    counted = [counted_axis(index, leading) for index in rules.indices]
    if any(counted.count(a) != 1 or rules.x.shape[counted.index(a)] != shape[a] for a in axes):
        return None
    indices = [
        Other.POSITIONS if axis in axes else _broadcast(index.shape, leading, axes)
        for index, axis in zip(rules.indices, counted, strict=True)
    ]
    return None if Other.STRETCHED in indices else [tuple(map(counted.index, axes)), *indices]


class _Form:
    """A call, equal to all others of its `key`."""

    def __init__(self, call: Call, key: Any) -> None:
        self.key, self.call = key, call.with_args([Var("x", arg.type) for arg in call.args])

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: Any) -> bool:
        return bool(self.key == other.key)


@lru_cache(256)
def _by_body(form: _Form, axes: Axes) -> Sequence[Access] | None:
    call = form.call
    # A user's body may depend on the number of rows in ways that its nodes do not show.
    if not isinstance(call, Call) or not op_of(call).builtin:
        return None
    body = body_of(call)
    found: dict[Expr, Access] = {body: axes}
    for node in reversed(postorder([body])):
        access = found[node]
        if isinstance(node, Var):
            continue
        theirs: Sequence[Access] | None = [access] * len(node.args)
        if isinstance(access, tuple):
            theirs = accesses(node, access) if isinstance(node, Call) else None
        if theirs is None or Other.STRETCHED in theirs:
            return None
        if any(found.setdefault(x, how) != how for x, how in zip(node.args, theirs, strict=True)):
            return None
    result = [found.get(arg, Other.WHOLE) for arg in call.args]
    return result if _packs(call, result, axes) else None


def _packs(call: Call, how: Sequence[Access], axes: Axes) -> bool:
    """Whether the call's attributes suit packed operands too."""
    count = product(call.shape[axis] for axis in axes) + 1
    args = [
        Var("x", TensorType(packed_shape(x.shape, own, count), x.dtype))
        if isinstance(own, tuple)
        else x
        for x, own in zip(call.args, how, strict=True)
    ]
    try:
        return with_packed(call, args, axes, count).shape == packed_shape(call.shape, axes, count)
    except Error:
        return False
