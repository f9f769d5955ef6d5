"""Choosing the weights to split over the model ranks."""

from collections.abc import Iterator, Mapping, Sequence

from gradsmith.distributed.sharding.placement import Group, Split
from gradsmith.distributed.sharding.propagate import split_of
from gradsmith.distributed.sharding.rules import LOGSUMEXP, sharding_rules
from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Call, Expr, Var, postorder
from gradsmith.names import matching, suggestion
from gradsmith.ops import op
from gradsmith.ops.collectives import shard
from gradsmith.ops.composite import expand
from gradsmith.ops.definition import Kind, kind_of


def split_weights(
    loss: Expr,
    weights: Mapping[Var, Sequence[str]],
    patterns: Mapping[str, Sequence[str | None]],
    group: Group,
) -> dict[Var, Split]:
    """The split ones among `weights`, which maps each to its other names.

    Patterns count first, then `shard` ops, then the layer that feeds a cross entropy.
    """
    by_name = {var.name_hint: var for var in weights}
    aliases = {var.name_hint: others for var, others in weights.items()}
    axes: dict[Var, int | None] = {}
    for pattern, spec in patterns.items():
        if not (names := matching(pattern, aliases)):
            raise InvalidValueError(
                f"shard={pattern!r} matches no parameter", hint=suggestion(pattern, aliases)
            )
        for var in (by_name[name] for name in names if by_name[name] not in axes):
            if len(spec) != var.ndim:
                raise ShapeError(f"{spec} needs an entry for each axis of {var}, a {var.type}")
            axes[var] = spec.index("mp") if "mp" in spec else None
    if group.ranks == 1:
        return {}
    root = expand(loss, keep=lambda call: call.op is op.nn.log_softmax or call.op.name == LOGSUMEXP)
    calls = [node for node in postorder([root]) if isinstance(node, Call)]
    for call in (call for call in calls if call.op is shard):
        if "mp" in call.attrs.axes:
            axes = dict(_sources(call.args[0], call.attrs.axes.index("mp"), 0)) | axes
        elif isinstance(call.args[0], Var):
            axes.setdefault(call.args[0], None)
    for call in calls:
        classes: list[tuple[Var, int]] = []
        if call.op is op.nn.log_softmax:
            classes += _sources(call.args[0], call.attrs.axis, 1)
        elif call.op.name == LOGSUMEXP:
            classes += [each for arg in call.args[1:3] for each in _sources(arg, 0, 0)]
        for var, axis in classes:
            if var in weights and int(var.shape[axis]) >= group.ranks:
                axes.setdefault(var, axis)
    return {
        var: split_of(group, var, axis, var.name_hint)
        for var, axis in axes.items()
        if axis is not None and var in weights
    }


def _sources(x: Expr, axis: int, products: int) -> Iterator[tuple[Var, int]]:
    """The variables that `axis` of `x` comes from, through maps and at most so many products."""
    size, pending, seen = x.shape[axis], [(x, axis, products)], set()
    while pending:
        node, axis, products = entry = pending.pop()
        if entry in seen:
            continue
        seen.add(entry)
        if isinstance(node, Var):
            yield node, axis
        kind = kind_of(node)
        if kind in (Kind.ELEMENTWISE, Kind.REINDEX) or (kind is Kind.CONTRACT and products):
            assert isinstance(node, Call)
            left = products - (kind is Kind.CONTRACT)
            for rule in sharding_rules(node, size):
                pairs = zip(node.args, rule.operands, strict=True)
                if rule.results[0] == axis:
                    pending += [(arg, at, left) for arg, at in pairs if isinstance(at, int)]
