from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from gradsmith.ir.dims import Symbol, substitute
from gradsmith.loops.scalars import Buffer
from gradsmith.lower.memory.arena import Lifetime, plan_arena

N, M = Symbol("n"), Symbol("m")
SIZES = [0, 64, 4096, N.dim, 100 * M.dim, N.dim * M.dim, N.dim * N.dim + 7]


def placed(lifetimes, sizes):
    """The range of each buffer, and the size of the arena."""
    allotments, highest = plan_arena(lifetimes)
    ranges = []
    for _, nbytes, below in allotments:
        start = max((ranges[index].stop for index in below), default=0)
        ranges.append(range(start, start + substitute(nbytes, sizes)))
    total = max((ranges[index].stop for index in highest), default=0)
    return {each.buffer: span for each, span in zip(allotments, ranges, strict=True)}, total


@settings(deadline=None, derandomize=True, database=None, max_examples=200)
@given(
    st.lists(st.tuples(st.sampled_from(SIZES), st.integers(0, 12), st.integers(0, 5)), max_size=20),
    st.integers(0, 10_000),
    st.integers(0, 10_000),
)
def test_live_buffers_never_overlap_at_any_size(entries, n, m):
    lifetimes = [
        Lifetime(Buffer(f"t{number}", "uint8"), nbytes, first, first + length)
        for number, (nbytes, first, length) in enumerate(entries)
    ]
    ranges, total = placed(lifetimes, {N: n, M: m})
    assert all(ranges[each.buffer].stop <= total for each in lifetimes)
    for a, b in combinations(lifetimes, 2):
        if a.first <= b.last and b.first <= a.last:
            low, high = ranges[a.buffer], ranges[b.buffer]
            assert low.stop <= high.start or high.stop <= low.start


def test_a_chain_needs_two_buffers():
    chain = [Lifetime(Buffer(f"t{n}", "uint8"), N.dim, n, n + 1) for n in range(10)]
    assert placed(chain, {N: 1000})[1] == 2000
