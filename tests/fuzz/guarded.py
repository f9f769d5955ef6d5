"""Calling compiled code on memory where a stray access crashes and a stale read shows."""

import ctypes
import mmap
import os

import numpy as np

from gradsmith.codegen.abi import host_table
from gradsmith.codegen.objects import emit_object
from gradsmith.driver.pipeline import lower, module_text
from gradsmith.hosts import system
from gradsmith.ir.dims import substitute
from gradsmith.ir.dtypes import numpy_dtype
from gradsmith.lower.plan import Skipped
from gradsmith.runtime.loader import load
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.threads.pool import current_pool

GUARD = 16 * mmap.PAGESIZE
_libc = None if os.name == "nt" else ctypes.CDLL(None)


def _forbid(address, nbytes):
    span = ctypes.c_void_p(address), ctypes.c_size_t(nbytes)
    if os.name == "nt":
        no_access, before = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(*span, no_access, ctypes.byref(before))
    else:
        assert _libc.mprotect(*span, 0) == 0


def fenced(nbytes, poison, at_end):
    """Bytes that touch an unreadable page, after them or else before them."""
    room = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = system.map_pages(room + 2 * GUARD)
    block = np.frombuffer(pages, np.uint8)
    block[GUARD : GUARD + room] = poison
    for start in (0, GUARD + room):
        _forbid(block.ctypes.data + start, GUARD)
    return np.ndarray(nbytes, np.uint8, pages, GUARD + (room - nbytes) * at_end)


def concrete(shape, sizes):
    return tuple(int(substitute(size, sizes)) for size in shape)


class Guarded:
    """`routine` compiled. Unlike `Program`, it passes even small arrays where they lie."""

    def __init__(self, routine, options):
        self.routine = routine
        plan, target = lower(routine, options), options.target
        self.failures = [None, *plan.failures]
        code = emit_object(str(module_text(plan, target)), target)
        self.library = load(code, ("entry", "scratch_size"))

    def _call(self, name, *addresses):
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * len(addresses))
        return signature(self.library[name])(*addresses)

    def __call__(self, values, sizes, poison, at_end):
        """The results (None if a check failed), every slot, and whether an update was skipped."""
        routine, pool = self.routine, current_pool()

        def tensor(x):
            shape, dtype = np.maximum(concrete(x.shape, sizes), 0).astype(int), numpy_dtype(x.dtype)
            block = fenced(int(np.prod(shape)) * dtype.itemsize, poison, at_end)
            return np.ndarray(shape, dtype, block)

        memory = Memory(routine.layout)
        memory.state, memory.frozen = (
            fenced(-(-block.nbytes // 64) * 64, poison, at_end)
            for block in (memory.state, memory.frozen)
        )
        for var, name in routine.reads.items():
            memory.view(name)[...] = values[var]
        arguments = [tensor(var) for var in routine.arguments]
        for array, var in zip(arguments, routine.arguments, strict=True):
            array[...] = values[var]
        results = [tensor(x) for x in routine.graph.result.args]
        addresses = [array.ctypes.data for array in arguments + results]
        words = np.array([pool.workers, *map(sizes.get, routine.symbols), *addresses], np.int64)
        # Sizes that the entry will refuse can make a negative figure.
        scratch = fenced(max(self._call("scratch_size", words.ctypes.data), 0), poison, at_end)
        blocks = [block.ctypes.data for block in (memory.state, memory.frozen, scratch, words)]
        host = host_table(**pool.slots)
        failure = self.failures[self._call("entry", *blocks, ctypes.addressof(host))]
        for array, var in zip(arguments, routine.arguments, strict=True):
            assert array.tobytes() == values[var].tobytes(), f"{var.name_hint} was overwritten"
        slots = {name: memory.view(name) for name in routine.layout.slots}
        skipped = isinstance(failure, Skipped)
        return results if failure is None or skipped else None, slots, skipped
