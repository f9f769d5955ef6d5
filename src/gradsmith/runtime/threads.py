"""The process's thread pool, and the host table through which compiled code reaches it."""

import ctypes
import math
import operator
import os
import threading
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from gradsmith.errors import InvalidValueError
from gradsmith.runtime.binary import build_text
from gradsmith.runtime.loader import load
from gradsmith.target import host_target

_MOST_THREADS = 1024
_WORKERS, _QUIT, _MUTEX, _CONDITION, _RUNS = 144, 152, 256, 384, 512  # see pool.ll
_PAUSES = {
    "x86_64": "call void @llvm.x86.sse2.pause()",
    "aarch64": "call void @llvm.aarch64.hint(i32 1)",
}


@cache
def _library() -> dict[str, int]:
    target, names = host_target(), ("parallel_for", "worker", "wake")
    text = files(__package__).joinpath("pool.ll").read_text()
    text = f'target triple = "{target.triple}"\n' + text.replace(
        "PAUSE", _PAUSES.get(target.architecture, "")
    )
    library = load(build_text(text, target), names)
    addresses = {name: library[name] for name in names}
    library.detach()  # never unloaded: workers may still be spinning when Python shuts down
    return addresses


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def available_cpus() -> int:
    """The CPUs that this process may use, by its affinity and its container's quota."""
    count = len(allowed_cpus())
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join(Path("/sys/fs/cgroup", n).read_text() for n in names).split()
            if int(quota) > 0:
                return max(1, min(count, math.ceil(int(quota) / int(period))))
        except (OSError, ValueError):
            continue
    return count


class Pool:
    """`workers - 1` native threads, and `host`, the table that names them to compiled code."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.retired = False
        self.host = (ctypes.c_void_p * 2)()
        self._threads: list[ctypes.c_void_p] = []
        if workers == 1:
            return
        libc = ctypes.CDLL(None)
        self._memory = ctypes.create_string_buffer(_RUNS + 128 * (workers + 1))
        self._base = base = -(-ctypes.addressof(self._memory) // 128) * 128
        ctypes.c_int64.from_address(base + _WORKERS).value = workers
        libc.pthread_mutex_init(ctypes.c_void_p(base + _MUTEX), None)
        libc.pthread_cond_init(ctypes.c_void_p(base + _CONDITION), None)
        self.host[:] = [base, _library()["parallel_for"]]
        routine = ctypes.c_void_p(_library()["worker"])
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._memory))  # outlives Python's shutdown
        for _ in range(workers - 1):
            thread = ctypes.c_void_p()
            # A thread that cannot start is no error: the others take its tiles.
            if libc.pthread_create(ctypes.byref(thread), None, routine, ctypes.c_void_p(base)) == 0:
                self._threads.append(thread)

    def retire(self) -> None:
        """End the threads. A call that still holds this pool finishes alone."""
        self.retired = True
        if self._threads:
            ctypes.c_int64.from_address(self._base + _QUIT).value = 1
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_library()["wake"])(self._base)
            while self._threads:
                ctypes.CDLL(None).pthread_join(self._threads.pop(), None)
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._memory))


_pool: Pool | None = None
_wanted: int | None = None
_sharers = 1
_lock = threading.Lock()


def current_pool() -> Pool:
    global _pool
    with _lock:
        if _pool is None:
            _pool = Pool(num_threads())
        return _pool


def num_threads() -> int:
    return _wanted or max(available_cpus() // _sharers, 1)


def share_cpus(processes: int) -> None:
    """By default, take only a fair part of the CPUs, which so many `processes` run on."""
    global _sharers
    _sharers = processes
    set_num_threads(_wanted)


def set_num_threads(count: Any) -> None:
    """Run compiled code on `count` threads, or with None on every CPU available.

    Results are the same, bit for bit, on any number.
    """
    global _pool, _wanted
    if count is not None and not (hasattr(count, "__index__") and 1 <= count <= _MOST_THREADS):
        raise InvalidValueError(f"the number of threads is 1 to {_MOST_THREADS}, not {count!r}")
    with _lock:
        _wanted = None if count is None else operator.index(count)
        if _pool is not None and _pool.workers != num_threads():
            _pool.retire()
            _pool = None


def _forget_threads() -> None:
    """Threads do not survive a fork, so the child starts its own when it needs them."""
    global _pool, _lock
    if _pool is not None:
        _pool.retired = True
    _pool, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_threads)
