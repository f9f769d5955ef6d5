"""The gradient of a scan: a scan in the other direction, from the carry of each step.

Its body computes the step again. `passes.loops` then has it read saved values instead, and takes
the sums over all steps out of it.
"""

from collections.abc import Sequence

from gradsmith.ir import Call, Expr, TensorType, Var, const
from gradsmith.ir.dtypes import compute_dtype, is_float
from gradsmith.ir.graph import fields, is_call, users_of
from gradsmith.ir.subgraph import Subgraph
from gradsmith.ir.types import tensor_types
from gradsmith.ops.control.definitions import Scan, scan
from gradsmith.ops.definition import register_gradient
from gradsmith.ops.gradient import vjp
from gradsmith.ops.primitives.arithmetic import as_dtype_of, is_constant
from gradsmith.ops.primitives.markers import stop_gradient
from gradsmith.ops.primitives.views import broadcast_to, unstretched


@register_gradient(scan)
def _by_every_operand(call: Call, dy: Expr) -> list[Expr | None]:
    return scan_gradient(call, dy, [True] * len(call.args))


def scan_gradient(call: Call, dy: Expr, wanted: Sequence[bool]) -> list[Expr | None]:
    """The gradient of each operand that is `wanted`, and None where no path leads to it."""
    rules, seeds = Scan.of(call), fields(dy)
    body, count, scanned = rules.body, len(rules.carry), len(rules.carry) + len(rules.xs)
    params, results = body.params, body.results
    sources = [x for x, on in zip(params, wanted, strict=True) if on]
    active = _active(body, count, sources)
    seeded = [n for n, seed in enumerate(seeds) if not is_constant(unstretched(seed), 0)]
    reached = _reached(body, count, seeded, active)

    carries = [n for n in range(count) if params[n] in active]
    carries = [n for n in carries if n in seeded or params[n] in reached]
    ys = [n for n in seeded if n >= count and results[n] in active]
    xs = [n for n in range(count, scanned) if params[n] in reached]
    captures = [n for n in range(scanned, len(params)) if params[n] in reached]
    found: list[Expr | None] = [None] * len(params)
    if not (wrt := [*carries, *xs, *captures]):
        return found

    inner = {
        n: Var("gradient", TensorType(results[n].shape, results[n].dtype)) for n in carries + ys
    }
    backward = vjp([results[n] for n in inner], [params[n] for n in wrt], list(inner.values()))
    gradients = dict(zip(wrt, backward, strict=True))
    sums = {
        n: Var("sum", TensorType(params[n].shape, compute_dtype(params[n].dtype))) for n in captures
    }
    totals = [total + as_dtype_of(gradients[n], total.dtype) for n, total in sums.items()]
    carried = [*(inner[n] for n in carries), *sums.values()]
    every = [*carried, *params[:scanned], *(inner[n] for n in ys), *params[scanned:]]

    saving = Subgraph(params, (*results, *params[:count]))
    saved = fields(scan(**call.operands(), **{**call.attrs, "body": saving}))[len(results) :]
    zeros = [broadcast_to(const(0, total.dtype), total.shape) for total in sums.values()]
    outputs = scan(
        Subgraph(every, [*(gradients[n] for n in carries), *totals, *(gradients[n] for n in xs)]),
        [*(seeds[n] for n in carries), *zeros],
        [*saved, *rules.xs, *(seeds[n] for n in ys)],
        rules.length,
        not rules.reverse,
        rules.captures,
        None if rules.gate is None else every.index(params[rules.gate]),
    )
    for n, gradient in zip([*carries, *captures, *xs], outputs, strict=True):
        found[n] = gradient
    return found


def _active(body: Subgraph, count: int, sources: Sequence[Expr]) -> set[Expr]:
    """The nodes through which a gradient can pass on its way to `sources` at some step."""
    users = users_of(body.order)
    for param, following in zip(body.params[:count], body.results, strict=False):
        users[following].append(param)
    pending, active = list(sources), set[Expr]()
    while pending:
        node = pending.pop()
        floats = any(is_float(each.dtype) for each in tensor_types(node.type))
        if floats and node not in active and not is_call(node, stop_gradient):
            active.add(node)
            pending += users[node]
    return active


def _reached(body: Subgraph, count: int, seeded: Sequence[int], active: set[Expr]) -> set[Expr]:
    """The `active` nodes that the gradients of the `seeded` results reach at some step."""
    following: dict[Expr, Expr] = dict(zip(body.params[:count], body.results, strict=False))
    pending, reached = [body.results[n] for n in seeded], set[Expr]()
    while pending:
        node = pending.pop()
        if node in active and node not in reached:
            reached.add(node)
            pending += [following[node]] if node in following else node.args
    return reached
