"""Materialization: which values get a buffer. Others are computed in the loops that use them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from gradsmith.ir import Call, Constant, Expr, Shape, Var
from gradsmith.ir.dims import product, provably_at_most
from gradsmith.ir.dims.polynomial import CACHE_SIZE
from gradsmith.ir.dtypes import HALVES, is_float, is_integer
from gradsmith.ir.graph import is_call
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.primitive import Primitive, ReduceRules
from gradsmith.ops.primitives.arithmetic import astype
from gradsmith.ops.primitives.distinct import assign_rows
from gradsmith.ops.primitives.views import reshape

_CHEAP = 8  # additions for each element: below this, computing again beats a trip through memory
_DEEPEST = 20  # ops fused in a line; it bounds the size of a kernel and the depth of recursion
_MOST_ACCESSES = 6  # indices that a value is read at: each is another copy of its code
_MOST_VIEW_ACCESSES = 64  # a copy of a view is only an index
_MOST_REGROUPINGS = 4  # reshapes in a line: each may multiply the length of an index
_WANT_PLAIN_LOADS = (Kind.CONTRACT, Kind.COMPOSITE, Kind.OPAQUE)


def is_map(node: Expr) -> bool:
    """Whether an element of `node` is a plain expression, with no loop of its own."""
    kind = kind_of(node)
    if kind is Kind.REDUCE:
        assert isinstance(node, Call)
        return set(ReduceRules.of(node).reduced()) <= {1}
    return kind in (Kind.ELEMENTWISE, Kind.REINDEX, Kind.GATHER, Kind.DECODE)


def _cost(node: Expr) -> int:
    assert isinstance(node, Call) and isinstance(node.op, Primitive)
    return 1 if node.op.kind is Kind.REDUCE else node.op.rules.cost


def _is_view(node: Expr) -> bool:
    return kind_of(node) is Kind.REINDEX and _cost(node) == 0 and bool(node.args)


def _regroups(node: Expr) -> bool:
    """Whether `node` is a view that finds an element by dividing its index."""
    if not is_call(node, reshape):
        return False
    before, after = ([size for size in x.shape if size != 1] for x in (node.args[0], node))
    return len(before) > 1 and before != after


def _is_widening(node: Expr) -> bool:
    unary = kind_of(node) is Kind.ELEMENTWISE and len(node.args) == 1 and _cost(node) == 1
    return unary and node.args[0].dtype in HALVES and node.dtype == "float32"


def _expands(node: Expr) -> bool:
    """Whether `node` is a quantized or half-precision weight, in whatever floating dtype.

    A buffer would undo the saving, and a product that packs the weight reads it once anyway.
    """
    while is_call(node, astype) and is_float(node.dtype):
        node = node.args[0]
    return kind_of(node) is Kind.DECODE or (isinstance(node, Var) and node.dtype in HALVES)


def _rereads(user: Expr, arg: Expr) -> bool:
    """Whether a map reads elements of `arg` many times over."""
    if not _may_be_larger(user.shape, arg.shape):
        return False
    # Padding, joining and folding read each element once.
    return _is_view(user) or kind_of(user) not in (Kind.REINDEX, Kind.REDUCE)


@lru_cache(CACHE_SIZE)
def _may_be_larger(shape: Shape, other: Shape) -> bool:
    return shape != other and not provably_at_most(product(shape), product(other))


class _Price(NamedTuple):
    """What computing a value again takes: ops, and reads of tensors as large as it is."""

    ops: dict[Expr, int]  # with their costs
    reads: set[Expr]


def _prices(order: Sequence[Expr], maps: set[Expr]) -> dict[Expr, _Price]:
    """The price of each map that is cheap."""
    prices: dict[Expr, _Price] = {}
    for node in order:
        if node not in maps or kind_of(node) is Kind.GATHER:
            continue
        ops = {node: cost} if (cost := _cost(node)) else {}
        reads: set[Expr] = set()
        for arg in node.args:
            if _rereads(node, arg):
                continue
            if (price := prices.get(arg)) is None:
                reads.add(arg)
            else:
                ops |= price.ops
                reads |= price.reads
        if len(reads) <= 1 and sum(ops.values()) <= _CHEAP:
            prices[node] = _Price(ops, reads)
    return prices


def _data_free(order: Sequence[Expr], maps: set[Expr]) -> set[Expr]:
    """The nodes made of nothing but indices and scalar constants."""
    free: set[Expr] = set()
    for node in order:
        scalar_constant = isinstance(node, Constant) and node.tensor_type.size == 1
        if scalar_constant or (node in maps and all(arg in free for arg in node.args)):
            free.add(node)
    return free


@dataclass(slots=True)
class _Demand:
    """How the consumers of a value read it."""

    accesses: set[Any]  # one token for each distinct index that it is read at
    repeated: bool = False
    addressed: bool = False  # a consumer wants it to be a plain load
    depth: int = 0
    regroupings: int = 0


def materialized_values(order: Sequence[Expr], results: Iterable[Expr]) -> set[Expr]:
    """The calls of a postorder to store."""
    maps = set(filter(is_map, order))
    prices, data_free = _prices(order, maps), _data_free(order, maps)
    demands = {node: _Demand(set()) for node in order}
    for number, result in enumerate(results):
        demands[result].accesses.add(number)
    stored: set[Expr] = set()
    for node in reversed(order):
        if not isinstance(node, Call):
            continue
        demand = demands[node]
        if node not in maps or _needs_buffer(node, demand, node in prices, node in data_free):
            stored.add(node)
            demand = _Demand({node}, addressed=kind_of(node) in _WANT_PLAIN_LOADS)
        moves = kind_of(node) is not Kind.ELEMENTWISE
        # Costly integer ops are written out as long lines of cheap ones.
        height = 1 + (_cost(node) // 4 if node in maps and is_integer(node.dtype) else 0)
        regroupings = demand.regroupings + _regroups(node)
        for position, arg in enumerate(node.args):
            theirs = demands[arg]
            place = arg.shape if is_call(node, assign_rows) else position  # it reads them together
            theirs.accesses |= (
                {(node, place, each) for each in demand.accesses} if moves else demand.accesses
            )
            theirs.repeated |= demand.repeated or (node in maps and _rereads(node, arg))
            theirs.addressed |= demand.addressed
            theirs.depth = max(theirs.depth, demand.depth + height)
            theirs.regroupings = max(theirs.regroupings, regroupings)
    return stored


def _needs_buffer(node: Expr, demand: _Demand, cheap: bool, data_free: bool) -> bool:
    if not node.args and not demand.addressed:
        return False
    if demand.regroupings >= _MOST_REGROUPINGS and _regroups(node):
        return True
    if _is_view(node) or _is_widening(node) or _expands(node):
        return demand.depth > 2 * _DEEPEST or len(demand.accesses) > _MOST_VIEW_ACCESSES
    if demand.addressed or demand.depth > _DEEPEST or len(demand.accesses) > _MOST_ACCESSES:
        return True
    if demand.repeated:
        return not (cheap and data_free)
    return len(demand.accesses) > 1 and not cheap
