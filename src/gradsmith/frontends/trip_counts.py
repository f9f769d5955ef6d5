"""A bound on the steps of a `while` loop, from the counters that its condition compares.

Memory is planned at the bound. A loop that would go past it fails its call, so a bound that is too
low gives no wrong answer.
"""

import math
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

from gradsmith.frontends.folding import Folder, Ratio
from gradsmith.ir import Call, Dim, Expr, Poly, rewrite
from gradsmith.ir.dims import dim_max, dim_min
from gradsmith.ir.graph import is_call
from gradsmith.ops import op

UNCOUNTED_STEPS = 1024  # for a loop whose end only the data tell
# For `<=`, for a condition that is tested after the step, and for a float counter's rounding.
_SPARE_STEPS = 2


class Carried(NamedTuple):
    """A variable of a loop: its value before the first step, and after each."""

    first: Expr
    following: Expr


def counted_steps(condition: Expr, carried: Mapping[Expr, Carried]) -> Dim | None:
    """The most steps for which `condition` can hold, if a counter in it says."""
    fixed = {var: each.first for var, each in carried.items() if _plain(each.following) is var}
    bounds = []
    for low, high in _orderings(condition):
        for side, limit, sign in ((low, high, 1), (high, low, -1)):
            counter, offset = base_and_offset(side)
            if counter not in carried:
                continue
            base, step = base_and_offset(carried[counter].following)
            start, end = _number(carried[counter].first), _number(rewrite(limit, replace=fixed))
            if base is counter and step * sign > 0 and start is not None and end is not None:
                bounds += _steps(start, offset, end, step)
    return dim_max(reduce(dim_min, bounds) + _SPARE_STEPS, 1) if bounds else None


def _steps(start: Any, offset: float, end: Any, step: float) -> list[Dim]:
    if not any(isinstance(each, float) for each in (start, offset, end, step)):
        return [(end - start - offset) // step]
    if isinstance(start, Poly) or isinstance(end, Poly):
        return []
    steps = (end - start - offset) / step
    return [math.floor(steps)] if math.isfinite(steps) else []


def _plain(x: Expr) -> Expr:
    """The one element of `x`, before it was reshaped or converted."""
    while isinstance(x, Call) and x.op in (op.reshape, op.squeeze, op.astype, op.stop_gradient):
        x = x.args[0]
    return x


def _orderings(condition: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Pairs that are in rising order wherever `condition` holds."""
    match _plain(condition):
        case Call(op.logical_and, parts):
            for part in parts:
                yield from _orderings(part)
        case Call(op.less | op.less_equal, [low, high]):
            yield low, high
        case Call(op.greater | op.greater_equal, [high, low]):
            yield low, high


def base_and_offset(x: Expr) -> tuple[Expr, Any]:
    """`x` as a node plus a number."""
    x = _plain(x)
    if is_call(x, op.add) or is_call(x, op.subtract):
        sign = 1 if x.op is op.add else -1
        for base, amount in (x.args, x.args[::-1])[: 1 + (sign > 0)]:
            if isinstance(number := _number(amount), int | float):
                base, offset = base_and_offset(base)
                return base, offset + sign * number
    return x, 0


def _number(x: Expr) -> Any:
    """The number or the dimension that `x` is known to hold, or None."""
    value = Folder().value(x) if x.tensor_type.size == 1 else None
    return None if value is None or isinstance(value.item(), Ratio) else value.item()
