"""The memory that compiled code runs in: state, frozen weights and the scratch arena."""

import copy
from contextlib import suppress

import numpy as np

from gradsmith.errors import OutOfMemoryError
from gradsmith.hosts import system
from gradsmith.ir import Array
from gradsmith.ir.dtypes import numpy_dtype
from gradsmith.ir.routine import StateLayout
from gradsmith.lower.memory.state import strides_of
from gradsmith.runtime.platform.locks import Lock
from gradsmith.runtime.platform.resources import machine_bytes

_HUGE_PAGE = 2 << 20


def allocate(nbytes: int, purpose: str, besides: int = 0) -> Array:
    """Zeroed, page-aligned bytes, which go back to the system when they are dropped."""
    needed = nbytes + besides
    if needed < _HUGE_PAGE or needed <= machine_bytes():
        with suppress(OSError, OverflowError):
            return _pages(nbytes)
    raise OutOfMemoryError(
        f"{purpose} needs {needed:,} bytes, and this machine has {machine_bytes():,}",
        hint="use a smaller batch, or give the trainer a memory_limit",
    )


def _pages(nbytes: int) -> Array:
    slack = _HUGE_PAGE if nbytes >= _HUGE_PAGE else 1
    pages = system.map_pages(nbytes + slack)
    block = np.frombuffer(pages, np.uint8)
    start = -block.ctypes.data % slack
    if slack > 1:
        system.prefer_huge_pages(pages, start, nbytes // slack * slack)
    return block[start : start + nbytes]


class Memory:
    """One owner's memory. Every call that uses it holds `lock`."""

    def __init__(self, layout: StateLayout | None = None) -> None:
        self.layout = layout or StateLayout()
        self.state = allocate(self.layout.state_bytes, "the state", self.layout.frozen_bytes)
        self.frozen = allocate(self.layout.frozen_bytes, "the frozen weights")
        self.scratch = allocate(0, "the step")
        self.lock = Lock()

    def view(self, name: str) -> Array:
        """The slot itself, in its logical shape."""
        placed = self.layout.slots[name]
        dtype, block = numpy_dtype(placed.type.dtype), self.frozen if placed.frozen else self.state
        shape = tuple(map(int, placed.type.shape))
        strides = tuple(stride * dtype.itemsize for stride in strides_of(placed))
        return np.ndarray(shape, dtype, block, placed.offset or 0, strides)

    def reserve(self, nbytes: int) -> None:
        """Grow the arena to `nbytes`. It holds nothing between calls, so nothing is copied."""
        if nbytes > self.scratch.nbytes:
            self.scratch = allocate(nbytes, "the step", self.state.nbytes + self.frozen.nbytes)

    def rehearsal(self) -> "Memory":
        """This memory with a copy of the state, for a call that must change nothing."""
        other = copy.copy(self)
        other.state = allocate(self.state.nbytes, "a copy of the state")
        other.state[:] = self.state
        return other
