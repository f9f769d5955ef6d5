"""Linux and macOS. `hosts.System` says what each function does."""

import ctypes
import mmap
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from gradsmith.hosts.cores import Core

_IS_MAC = sys.platform == "darwin"
_MADV_PAGEOUT = 21  # Linux 5.4, which the mmap module does not name
_DEVICES = Path("/sys/devices")
# Of the fastest core's. ARM's little cores are below it, and its middle ones above.
_SLOW_CAPACITY = 0.6
_POOL_FUNCTIONS = {
    "lock": "pthread_mutex_lock",
    "unlock": "pthread_mutex_unlock",
    "wait": "pthread_cond_wait",
    "broadcast": "pthread_cond_broadcast",
    "yield": "sched_yield",
}


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


# Processors


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cores() -> list[Core]:
    return _mac_cores() if _IS_MAC else _linux_cores()


def l2_bytes() -> int | None:
    if _IS_MAC:
        return _sysctl_number("hw.perflevel0.l2cachesize") or _sysctl_number("hw.l2cachesize")
    found = re.fullmatch(r"(\d+)K", _sysfs("system/cpu/cpu0/cache/index2/size"))
    return int(found[1]) << 10 if found else None


def _linux_cores() -> list[Core]:
    capacities: dict[frozenset[int], int] = {}
    for cpu in sorted(_cpu_list("system/cpu/online")):
        folder = f"system/cpu/cpu{cpu}"
        siblings = _cpu_list(f"{folder}/topology/thread_siblings_list") | {cpu}
        if siblings not in capacities:
            capacities[siblings] = int(_sysfs(f"{folder}/cpu_capacity") or 0)
    least = _SLOW_CAPACITY * max(capacities.values(), default=0)
    atoms = _cpu_list("cpu_atom/cpus")  # Intel's efficiency cores
    return [Core(cpus, cpus <= atoms or size < least) for cpus, size in capacities.items()]


def _sysfs(name: str) -> str:
    try:
        return (_DEVICES / name).read_text().strip()
    except OSError:
        return ""


def _cpu_list(name: str) -> frozenset[int]:
    """The CPUs in a file that reads like 0-3,8."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", _sysfs(name))
    return frozenset(n for low, high in ranges for n in range(int(low), int(high or low) + 1))


def _mac_cores() -> list[Core]:
    """macOS binds no thread to a CPU, so their numbers need only be distinct."""
    levels = [f"hw.perflevel{level}" for level in range(_sysctl_number("hw.nperflevels") or 0)]
    found, first = [], 0
    for level in levels or ["hw"]:
        physical, logical = (
            _sysctl_number(f"{level}.{n}cpu") or 0 for n in ("physical", "logical")
        )
        is_slow = _sysctl(f"{level}.name").startswith(b"Efficiency")
        for core in range(physical):
            found.append(Core(frozenset(range(first + core, first + logical, physical)), is_slow))
        first += logical
    return found


def _sysctl(name: str) -> bytes:
    value = ctypes.create_string_buffer(64)
    size, nothing = ctypes.c_size_t(len(value)), ctypes.c_size_t(0)
    failed = _libc().sysctlbyname(name.encode(), value, ctypes.byref(size), None, nothing)
    return b"" if failed else value.raw[: size.value]


def _sysctl_number(name: str) -> int | None:
    return int.from_bytes(_sysctl(name), sys.byteorder) or None


# Threads


def pool_functions() -> dict[str, int]:
    return {
        role: ctypes.cast(_libc()[name], ctypes.c_void_p).value or 0
        for role, name in _POOL_FUNCTIONS.items()
    }


def initialize_monitor(mutex: int, condition: int) -> None:
    _libc().pthread_mutex_init(ctypes.c_void_p(mutex), None)
    _libc().pthread_cond_init(ctypes.c_void_p(condition), None)


def start_thread(routine: int, argument: int) -> int | None:
    thread, call = ctypes.c_void_p(), map(ctypes.c_void_p, (routine, argument))
    return None if _libc().pthread_create(ctypes.byref(thread), None, *call) else thread.value


def join_thread(thread: int) -> None:
    _libc().pthread_join(ctypes.c_void_p(thread), None)


def at_fork(**hooks: Callable[[], object]) -> None:
    os.register_at_fork(**hooks)


# Memory


def physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def map_pages(nbytes: int) -> mmap.mmap:
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def prefer_huge_pages(pages: mmap.mmap, start: int, nbytes: int) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes)


def page_out(address: int, nbytes: int) -> None:
    start = address + -address % mmap.PAGESIZE
    whole = (address + nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and whole > 0:
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(whole), _MADV_PAGEOUT)


def trim_heap() -> None:
    if hasattr(_libc(), "malloc_trim"):  # only glibc has it
        _libc().malloc_trim(ctypes.c_size_t(0))


def is_private_mapping(address: int, nbytes: int) -> bool:
    with suppress(OSError), open("/proc/self/maps", "rb") as file:
        for span, access, _, _, inode, *_ in map(bytes.split, file):
            start, end = (int(each, 16) for each in span.split(b"-"))
            if start <= address and address + nbytes <= end:
                return access.endswith(b"p") and inode != b"0"
    return False


def has_written_pages(address: int, nbytes: int) -> bool:
    first, last = address // mmap.PAGESIZE, (address + nbytes - 1) // mmap.PAGESIZE
    with suppress(OSError), open("/proc/self/pagemap", "rb") as file:
        file.seek(8 * first)
        tops = file.read(8 * (last + 1 - first))[7::8]
        # The top bits of a page's word say that it is present, swapped out, and a file's.
        return len(tops) <= last - first or any(x & 0xC0 and not x & 0x20 for x in set(tops))
    return True


# Files


def sync_file(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(source: Path, target: Path) -> None:
    source.replace(target)
    with suppress(OSError):  # not every file system can sync a folder
        sync_file(target.parent)


def cache_home() -> str:
    if os.path.isabs(chosen := os.environ.get("XDG_CACHE_HOME", "")):
        return chosen
    return os.path.expanduser("~/Library/Caches" if _IS_MAC else "~/.cache")


def create_protected(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)


def is_protected(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022
