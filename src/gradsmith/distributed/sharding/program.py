"""The whole pass: a graph, split over the model ranks and then over the data ranks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradsmith.distributed.config import ParallelConfig
from gradsmith.distributed.sharding.exchanges import defer_checks, is_collective, pack_exchanges
from gradsmith.distributed.sharding.placement import Batch, Group, Placement, Split
from gradsmith.distributed.sharding.propagate import split_graph
from gradsmith.distributed.sharding.rules import stays_whole
from gradsmith.errors import UnsupportedError
from gradsmith.ir import Call, Dim, Expr, Graph, TensorType, Tuple, Var, postorder
from gradsmith.ir.dims import Symbol, provably_nonnegative, symbol, symbols_of
from gradsmith.ir.graph import flatten
from gradsmith.ir.routine import Routine
from gradsmith.ir.subgraph import nested_nodes
from gradsmith.ops import op
from gradsmith.ops.composite import expand
from gradsmith.ops.primitive import Primitive, rules_of
from gradsmith.passes.loops.optimize import optimize_loops
from gradsmith.passes.patterns.cross_entropy import share_forward_passes
from gradsmith.passes.simplify import simplify


class Splits(NamedTuple):
    """How a tensor is split over the model ranks, and how such a part is over the data ranks."""

    model: Split | None = None
    data: Split | None = None


def groups_of(config: ParallelConfig, rank: int) -> tuple[Group, Group]:
    """The model ranks and the data ranks that `rank` works with."""
    data, model = divmod(rank, config.model_parallel)
    return Group("mp", config.model_parallel, model), Group("dp", config.data_parallel, data)


def batch_of(arguments: Sequence[Var]) -> Symbol:
    """The dimension that counts rows. Every argument must have it once, or be the same for all."""
    lead = next((argument for argument in arguments if argument.ndim), None)
    names = symbols_of(lead.shape[:1]) if lead is not None else []
    if lead is None or len(names) != 1 or names[0].dim != lead.shape[0]:
        found = "no input has rows" if lead is None else f"{lead} is {lead.type}"
        raise UnsupportedError(
            f"data ranks share the rows of the first input in any numbers, but {found}",
            hint='give its first axis a name, such as "n"',
        )
    (batch,) = names
    known = symbols_of(d for x in arguments if batch in symbols_of(x.shape) for d in x.shape)
    for argument in arguments:
        sizes = [size for size in argument.shape if batch in symbols_of([size])]
        runs = [size // batch.dim for size in sizes]
        is_rows = sizes == [run * batch.dim for run in runs] and batch not in symbols_of(runs)
        if len(sizes) > 1 or not is_rows or not set(symbols_of(argument.shape[:1])) <= set(known):
            raise UnsupportedError(
                f"cannot tell which part of {argument}, a {argument.type}, goes with a rank's rows",
                hint=f"give it one axis that is {batch} or a multiple of it, or a fixed shape",
            )
    return batch


def shard_routine(
    routine: Routine,
    splits: Mapping[str, Splits],
    config: ParallelConfig,
    rank: int,
    keeps_logits: bool = True,
    batch: Symbol | None = None,
) -> Routine:
    """The part of `routine` that `rank` runs, whose state has `splits`. It gives the rank's rows.

    If the batch is split, two more arguments come last: an empty tensor of the shape (all rows,
    rows of earlier ranks, 0), and the int64 bounds of the ranks' rows. `batch` counts the rows, and
    is by default the first argument's leading size.
    """
    model, data = groups_of(config, rank)
    graph, reads, writes = routine.graph, routine.reads, routine.writes
    leaves, others = flatten(graph.result), [*routine.checks, *routine.forward]
    roots = _primitives(routine.roots.args)
    params, slots = list(graph.params), [reads.get(param) for param in graph.params]
    extras: list[Var] = []
    if data.ranks > 1 and (arguments := [param for param in params if param not in reads]):
        data.batch, extras = _batch((batch or batch_of(arguments)).dim, arguments, data.ranks)
    for level, group in enumerate((model, data)):
        if group.ranks == 1:
            continue
        given: dict[Expr, tuple[Expr, Placement]] = {}
        for at, (param, slot) in enumerate(zip(params, slots, strict=True)):
            split = group.by_batch(param.shape) if slot is None else splits[slot][level]
            if split is not None:
                type_ = TensorType(group.local_shape(param.shape, split), param.dtype)
                params[at] = Var(param.name_hint, type_)
                given[param] = params[at], split
        wanted = [group.by_batch(x.shape) for x in leaves] + [splits[x][level] for x in writes]
        wanted += [group.by_batch(x.shape) for x in others]
        # Sharing moves work behind an exchange, so it must come before their order is fixed.
        shared = share_forward_passes(Tuple(split_graph(roots, wanted, given, group, keeps_logits)))
        roots = pack_exchanges(shared.args, group.name)
    everyone = Group("all", config.ranks, rank)
    # Of the other roots, only the forward ones are kept: the checks are replaced by the vote.
    count, first = len(leaves) + len(writes), len(routine.checks)
    in_order = [*roots[count : count + first], *roots[: len(leaves)], *roots[count + first :]]
    rest, written, checks = defer_checks(in_order, roots[len(leaves) : count], everyone)
    results, forward = rest[first : first + len(leaves)], rest[first + len(leaves) :]
    local = routine._replace(
        graph=Graph((*params, *extras), graph.result),
        reads={param: slot for param, slot in zip(params, slots, strict=True) if slot is not None},
        checks=tuple(checks),
    )
    return local.with_roots(Tuple([*results, *written, *checks, *forward]))


def _primitives(roots: Sequence[Expr]) -> list[Expr]:
    """`roots` expanded, with equal work shared so that no exchange is made twice."""
    expanded = expand(Tuple(roots), keep=stays_whole)
    # A loop splits by rows only once its sums over them have been taken out.
    simple = optimize_loops(simplify(expanded))
    if any(map(is_collective, nested_nodes(postorder([simple])))):
        raise UnsupportedError("a model cannot hold its own collectives", hint="use shard")
    # Sizes are required of whole tensors, and simplifying may drop the ops that required them.
    first, *rest = simple.args
    calls = [
        x
        for x in nested_nodes(postorder([expanded]))
        if isinstance(x, Call) and isinstance(x.op, Primitive)
    ]
    needs = {each.margin: each for x in reversed(calls) for each in rules_of(x).requirements()}
    for each in needs.values():
        if not provably_nonnegative(each.margin):
            first = op.require(first, *each)
    return [first, *rest]


def _batch(total: Dim, arguments: Sequence[Var], ranks: int) -> tuple[Batch, list[Var]]:
    taken = [each.name for each in symbols_of(dim for x in arguments for dim in x.shape)]
    stem = f"{total}_"
    while any(name.startswith(stem) for name in taken):
        stem += "_"
    start, rows = symbol(stem + "before"), symbol(stem + "here")
    bounds = Var("row_bounds", TensorType((ranks + 1,), "int64"))
    return Batch(total, start, rows, bounds), [Var("rows", TensorType((total, start, 0))), bounds]
