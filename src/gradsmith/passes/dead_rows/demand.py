"""The backward walk that finds the rows of each value that anything reads."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradsmith.ir import Call, Expr, TensorType, TupleItem
from gradsmith.ir.dims import counts_of
from gradsmith.ir.graph import differentiated_by, is_call, users_of
from gradsmith.ops import op
from gradsmith.ops.nn.attention import attention_forward
from gradsmith.passes.dead_rows.access import Access, accesses
from gradsmith.passes.dead_rows.masks import Demand, Masks

_MOST_MASKS = 4  # of one value: more would hardly leave a row out
_TOKENS = ((0, 1), (0, 2))  # the axes of the queries, in attention's result and in its statistics


class RowWise(NamedTuple):
    """A call that can be computed for the rows of `demand` alone."""

    demand: Demand
    accesses: Sequence[Access]


class _Use(NamedTuple):
    demand: Demand | None  # None: all of the value
    is_passed_on: bool = False  # whether the user reads other rows too, for results that go unread


def _joined(demands: Sequence[Demand | None]) -> Demand | None:
    known = [each for each in demands if each is not None]
    if len(known) < len(demands) or len({each.axes for each in known}) != 1:
        return None
    masks = tuple(dict.fromkeys(mask for each in known for mask in each.masks))
    return Demand(known[0].axes, masks) if len(masks) <= _MOST_MASKS else None


class Liveness:
    """`regions` are sets of nodes whose rows must be skipped in all of them or in none.

    Skipped rows read as zeros, which an op that is left whole could turn into NaN.
    """

    def __init__(self, order: Sequence[Expr]) -> None:
        self.row_wise: dict[Expr, RowWise] = {}
        self._masks, self._users = Masks(order, differentiated_by(order)), users_of(order)
        self._leaders: dict[Expr, Expr] = {}
        uses: defaultdict[Expr, list[tuple[Expr, _Use]]] = defaultdict(list)
        for node in reversed(order):
            theirs = uses.pop(node, [])
            demand = _joined([use.demand for _, use in theirs])
            if demand is not None and isinstance(node.type, TensorType) and counts_of(node.shape):
                demand = None
            found = list(self._uses(node, demand))
            if node in self.row_wise or any(use.is_passed_on for use in found):
                for user in (user for user, use in theirs if use.is_passed_on):
                    self._leaders[self._leader(user)] = self._leader(node)
            for arg, use in zip(node.args, found, strict=True):
                uses[arg].append((node, use))

    def _leader(self, node: Expr) -> Expr:
        while (above := self._leaders.get(node, node)) is not node:
            self._leaders[node] = self._leaders.get(above, above)
            node = above
        return node

    def regions(self) -> list[list[Expr]]:
        found: defaultdict[Expr, list[Expr]] = defaultdict(list)
        for node in self.row_wise:
            found[self._leader(node)].append(node)
        return list(found.values())

    def _uses(self, node: Expr, demand: Demand | None) -> Iterator[_Use]:
        if isinstance(node, TupleItem) and is_call(node.args[0], attention_forward):
            by_query = demand is not None and demand.axes == _TOKENS[node.index]
            yield _Use(Demand((0, 1), demand.masks), True) if demand and by_query else _Use(None)
        elif is_call(node, attention_forward):
            keys = _Use(self._masks.of_keys(node))
            yield from (_Use(demand, demand is not None), keys, keys)
            yield from (_Use(None) for _ in node.args[3:])
        elif isinstance(node, Call) and isinstance(node.type, TensorType):
            yield from self._operands(node, demand)
        else:
            yield from (_Use(None) for _ in node.args)

    def _operands(self, call: Call, demand: Demand | None) -> Iterator[_Use]:
        how = None if demand is None else accesses(call, demand.axes)
        if demand is not None and how is not None:
            self.row_wise[call] = RowWise(demand, how)
        for position, arg in enumerate(call.args):
            own = self._masks.of_operand(call, position)
            if call.op is op.slice and (how is None or self._users[arg] == [call]):
                own = self._masks.of_slice(call)
            passed = None
            if demand is not None and how is not None and isinstance(axes := how[position], tuple):
                passed = Demand(axes, demand.masks)
            elif demand is not None and how is None and call.op is op.slice:
                passed = self._masks.through_slice(call, demand)
            # A mask of tokens says more than one of examples. One of elements leaves no rows.
            if passed and own and set(passed.axes) < set(own.axes) and arg.ndim - 1 not in own.axes:
                passed = None
            yield _Use(own) if passed is None else _Use(passed, True)
