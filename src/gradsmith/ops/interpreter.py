"""Evaluating graphs with NumPy. It checks the compiler and folds constants; no step runs on it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Array, Call, Constant, Expr, Tuple, TupleItem, TupleType, Type, postorder
from gradsmith.ir.counts import defined_by, in_order_of_need
from gradsmith.ir.dims import Atom, Dim, substitute
from gradsmith.ir.dtypes import HALVES, numpy_dtype
from gradsmith.ir.origin import located
from gradsmith.ops.composite import expand
from gradsmith.ops.control import Scan, scan
from gradsmith.ops.primitive import rules_of
from gradsmith.ops.primitives.counts import DefineCount, defined_twice


def evaluate(
    root: Expr, values: Mapping[Any, Any] | None = None, sizes: Mapping[Atom, Dim] | None = None
) -> Any:
    """The value of `root`, an array or nested tuples, given its variables and dimensions."""
    known: dict[Expr, Any] = dict(values or {})
    root, sizes = expand(root), dict(sizes or {})
    order = postorder([root], stop=known)
    if any(map(defined_by, order)):
        order = in_order_of_need([root], known=sizes, stop=known)
    for node in order:
        args = [known[arg] for arg in node.args]
        if isinstance(node, Constant):
            known[node] = node.data
        elif isinstance(node, Tuple):
            known[node] = tuple(args)
        elif isinstance(node, TupleItem):
            known[node] = args[0][node.index]
        elif isinstance(node, Call):
            with located(node.origin), np.errstate(all="ignore"):
                known[node] = _call(node, args, sizes)
                if (name := defined_by(node)) is not None:
                    value = int(known[node])
                    if sizes.setdefault(DefineCount.of(node).count, value) != value:
                        raise InvalidValueError(defined_twice(name))
        else:
            raise InvalidValueError(f"{node!r} has no value")
    return known[root]


def _call(call: Call, args: list[Array], sizes: Mapping[Atom, Dim]) -> Any:
    for requirement in rules_of(call).requirements():
        if substitute(requirement.margin, sizes) < 0:
            values = [substitute(value, sizes) for value in requirement.values]
            raise ShapeError(requirement.explain(values))
    if call.op is scan:
        return _scan(call, args, sizes)
    wide = [arg.astype(np.float32) if arg.dtype.name in HALVES else arg for arg in args]
    return _stored(rules_of(call, call.attrs.substitute(sizes)).reference(*wide), call.type, sizes)


def _scan(call: Call, args: list[Array], sizes: Mapping[Atom, Dim]) -> tuple[Array, ...]:
    rules = Scan.of(call)
    body, count, scanned = rules.body, len(rules.carry), len(rules.carry) + len(rules.xs)
    carry, steps = args[:count], range(int(substitute(rules.length, sizes)))
    ys = [
        np.zeros([int(substitute(dim, sizes)) for dim in y.shape], numpy_dtype(y.dtype))
        for y in list(call)[count:]
    ]
    for step in reversed(steps) if rules.reverse else steps:
        given = [*carry, *(x[step, ...] for x in args[count:scanned]), *args[scanned:]]
        if rules.gate is None or given[rules.gate]:
            values = dict(zip(body.params, given, strict=True))
            results = evaluate(Tuple(body.results), values, sizes)
            carry = results[:count]
            for stack, y in zip(ys, results[count:], strict=True):
                stack[step] = y
        elif rules.gate < count:
            break
    return (*carry, *ys)


def _stored(value: Any, type_: Type, sizes: Mapping[Atom, Dim]) -> Any:
    if isinstance(type_, TupleType):
        return tuple(_stored(*pair, sizes) for pair in zip(value, type_.fields, strict=True))
    array = np.asarray(value).astype(numpy_dtype(type_.dtype), copy=False)
    assert array.shape == tuple(substitute(dim, sizes) for dim in type_.shape), (array.shape, type_)
    return array
