"""Splitting a graph along one axis of the mesh. A mesh of two axes takes two passes.

As in GSPMD (Xu et al., 2021), placements spread from a few annotated values through each op's
sharding rules, and an exchange is inserted wherever an operand is not placed as its rule needs.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gradsmith.distributed.sharding.exchanges import in_running_order, is_collective, with_attrs
from gradsmith.distributed.sharding.placement import SUM, Group, Partial, Placement, Split
from gradsmith.distributed.sharding.rules import (
    LOGSUMEXP,
    LOGSUMEXP_BACKWARD,
    Place,
    ShardingRule,
    run_locally,
    sharding_rules,
)
from gradsmith.errors import UnsupportedError
from gradsmith.ir import Call, Dim, Expr, TensorType, Tuple, TupleItem, located
from gradsmith.ir.graph import field, users_of
from gradsmith.ir.types import tensor_types
from gradsmith.ops import op
from gradsmith.ops.collectives import shard
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.primitives.arithmetic import is_constant
from gradsmith.ops.primitives.views import unstretched

_MAPS = (Kind.ELEMENTWISE, Kind.REINDEX)
# Ops in a line that are redone on a part, instead of cutting their whole result. Each is a
# recursive call, so the limit keeps Python's stack short.
_DEEPEST = 40


def split_graph(
    roots: Sequence[Expr],
    wanted: Sequence[Placement],
    given: Mapping[Expr, tuple[Expr, Placement]],
    group: Group,
    keeps_logits: bool,
) -> list[Expr]:
    """This rank's `roots`, placed as `wanted`. `given` has the local parameters that are split.

    A head that is split by class `keeps_logits` across its exchange, or else computes them twice.
    """
    order = in_running_order(roots)
    splitter = _Splitter(group, order, dict(zip(roots, wanted, strict=True)), keeps_logits)
    for node in order:
        with located(node.origin):
            if node in given:
                splitter.record(node, *given[node])
            else:
                splitter.visit(node)
    return [splitter.local(root, place) for root, place in zip(roots, wanted, strict=True)]


def split_of(group: Group, x: Expr, axis: int, name: str) -> Split:
    """The split that an annotation of `x`, which its user calls `name`, asks for."""
    size = x.shape[axis]
    if group.batch is not None:
        if (split := group.by_batch((size,))) is not None:
            return split._replace(axis=axis)
        needed = "be the batch"
    elif isinstance(size, int) and size >= group.ranks:
        return group.evenly(axis, size)
    else:
        needed = f"have a fixed size of at least {group.ranks}"
    raise UnsupportedError(
        f'to be split over "{group.name}", axis {axis} of {name} must {needed}, but it is {x.type}'
    )


def _placement(place: Place, units: Dim) -> Placement:
    return Split(place, units) if isinstance(place, int) else place


def _is_zeros(x: Expr) -> bool:
    return is_constant(unstretched(x), 0)


class _Splitter:
    def __init__(
        self, group: Group, order: list[Expr], wanted: Mapping[Expr, Placement], keeps_logits: bool
    ) -> None:
        self.group, self.users, self.keeps_logits = group, users_of(order), keeps_logits
        self.placements: dict[Expr, Any] = {}  # a list for a tuple
        self.locals: dict[tuple[Expr, Placement], Expr] = {}
        self.tuples: dict[Expr, Expr] = {}
        self.sparse: set[Expr] = set()  # partial sums of looked-up rows: cheap to keep unsummed
        self.logsumexps: dict[tuple[tuple[Expr, ...], bool], tuple[Expr, Expr]] = {}
        # A sum that ends up split, as a gradient does in ZeRO (Rajbhandari et al., 2020), is
        # reduce-scattered.
        self.final_splits = {x: place for x, place in wanted.items() if isinstance(place, Split)}
        for node in reversed(order):
            if node in self.final_splits and kind_of(node) is Kind.ELEMENTWISE:
                same = [arg for arg in node.args if arg.shape == node.shape]
                self.final_splits |= dict.fromkeys(same, self.final_splits[node])

    def record(self, node: Expr, local: Expr, placement: Placement) -> None:
        self.placements[node], self.locals[node, placement] = placement, local

    def local(self, node: Expr, wanted: Placement, depth: int = 0) -> Expr:
        """This rank's tensor for `node` when it is placed as `wanted`."""
        if (node, wanted) not in self.locals:
            with located(node.origin):
                self.locals[node, wanted] = self._moved(node, wanted, depth)
        return self.locals[node, wanted]

    def _moved(self, node: Expr, wanted: Placement, depth: int) -> Expr:
        group, placement = self.group, self.placements[node]
        local = self.locals[node, placement]
        if isinstance(wanted, Partial):
            whole = self.local(node, None)
            return whole if _is_zeros(node) else group.on_first_rank(whole)
        if isinstance(placement, Partial) and (node, None) not in self.locals:
            return group.combined(local, placement, wanted)
        if wanted is None:
            return group.gathered(local, placement, node.shape[placement.axis])
        # Masks, positions and stretched values are made only where they are needed.
        if placement is None and kind_of(node) in _MAPS and depth < _DEEPEST:
            assert isinstance(node, Call)
            if all(self.placements[arg] is None for arg in node.args):
                for rule in sharding_rules(node, wanted.units):
                    if rule.results[0] == wanted.axis:
                        return self._run(node, rule, wanted.units, depth + 1)
        return group.cut(self.local(node, None), wanted)

    def _operands(self, call: Call, rule: ShardingRule, units: Dim, depth: int = 0) -> list[Expr]:
        pairs = zip(call.args, rule.operands, strict=True)
        return [self.local(arg, _placement(place, units), depth) for arg, place in pairs]

    def _run(self, call: Call, rule: ShardingRule, units: Dim, depth: int = 0) -> Expr:
        return run_locally(call, rule, self.group, units, self._operands(call, rule, units, depth))

    def visit(self, node: Expr) -> None:
        if isinstance(node, TupleItem):
            (source,), index = node.args, node.index
            self.record(node, field(self.tuples[source], index), self.placements[source][index])
        elif not isinstance(node, Call):
            self.record(node, node, None)
        elif is_collective(node):
            self._visit_collective(node)
        elif node.op is shard:
            self._visit_annotation(node)
        elif not self._stays_partial(node):
            self._visit_call(node)

    def _visit_annotation(self, call: Call) -> None:
        (x,), axes, name = call.args, call.attrs.axes, self.group.name
        split = split_of(self.group, x, axes.index(name), "a tensor") if name in axes else None
        self.record(call, call.with_args([self.local(x, split)]), split)

    def _visit_collective(self, call: Call) -> None:
        """An exchange of the earlier pass. Its shape alone decides, so that its ranks agree."""
        split = self.group.by_batch(call.args[0].shape)
        if split is not None and split.axis == 0 and len(call.args) > 1:
            split = None
        args = [self.local(call.args[0], split), *(self.local(x, None) for x in call.args[1:])]
        self.record(call, with_attrs(call, args, turn=self.group.next_turn()), split)

    def _stays_partial(self, call: Call) -> bool:
        """Run a linear op on the terms of a sum, so that one exchange serves for several sums."""
        terms = [self._is_term(arg) for arg in call.args]
        if not any(terms):
            return False
        if call.op in (op.add, op.subtract):
            more_follow = [getattr(user, "op", None) for user in self.users[call]] == [op.add]
            is_whole = None in (self.placements[x] for x in call.args)
            linear = all(terms) or (more_follow and is_whole and self.group.batch is None)
        elif call.op is op.multiply:
            linear = terms.count(True) == 1 and None in (self.placements[x] for x in call.args)
        elif call.op is op.where:
            others = zip(call.args[1:], terms[1:], strict=True)
            linear = self.placements[call.args[0]] is None and all(
                is_term or _is_zeros(x) for x, is_term in others
            )
        else:
            linear = call.op in (op.negative, op.sum, op.reshape, op.permute_dims, op.slice)
        sizes = [arg.shape for arg, term in zip(call.args, terms, strict=True) if term]
        if not linear or (kind_of(call) is Kind.ELEMENTWISE and call.shape not in sizes):
            return False
        adds = call.op in (op.add, op.subtract)
        pairs = zip(call.args, terms, strict=True)
        args = [self.local(arg, SUM if term or adds else None) for arg, term in pairs]
        self.record(call, call.with_args(args), SUM)
        if kind_of(call) is Kind.REINDEX and call.args[0] in self.sparse:
            self.sparse.add(call)
        return True

    def _is_term(self, x: Expr) -> bool:
        return self.placements[x] == SUM and (len(self.users[x]) == 1 or x in self.sparse)

    def _choices(self, call: Call) -> Iterator[tuple[ShardingRule, Dim]]:
        """The rules that leave a split operand where it is, those that keep the batch first."""
        places = [self.placements[arg] for arg in call.args]
        splits = [(at, place) for at, place in enumerate(places) if isinstance(place, Split)]
        for at, (axis, units) in sorted(splits, key=lambda each: isinstance(each[1].units, int)):
            for rule in sharding_rules(call, units):
                pairs = zip(call.args, rule.operands, strict=True)
                terms = [arg for arg, place in pairs if place == SUM]
                if rule.operands[at] == axis and all(
                    self.placements[x] == SUM or _is_zeros(x) for x in terms
                ):
                    yield rule, units

    def _visit_call(self, call: Call) -> None:
        for at, arg in enumerate(call.args):
            is_table = at == 0 and kind_of(call) is Kind.SCATTER
            if isinstance(self.placements[arg], Partial) and not is_table:
                split = self.final_splits.get(arg)
                self.record(arg, self.local(arg, split), split)
        whole = ShardingRule([None] * len(call.args), [None for _ in tensor_types(call.type)])
        rule, units = next(self._choices(call), (whole, 1))
        places = [_placement(place, units) for place in rule.results]
        if call.op.name in (LOGSUMEXP, LOGSUMEXP_BACKWARD) and places[0] == SUM:
            local, places[0] = self._by_class(call, self._operands(call, rule, units)), None
        else:
            local = self._run(call, rule, units)
        if isinstance(call.type, TensorType):
            self.record(call, local, places[0])
        else:
            self.tuples[call], self.placements[call] = local, places
        if kind_of(call) is Kind.GATHER:
            self.sparse.add(call)

    def _logsumexps(self, call: Call, locals_: Sequence[Expr]) -> tuple[Expr, Expr]:
        """Each row's logsumexp over this rank's classes, and over all of them."""
        rounded = call.attrs.rounded
        key = (call.args[-len(locals_) :], rounded)
        if key not in self.logsumexps:
            x, weight, bias = locals_[0], locals_[1], locals_[2] if len(locals_) > 2 else None
            own = op.nn.linear_logsumexp(x, weight, bias, rounded, self.keeps_logits)
            every = self.group.combined(self.group.in_own_row(own), SUM, None)
            maximum = op.max(every, 0)
            maximum = op.where(op.isinf(maximum), 0, maximum)
            self.logsumexps[key] = own, maximum + op.log(op.sum(op.exp(every - maximum), 0))
        return self.logsumexps[key]

    def _by_class(self, call: Call, args: Sequence[Expr]) -> Expr:
        """A linear layer's logsumexp, or its backward pass, where each rank has some classes.

        As in Megatron-LM (Shoeybi et al., 2019), ranks exchange numbers for each row, not logits.
        """
        if call.op.name == LOGSUMEXP:
            return self._logsumexps(call, args)[1]
        own, whole = self._logsumexps(call, args[1:])
        _, *gradients = call.with_args([args[0] * op.exp(own - whole), *args[1:]])
        return Tuple([whole, *gradients])
