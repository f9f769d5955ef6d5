"""Cutting a graph and its gradients into a forward routine and a backward one."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gradsmith.driver.pipeline import CompileOptions, run_passes
from gradsmith.ir import (
    Expr,
    Graph,
    Shape,
    TensorType,
    Tuple,
    TupleItem,
    Var,
    const,
    postorder,
    rewrite,
)
from gradsmith.ir.counts import counts_in, definitions
from gradsmith.ir.dims import product
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.routine import Routine
from gradsmith.ir.types import tensor_types
from gradsmith.ops import op
from gradsmith.passes.counts import padded_to_bounds
from gradsmith.passes.patterns.cross_entropy import keep_logits
from gradsmith.passes.simplify import simplify
from gradsmith.target import host_target


class Partition(NamedTuple):
    """`forward` gives its own results and then the saved values.

    `backward` takes the sizes, the `kept` parameters of `forward`, the saved values and the seeds.
    """

    forward: Routine
    backward: Routine
    kept: list[Var]


def partition(joint: Routine, count: int, seeds: Sequence[Var], lost: Collection[Var]) -> Partition:
    """`joint` gives `count` results and then gradients. It takes sizes first, and `seeds` last.

    The parameters in `lost` are overwritten before the backward pass, which gets copies.
    """
    joint = _optimized(joint)
    params, results = joint.graph.params, joint.graph.result.args
    outputs, gradients = results[:count], results[count:]
    # Rematerializing has given the backward pass its own copy of all that is not stored.
    forward = set(postorder([*joint.checks, *outputs]))
    early = {x for x in forward if x.args and isinstance(x.type, TensorType)} | set(lost)
    early |= {x for x in postorder(gradients) if isinstance(x, TupleItem) and x.args[0] in forward}
    backward = postorder(gradients, stop=early)
    counts = list(definitions(joint.checks).values())
    read = dict.fromkeys([*(arg for node in backward for arg in node.args), *gradients, *counts])
    saved: dict[object, tuple[Expr, Var]] = {}
    images: dict[Expr, Expr] = {}
    for node in (each for each in read if each in early):
        key = (node.args[0], node.index) if isinstance(node, TupleItem) else node
        stored = _at_bound(node)
        var = saved.setdefault(key, (stored, Var("saved", stored.type)))[1]
        images[node] = var if stored is node else _as_counted(var, node.shape)
    inputs = params[: len(params) - len(seeds)]
    kept = [var for var in inputs if var in read and var not in early]
    first = Graph(inputs, Tuple([*outputs, *(node for node, _ in saved.values())]))
    second = Graph(
        (params[0], *kept, *(var for _, var in saved.values()), *seeds),
        rewrite(Tuple(gradients), replace=images),
    )
    redefined = tuple(node.with_args([images[node]]) for node in counts)
    return Partition(
        joint._replace(graph=first, forward=()),
        joint._replace(graph=second, forward=(), checks=redefined),
        kept,
    )


def _at_bound(x: Expr) -> Expr:
    """`x`, or if its size depends on data, its elements at the start of a vector of fixed size."""
    return padded_to_bounds(op.reshape(x, (x.tensor_type.size,))) if counts_in(x.type) else x


def _as_counted(vector: Expr, shape: Shape) -> Expr:
    return op.reshape(op.slice(vector, (0,), (product(shape),), (1,)), shape)


def _optimized(joint: Routine) -> Routine:
    """After the driver's passes, but that no loss is taken from its own backward pass."""
    options = CompileOptions(host_target())
    joint = run_passes(joint, options, "expand")
    joint = joint.with_roots(keep_logits(simplify(joint.roots)))
    return run_passes(joint._replace(passes=joint.passes + 1), options)


def pruned(backward: Routine, absent: Collection[Var], present: Collection[Var]) -> Routine:
    """`backward` without the work that only the `absent` seeds cause.

    A backward pass is linear in its seeds, so that work gives zeros. Running it on zeros would not
    do: they would meet the infinite slopes of results that nobody uses.
    """
    if not absent:
        return backward
    params, result = backward.graph
    dead, live = set[Expr](absent), set[Expr](present)
    for node in postorder([result]):
        if not live.isdisjoint(node.args):
            live.add(node)
        elif not dead.isdisjoint(node.args) and _holds_floats(node):
            dead.add(node)
    tensors = (node for node in dead if isinstance(node.type, TensorType))
    zeros = {x: op.broadcast_to(const(0, x.dtype), x.shape) for x in tensors}
    remaining = tuple(var for var in params if var not in dead)
    return backward._replace(graph=Graph(remaining, simplify(rewrite(result, replace=zeros))))


def _holds_floats(node: Expr) -> bool:
    return any(is_float(each.dtype) for each in tensor_types(node.type))
