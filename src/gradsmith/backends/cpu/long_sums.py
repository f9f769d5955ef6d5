"""Sums in registers that stay accurate at any length.

A float that takes a million terms one by one ends too coarse for them. So terms are added in short
runs, and each run is added to a total, leaving its rounding error for the next (Kahan, 1965).
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from gradsmith.ir import Dim
from gradsmith.ir.dims import Counter, ceil_divide, dim_min, provably_at_most
from gradsmith.loops.scalars import Local, apply, number, select
from gradsmith.loops.statements import Assign, For, Statement

_RUN = 256  # terms for each lane: their error stays near 1e-6, and carrying costs under 1%


def is_long(turns: Dim) -> bool:
    return not provably_at_most(turns, _RUN)


def in_runs(body: Sequence[Statement], sums: Sequence[Local], terms: Dim) -> list[Statement]:
    """`body` with `sums` carried after each run of its loops, a turn of which adds `terms`."""
    carry = [statement for local in sums for statement in _carry(local)]
    length = max(_RUN // max(terms, 1), 1) if isinstance(terms, int) else 1

    def divided(loop: For) -> For:
        run = Counter(f"{loop.counter!r}_run", ceil_divide(loop.stop - loop.start, length))
        first = loop.start + run.dim * length
        inner = replace(loop, start=first, stop=dim_min(first + length, loop.stop))
        return For(run, 0, run.extent, [inner, *carry])

    return [divided(each) if sums and isinstance(each, For) else each for each in body]


def with_totals(body: Sequence[Statement], sums: Sequence[Local]) -> list[Statement]:
    """`body`, which is `in_runs`, and after which each of `sums` is whole."""
    before = [Assign(_total(local), number(0, local.dtype)) for local in sums]
    return [*before, *body, *(Assign(local, _total(local) + local) for local in sums)]


def _total(local: Local) -> Local:
    return Local(f"{local.name}_total", local.dtype, local.lanes)


def _carry(local: Local) -> list[Statement]:
    total, new = _total(local), Local(f"{local.name}_new", local.dtype, local.lanes)
    error = select(apply("abs", new) < math.inf, local - (new - total), 0)
    return [Assign(new, total + local), Assign(local, error), Assign(total, new)]
