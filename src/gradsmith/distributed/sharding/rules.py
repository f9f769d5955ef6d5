"""Sharding rules: how each op can run on parts of its operands, with no exchange.

An op with no rule that suits runs on whole operands, so a missing rule costs only time.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from gradsmith.distributed.sharding.placement import SUM, Group, Partial, Split
from gradsmith.ir import Call, Dim, Expr, Shape, const
from gradsmith.ir.dims import exact_quotient, product
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.graph import is_call
from gradsmith.ir.types import replaced, tensor_types
from gradsmith.ops import op
from gradsmith.ops.collectives import REDUCTIONS
from gradsmith.ops.definition import Kind, op_of
from gradsmith.ops.primitive import Primitive, rules_of
from gradsmith.ops.primitives.contraction import Contract
from gradsmith.ops.primitives.indexed import Indexed
from gradsmith.ops.primitives.markers import Identity
from gradsmith.ops.primitives.reductions import Reduction
from gradsmith.ops.primitives.slices import Lattice
from gradsmith.ops.serial import Serial
from gradsmith.passes.loops.rows import RowSplit, row_splits

Place: TypeAlias = int | Partial | None  # the axis that is split, if any
Build: TypeAlias = Callable[[Group, Dim, Sequence[Expr]], Expr]


class ShardingRule(NamedTuple):
    """Where each operand and each result is split. `build(group, units, operands)` makes the local
    result, where that is more than the same op."""

    operands: Sequence[Place]
    results: Sequence[Place]
    build: Build | None = None


# Composites with tiled kernels: a letter for each axis of each operand and result. Only those in
# capitals can be split, and a result that lacks the split letter is a partial sum.
_QUERY, _KEY, _SCORES = "BiHd", "BjHd", "BHij"
_ATTENTION = {"q": _QUERY, "k": _KEY, "v": _KEY, "bias": _SCORES}
_HEAD = {"x": "Rd", "weight": "Cd", "bias": "C"}
LOGSUMEXP, LOGSUMEXP_BACKWARD = "nn.linear_logsumexp", "nn.linear_logsumexp_backward"
_TILED: dict[str, tuple[dict[str, str], tuple[str, ...]]] = {
    "nn.attention_forward": (_ATTENTION, (_QUERY, "BHis")),
    "nn.attention_backward": (
        _ATTENTION | {"dout": _QUERY, "out": _QUERY, "stats": "BHis"},
        (_QUERY, _KEY, _KEY),
    ),
    LOGSUMEXP: (_HEAD, ("R",)),
    LOGSUMEXP_BACKWARD: (_HEAD | {"dy": "R"}, ("R", "Rd", "Cd", "C")),
}


def stays_whole(call: Call) -> bool:
    """Whether a composite is split as it is. Dropout's key is no operand here: its mask counts
    positions in the whole tensor, which only the body shows."""
    given = {name for name, value in call.operands().items() if value is not None}
    return call.op.name in _TILED and given <= _TILED[call.op.name][0].keys()


def sharding_rules(call: Call, units: Dim) -> Iterator[ShardingRule]:
    """The rules for running `call` with axes split into `units` runs."""
    shapes = [arg.shape for arg in call.args] + [each.shape for each in tensor_types(call.type)]
    for rule in _candidates(call, units):
        places = zip(shapes, (*rule.operands, *rule.results), strict=False)
        sizes = [shape[axis] for shape, axis in places if isinstance(axis, int)]
        if all(size != 0 and exact_quotient(size, units) is not None for size in sizes):
            yield rule


def _candidates(call: Call, units: Dim) -> Iterator[ShardingRule]:
    definition = op_of(call)
    if not isinstance(definition, Primitive):
        return _tiled(call)
    if call.op is op.scan:
        return (
            ShardingRule(each.operands(call), each.results(call), partial(_own_rows, call, each))
            for each in row_splits(call)
        )
    rules, kind = rules_of(call), definition.kind
    if kind is Kind.ELEMENTWISE or isinstance(rules, Identity) or call.op is op.broadcast_to:
        shapes = [arg.shape for arg in call.args]
        return (ShardingRule(_aligned(shapes, call.ndim, a), [a]) for a in range(call.ndim))
    if isinstance(rules, Contract):
        *operands, result = rules.terms()
        return (_by_letter(c, operands, [result]) for c in dict.fromkeys("".join(operands)))
    if isinstance(rules, Indexed):
        return _indexed(call, rules, units)
    if isinstance(rules, Reduction):
        return _reduction(call, rules, units)
    if isinstance(rules, Serial):
        batches, ndim = rules.batches(), len(rules.batch())
        return (ShardingRule(_aligned(batches, ndim, a), [a]) for a in range(ndim))
    return _reindexing(call, rules)


def _own_rows(call: Call, split: RowSplit, group: Group, units: Dim, args: Sequence[Expr]) -> Expr:
    body = split.resized(call.attrs.body, group.span(split.size, units)[1])
    return call.op(**call.operands(args), **{**call.attrs, "body": body})


def _aligned(shapes: Sequence[Shape], ndim: int, axis: int) -> list[Place]:
    """The axis of each operand that broadcasts to `axis` of `ndim`, unless it is stretched."""
    own = [axis - ndim + len(shape) for shape in shapes]
    return [a if a >= 0 and shape[a] != 1 else None for a, shape in zip(own, shapes, strict=True)]


def _by_letter(letter: str, operands: Sequence[str], results: Sequence[str]) -> ShardingRule:
    return ShardingRule(
        [term.index(letter) if letter in term else None for term in operands],
        [term.index(letter) if letter in term else SUM for term in results],
    )


def _tiled(call: Call) -> Iterator[ShardingRule]:
    if not stays_whole(call):
        return
    named, results = _TILED[call.op.name]
    terms = [named[name] for name, value in call.operands().items() if value is not None]
    for letter in filter(str.isupper, dict.fromkeys("".join(terms))):
        rule = _by_letter(letter, terms, results)
        if letter in _SCORES and call.operands()["bias"] is not None:
            at = terms.index(_SCORES)
            if call.args[at].shape[_SCORES.index(letter)] == 1:
                rule = rule._replace(operands=[*rule.operands[:at], None, *rule.operands[at + 1 :]])
        yield rule


def _reindexing(call: Call, rules: Any) -> Iterator[ShardingRule]:
    if call.op is op.iota:
        yield ShardingRule([], [0], partial(_iota, call.shape[0]))
    for source, axis in _carried_axes(call, rules):
        yield ShardingRule([source] * len(call.args), [axis])


def _carried_axes(call: Call, rules: Any) -> list[tuple[int, int]]:
    """Each axis of the operands whose split carries over to an axis of the result, with that."""
    axes = range(call.ndim)
    if call.op is op.permute_dims:
        return list(zip(rules.axes, axes, strict=True))
    if call.op is op.reshape:
        outer = [product(rules.x.shape[:source]) for source in range(rules.x.ndim)]
        return [(s, a) for s, n in enumerate(outer) for a in axes if product(call.shape[:a]) == n]
    if isinstance(rules, Lattice):
        runs = enumerate(zip(rules.starts, rules.steps, rules.shape, rules.x.shape, strict=True))
        return [(a, a) for a, (start, step, new, old) in runs if (start, step, new) == (0, 1, old)]
    if call.op in (op.concat, op.running_sum):
        return [(a, a) for a in axes if a != rules.axis]
    if call.op in (op.windows, op.fold):
        return [(a, a) for a in axes[: rules.x.ndim] if a not in rules.axes]
    return []


def _iota(size: Dim, group: Group, units: Dim, _: Sequence[Expr]) -> Expr:
    start, count = group.span(size, units)
    return op.iota(count) + start


def _reduction(call: Call, rules: Reduction, units: Dim) -> Iterator[ShardingRule]:
    reducer = rules.reducer()
    for axis in range(rules.x.ndim):
        if axis not in rules.axis:
            dropped = 0 if rules.keepdims else sum(each < axis for each in rules.axis)
            yield ShardingRule([axis], [axis - dropped])
        elif reducer == "add" or (reducer in REDUCTIONS and isinstance(units, int)):
            yield ShardingRule([axis], [Partial(reducer)])
        elif reducer in REDUCTIONS and is_float(call.dtype):
            yield ShardingRule([axis], [Partial(reducer)], partial(_padded_extreme, call, axis))


def _padded_extreme(call: Call, axis: int, group: Group, units: Dim, args: Sequence[Expr]) -> Expr:
    """A rank may have no rows, so it adds one that cannot win."""
    (x,), loser = args, float("-inf" if call.op is op.max else "inf")
    shape = replaced(x.shape, axis, x.shape[axis] + 1)
    return call.with_args([op.unslice(x, [0] * x.ndim, shape, [1] * x.ndim, loser)])


def _indexed(call: Call, rules: Any, units: Dim) -> Iterator[ShardingRule]:
    x, indices, selection = rules.x, rules.indices, rules.selection()
    scatters, count = op_of(call).kind is Kind.SCATTER, len(indices)
    leading = len(selection) - (x.ndim - count)

    def indexing(
        table: Place, places: Sequence[Place], chosen: Place, build: Any = None
    ) -> ShardingRule:
        if scatters:
            return ShardingRule([table, *places, chosen], [table], build)
        return ShardingRule([table, *places], [chosen], build)

    for axis in range(count, x.ndim):
        yield indexing(axis, [None] * count, axis - count + leading)
    adds = not scatters or rules.reduction == "add"
    for axis in range(leading):
        places = _aligned([index.shape for index in indices], leading, axis)
        for at, index in enumerate(indices):
            if places[at] is not None and _counts_up_to(index, x.shape[at]):
                yield indexing(at, places, axis, partial(_row_by_row, call, at))
        if adds:
            yield indexing(SUM if scatters else None, places, axis)
    if adds and isinstance(units, int) and x.dtype != "bool":
        for at in range(count):
            build = partial(_own_entries, call, at, count)
            yield indexing(at, [None] * count, None if scatters else SUM, build)


def _counts_up_to(index: Expr, size: Dim) -> bool:
    """Whether `index` is 0, 1, ..., size - 1 along one axis."""
    source = index.args[0] if is_call(index, op.reshape) else index
    return is_call(source, op.iota) and source.shape == (size,) and size in index.shape


def _row_by_row(call: Call, at: int, group: Group, units: Dim, args: Sequence[Expr]) -> Expr:
    own = op.reshape(op.iota(args[0].shape[at]), args[1 + at].shape)
    return call.with_args([*args[: 1 + at], own, *args[2 + at :]])


def _own_entries(
    call: Call, at: int, count: int, group: Group, units: Dim, args: Sequence[Expr]
) -> Expr:
    """Read or write the entries that this rank has, with zeros standing in for the others."""
    args, size = list(args), call.args[0].shape[at]
    start, length = group.span(size, units)
    index = args[1 + at] = op.minimum(op.maximum(args[1 + at], 0), size - 1) - start
    trailing = [1] * (args[0].ndim - count)
    is_own = op.reshape((index >= 0) & (index < length), (*index.shape, *trailing))
    zero = const(0, call.dtype)
    if op_of(call).kind is Kind.GATHER:
        return op.where(is_own, call.with_args(args), zero)
    return call.with_args([*args[:-1], op.where(is_own, args[-1], zero)])


def run_locally(
    call: Call, rule: ShardingRule, group: Group, units: Dim, args: Sequence[Expr]
) -> Expr:
    """This rank's result of `call`, given its parts of the operands."""
    if rule.build is not None:
        return rule.build(group, units, args)
    axis = rule.results[0]
    if "shape" in call.attrs and isinstance(axis, int):
        shape = group.local_shape(call.shape, Split(axis, units))
        return call.op(**call.operands(args), **{**call.attrs, "shape": shape})
    return call.with_args(args)
