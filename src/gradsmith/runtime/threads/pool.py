"""The process's thread pool, and how many threads it has."""

import ctypes
import operator
import os
import re
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any

from gradsmith.codegen.abi import MOST_WORKERS, POOL_ALIGNMENT, POOL_OFFSETS
from gradsmith.driver.binary import build_text
from gradsmith.errors import InvalidValueError
from gradsmith.hosts import system
from gradsmith.runtime.loader import Library, load
from gradsmith.runtime.platform.locks import Lock
from gradsmith.runtime.platform.resources import available_cpus
from gradsmith.target import Target, host_target

_SPINS = 20_000  # before a worker sleeps: enough to bridge the gap from one step to the next
_SPINS_PER_YIELD = 256  # a power of two; a yield is a system call, so most turns only pause
_PAUSES = {
    "x86_64": "call void @llvm.x86.sse2.pause()",
    "aarch64": "call void @llvm.aarch64.hint(i32 1)",
}


def pool_text(target: Target) -> str:
    text = Template(files(__package__).joinpath("pool.ll").read_text())
    pause = _PAUSES.get(target.architecture, "")
    numbers = {"run": POOL_ALIGNMENT, "spins": _SPINS, "yield_mask": _SPINS_PER_YIELD - 1}
    return text.substitute(POOL_OFFSETS | numbers, triple=target.triple, pause=pause)


@cache
def _library() -> Library:
    target, names = host_target(), ("parallel_for", "worker", "wake")
    library = load(build_text(pool_text(target), target), names)
    library.detach()  # never unloaded: workers may still be spinning when Python shuts down
    return library


class Pool:
    """`workers - 1` native threads, and the host table's `slots` that lead to them."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.retired = False
        self.slots: dict[str, int] = {}
        self._threads: list[int] = []
        if workers == 1:
            return
        nbytes = POOL_OFFSETS["runs"] + POOL_ALIGNMENT * workers
        self._memory = ctypes.create_string_buffer(nbytes + POOL_ALIGNMENT)
        self._base = base = -(-ctypes.addressof(self._memory) // POOL_ALIGNMENT) * POOL_ALIGNMENT
        self._field("workers").value = workers
        for name, address in system.pool_functions().items():
            self._field(name).value = address
        system.initialize_monitor(base + POOL_OFFSETS["mutex"], base + POOL_OFFSETS["condition"])
        self.slots = {"pool": base, "parallel_for": _library()["parallel_for"]}
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._memory))  # outlives Python's shutdown
        for _ in range(workers - 1):
            # A thread that cannot start is no error: the others take its tiles.
            if thread := system.start_thread(_library()["worker"], base):
                self._threads.append(thread)

    def _field(self, name: str) -> ctypes.c_void_p:
        return ctypes.c_void_p.from_address(self._base + POOL_OFFSETS[name])

    def retire(self) -> None:
        """End the threads. A call that still holds this pool finishes alone."""
        self.retired = True
        if self._threads:
            self._field("quit").value = 1
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_library()["wake"])(self._base)
            while self._threads:
                system.join_thread(self._threads.pop())
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._memory))


_pool: Pool | None = None
_wanted: int | None = None
_sharers = 1
_lock = Lock()


def current_pool() -> Pool:
    global _pool
    with _lock:
        if _pool is None:
            _pool = Pool(num_threads())
        return _pool


def requested_threads() -> int | None:
    """The number that the user chose, by `set_num_threads` or else by OMP_NUM_THREADS."""
    # OpenMP takes a list, outermost level first, and ignores a value that it cannot read.
    given = re.fullmatch(r"\s*\+?([0-9]{1,9})\s*(,.*)?", os.environ.get("OMP_NUM_THREADS", ""))
    return _wanted or (min(int(given[1]), MOST_WORKERS) if given else 0) or None


def num_threads() -> int:
    return requested_threads() or max(available_cpus() // _sharers, 1)


def share_cpus(processes: int) -> None:
    """By default, take only a fair part of the CPUs, which so many `processes` run on."""
    global _sharers
    _sharers = processes
    set_num_threads(_wanted)


def set_num_threads(count: Any) -> None:
    """Run compiled code on `count` threads.

    None means as many as OMP_NUM_THREADS says, or else one for every fast core available.
    Results are the same, bit for bit, on any number.
    """
    global _pool, _wanted
    if count is not None and not (hasattr(count, "__index__") and 1 <= count <= MOST_WORKERS):
        raise InvalidValueError(f"the number of threads is 1 to {MOST_WORKERS}, not {count!r}")
    with _lock:
        _wanted = None if count is None else operator.index(count)
        if _pool is not None and _pool.workers != num_threads():
            _pool.retire()
            _pool = None


def _forget_threads() -> None:
    """Threads do not survive a fork, so the child starts its own when it needs them."""
    global _pool
    if _pool is not None:
        _pool.retired = True
    _pool = None


system.at_fork(after_in_child=_forget_threads)
