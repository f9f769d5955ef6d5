"""Putting counts, and the conditions on them, in the order in which a call must find them out."""

from collections.abc import Iterator
from itertools import filterfalse

from gradsmith.errors import InvalidValueError
from gradsmith.ir import Call, Dim, Expr, Tuple, located, postorder
from gradsmith.ir.counts import counts_in, defined_by, definitions, in_order_of_need
from gradsmith.ir.dims import counts_of, provably_nonnegative
from gradsmith.ir.dims.bounds import upper_bound
from gradsmith.ir.graph import Graph, flatten, is_call, unflatten
from gradsmith.ir.routine import Routine
from gradsmith.ir.subgraph import nested_nodes
from gradsmith.ops import op
from gradsmith.ops.collectives import COLLECTIVES
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.primitive import requirements_of
from gradsmith.ops.primitives.counts import (
    DefineCount,
    as_check,
    check_size,
    define_count,
    defined_twice,
)
from gradsmith.ops.primitives.domains import check_domain


def order_counts(routine: Routine) -> Routine:
    """List among the checks each count and each test of one, ahead of all work that relies on it.

    A test stands where the first op that needs it does, so a branch that guards the op goes first.
    """
    if not any(is_call(x, define_count) for x in routine.checks):
        return routine
    # Those that `expand` noted are tested last, unless an op that is still here asks sooner.
    noted = [x for x in routine.checks if is_call(x, define_count) or is_call(x, check_size)]
    tests: dict[Dim, Expr] = {x.attrs.margin: x for x in noted if is_call(x, check_size)}

    def tests_before(node: Expr) -> Iterator[Expr]:
        for call in nested_nodes([node]):
            for each in requirements_of(call):
                if counts_of([each.margin]) and not provably_nonnegative(each.margin):
                    if each.margin not in tests:
                        with located(call.origin):
                            tests[each.margin] = as_check(each)
                    yield tests[each.margin]

    own = list(filterfalse(set(noted).__contains__, routine.checks))
    roots = [*own, *routine.values.args, *noted]
    first, checks = definitions(postorder(roots)), []
    for node in in_order_of_need(roots, tests_before):
        if (name := defined_by(node)) is not None and first[name] is not node:
            with located(node.origin):
                if _bound_of(node) != _bound_of(first[name]):
                    raise InvalidValueError(defined_twice(name))
                differs = op.not_equal(node, first[name]).astype("int64")
                checks.append(check_domain(differs, defined_twice(name)))
        elif name is not None or kind_of(node) is Kind.CHECK:
            checks.append(node)
    if any(isinstance(node, Call) and node.op in COLLECTIVES for node in postorder(own)):
        # The ranks' vote follows every exchange, and some of those wait for the counts.
        checks.sort(key=lambda x: not (is_call(x, define_count) or is_call(x, check_size)))
    return routine._replace(checks=tuple(dict.fromkeys([*checks, *own])))


def _bound_of(definition: Expr) -> Dim:
    assert isinstance(definition, Call)
    return DefineCount.of(definition).bound


def pad_results(routine: Routine) -> Routine:
    """`routine`, giving its results at their bounds and then the true sizes of all their axes."""
    params, result = routine.graph
    leaves = flatten(result)
    sizes = [op.dim_value(size) for x in leaves for size in x.shape]
    padded = unflatten(result.type, map(padded_to_bounds, leaves))
    return routine._replace(graph=Graph(params, Tuple([padded, op.stack(sizes)])))


def padded_to_bounds(x: Expr, spare: int = 0) -> Expr:
    """`x` with zeros up to the bound, and `spare` more, on each axis that depends on data."""
    if not counts_in(x.type):
        return x
    shape = [upper_bound(size) + spare if counts_of([size]) else size for size in x.shape]
    return op.unslice(x, [0] * x.ndim, shape, [1] * x.ndim)
