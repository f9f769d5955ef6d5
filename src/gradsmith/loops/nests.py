"""Building loops. A body is given as a function from the loop's index to statements."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from gradsmith.ir.dims import Counter, Dim, ceil_divide, provably_at_most
from gradsmith.ir.dtypes import limits
from gradsmith.loops.scalars import (
    FALSE,
    TRUE,
    Apply,
    Local,
    Scalar,
    apply,
    lane_counter,
    nonnegative,
    number,
)
from gradsmith.loops.statements import Body, For, If, Lanes, Let, Statement

BodyAt: TypeAlias = Callable[[Dim], Body]


def loop(name: str, extent: Dim, body: BodyAt, start: Dim = 0) -> list[Statement]:
    """`body` for each index from `start` up to `extent`."""
    if provably_at_most(extent, start):
        return []
    if extent - start == 1:
        return list(body(start))
    counter = Counter(name, extent)
    return [For(counter, start, extent, body(counter.dim))]


def nest(counters: Sequence[Counter], body: Body) -> list[Statement]:
    """`body` inside a loop over the whole range of each counter, the first outermost."""
    for counter in reversed(counters):
        body = [For(counter, 0, counter.extent, body)]
    return list(body)


def when(condition: Scalar, body: Body, otherwise: Body = ()) -> list[Statement]:
    if condition is TRUE or condition is FALSE:
        return list(body if condition is TRUE else otherwise)
    return [If(condition, body, otherwise)] if body or otherwise else []


def bind(statements: list[Statement], name: str, value: Dim, below: Dim) -> Dim:
    """Name `value`, which lies in `[0, below)`, so that indices built on it stay small."""
    if isinstance(value, int):
        return value
    counter = Counter(name, below)
    statements.append(Let(counter, value))
    return counter.dim


def in_lanes(lanes: int, body: BodyAt, active: Dim | None = None) -> list[Statement]:
    """`body` for one vector, of which only the first `active` lanes count."""
    if lanes == 1:
        return list(body(0))
    lane = lane_counter(lanes)
    return [Lanes(lane, lanes if active is None else active, body(lane.dim))]


def vector_loop(
    name: str, extent: Dim, lanes: int, body: BodyAt, start: Dim = 0
) -> list[Statement]:
    """`body` for each index below `extent`, `lanes` at a time, with a masked tail.

    `start` counts whole vectors.
    """
    whole, rest = extent // lanes, extent % lanes
    statements = loop(
        name, whole, lambda step: in_lanes(lanes, lambda lane: body(step * lanes + lane)), start
    )
    if rest != 0:
        tail = in_lanes(lanes, lambda lane: body(whole * lanes + lane), rest)
        statements += when(nonnegative(rest - 1), tail)
    return statements


def padded_loop(name: str, extent: Dim, lanes: int, body: BodyAt) -> list[Statement]:
    """`vector_loop` for buffers with room up to a whole vector, so that no tail is needed."""
    return vector_loop(name, ceil_divide(extent, lanes) * lanes, lanes, body)


def identity(reducer: str, dtype: str) -> Scalar:
    """The value that `reducer` leaves any other unchanged by."""
    low, high = limits(dtype)
    return number({"add": 0, "mul": 1, "max": low, "min": high}[reducer], dtype)


def combine(reducer: str, total: Scalar, term: Scalar) -> Scalar:
    """`total` with one more term. A sum of products takes each product fused."""
    is_product = isinstance(term, Apply) and term.op == "mul" and term.dtype.startswith("float")
    if reducer == "add" and is_product:
        return apply("fma", *term.args, total)
    return apply(reducer, total, term)


def across_lanes(reducer: str, local: Local) -> Scalar:
    """The lanes of `local` combined into one value, in a fixed order."""
    return local if local.lanes == 1 else Apply(f"across_{reducer}", local.dtype, (local,))
