"""The layouts that compiled code shares with its callers, in Python and in C."""

from __future__ import annotations

import ctypes

# The host table is an array of pointers through which compiled code calls out of itself. The first
# is passed to each of the others, which are functions:
#
#     parallel_for(pool, task, job, tiles)   may be null, and then the caller runs the tiles itself
#     mark(pool)                             a profiled step calls it between kernels
#     all_reduce(pool, request, source, result, count, group, type, reduction)
#     all_gather(pool, request, source, result, count, group, type, counts, starts)
#     reduce_scatter(the same, own_counts, own_starts)
#     wait(pool, request)
THREAD_SLOTS = ("pool", "parallel_for")
COLLECTIVE_SLOTS = ("all_reduce", "all_gather", "reduce_scatter", "wait")
HOST_SLOTS = (*THREAD_SLOTS, "mark", *COLLECTIVE_SLOTS)

# The words of an exported library's `model_context`. Its end serves as the host table.
CONTEXT_FIELDS = (
    "state", "state_bytes", "frozen", "frozen_bytes", "scratch", "scratch_bytes", "workers",
    *THREAD_SLOTS,
)  # fmt: skip
MOST_WORKERS = 1024  # beyond any machine's cores, and low enough that sizes times it stay small

POOL_ALIGNMENT = 128  # two cache lines, which processors often fetch as a pair
# The system's functions that the pool calls:
#
#     lock(mutex), unlock(mutex), broadcast(condition), yield()
#     wait(condition, mutex, milliseconds, flags)   POSIX's has no use for the last two
POOL_FUNCTIONS = ("lock", "unlock", "wait", "broadcast", "yield")
# Byte offsets in the thread pool. Words that threads contend for lie on separate cache lines.
POOL_OFFSETS = {
    # At 0 is the state: the job's number << 32 | open << 31 | the workers inside.
    "busy": 64,  # a caller owns the pool
    "task": 128,
    "job": 136,
    "workers": 144,
    "quit": 152,
    "sleepers": 192,
    "started": 200,  # counts the workers, which take their numbers from it
    # Pointers, because the system's functions may lie out of a direct call's range.
    **{name: 208 + 8 * number for number, name in enumerate(POOL_FUNCTIONS)},
    "mutex": 256,
    "condition": 384,
    "runs": 512,  # for each worker, POOL_ALIGNMENT apart: its next tile, then the end of its run
}


def host_table(**slots: int | None) -> ctypes.Array[ctypes.c_void_p]:
    """A table with the given addresses, and null in the other slots."""
    table = (ctypes.c_void_p * len(HOST_SLOTS))()
    for name, address in slots.items():
        table[HOST_SLOTS.index(name)] = address
    return table
