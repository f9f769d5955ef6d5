"""Prefetching the rows that a loop will gather from a large table, which no processor foresees."""

from collections.abc import Iterator, Sequence

from gradsmith.backends.cpu.gemm.prefetch import LINE_BYTES
from gradsmith.ir.dims import Counter, dim_min, product, split_linear, variables_of
from gradsmith.ir.dtypes import itemsize
from gradsmith.loops.nests import nest
from gradsmith.loops.scalars import Apply, Computed, Const, Load, Rewriter, Scalar, loads_of
from gradsmith.loops.statements import Pointer, Prefetch, Statement
from gradsmith.lower.kernel import KernelContext
from gradsmith.lower.nests.nest import Nest

ROWS_AHEAD = 16  # short rows that are dealt with in the time of one fetch from memory
BYTES_AHEAD = 256  # of a row; the processor follows a longer one by itself
_MOST_ROWS = 64  # asked for at once; more would only wait for one another
_NARROWEST = 32  # bytes of a row, below which the loop's own loads overlap well enough


def fetch_ahead(nests: Sequence[Nest], row: Counter, context: KernelContext) -> list[Statement]:
    """Ask for what a later `row` of `nests` will gather."""
    written = {each.place.buffer for each in nests}
    found: dict[object, list[Statement]] = {}
    for each in nests:
        counters = [*(axis.counter for axis in each.axes), *each.terms]
        for load, position, width in _gathers(each.value, context):
            inner = [counter for counter in counters if counter in position.leaves]
            turns = context.hints.size(product(counter.extent for counter in inner))
            is_ready = written.isdisjoint(x.buffer for x in loads_of(position.value))
            if row not in position.leaves or not is_ready or not 0 < turns <= _MOST_ROWS:
                continue
            later = dim_min(row.dim + max(ROWS_AHEAD // turns, 1), row.extent - 1)
            start = Rewriter({row: later}).index(position.dim * width)
            size = itemsize(load.buffer.dtype)
            lines = range(0, min(width, BYTES_AHEAD // size), LINE_BYTES // size)
            hints = [Prefetch(Pointer(load.buffer, start + n)) for n in lines]
            found.setdefault((load.buffer, position), nest(inner, hints))
    return [statement for body in found.values() for statement in body]


def _gathers(root: Scalar, context: KernelContext) -> Iterator[tuple[Load, Computed, int]]:
    """The loads of rows of a table that outgrows L2, each with its row and the row's width."""
    pending, seen = [root], {root}
    for node in pending:
        if isinstance(node, Apply) and node.op != "guarded":  # whose indices may not exist
            pending += [x for x in dict.fromkeys(node.children) if x not in seen]
            seen.update(node.children)
        elif isinstance(node, Load):
            match [atom for atom in variables_of(node.index) if isinstance(atom, Computed)]:
                case [position] if parts := split_linear(node.index, position):
                    width = parts[0] if isinstance(parts[0], int) else 0
                    size = width * itemsize(node.buffer.dtype)
                    if size >= _NARROWEST and size * _limit(position) > context.target.l2_bytes:
                        yield node, position, width


def _limit(position: Computed) -> int:
    """The number that `gather` clamps a position to, or 0 if that is not a fixed one."""
    inner = position.value.children[0] if position.value.children else None
    if isinstance(inner, Apply) and inner.op == "min" and isinstance(inner.children[1], Const):
        return int(inner.children[1].value)
    return 0
