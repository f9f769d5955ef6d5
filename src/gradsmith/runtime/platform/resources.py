"""The CPUs and the memory that this process may use."""

import math
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from gradsmith.hosts import system
from gradsmith.hosts.cores import useful_threads

_PROCESS = Path("/proc/self")
_MOUNT = re.compile(r"^\d+ \d+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)", re.MULTILINE)

allowed_cpus = system.allowed_cpus
_cores = cache(system.cores)


def unbound_cpus() -> set[int]:
    """The CPUs that the system would allow if no launcher had bound this process."""

    def widen() -> set[int]:
        with suppress(AttributeError, OSError):
            os.sched_setaffinity(0, range(os.cpu_count() or 1))
        return allowed_cpus()

    with ThreadPoolExecutor(1) as passing:  # an affinity belongs to a thread, and ends with it
        return passing.submit(widen).result()


def cpus_within_quota(count: int) -> int:
    """`count`, or fewer if a control group grants less time than that many CPUs have."""
    for group in _control_groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no limit reads as "max" or -1
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                if quota > 0 and period > 0:
                    count = min(count, math.ceil(quota / period))
    return count


def available_cpus() -> int:
    """The CPUs that are worth a thread each, by this process's affinity and its quota."""
    return cpus_within_quota(useful_threads(_cores(), allowed_cpus()))


def machine_bytes() -> int:
    """The most memory that this process could have, by the machine and by its control groups."""
    total = system.physical_bytes()
    for group in _control_groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                total = min(total, int((group / name).read_text()))
    return total


def available_bytes() -> int:
    """The memory that this process could add without swapping, as far as the system tells."""
    free = _statistic(_PROCESS.parent / "meminfo", "MemAvailable:")
    room = system.physical_bytes() if free is None else free << 10
    for group in _control_groups("memory"):
        # The cache of files counts towards a limit too, but gives way.
        for limit, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError):
                taken = _statistic(group / "memory.stat", used) or 0
                room = min(room, int((group / limit).read_text()) - taken)
    return max(room, 0)


def _statistic(path: Path, name: str) -> int | None:
    try:
        found = re.search(rf"^{name} +(\d+)", path.read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) if found else None


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups, v1 and v2, and of those above: all their limits hold.

    cgroups(7) and proc_pid_mountinfo(5) give the formats.
    """
    try:
        groups, mounts = (os.fsdecode((_PROCESS / n).read_bytes()) for n in ("cgroup", "mountinfo"))
    except OSError:
        return
    own = {
        "cgroup" if names else "cgroup2": PurePosixPath(path)
        for names, path in re.findall(r"^\d+:([^:\n]*):(.*)", groups, re.MULTILINE)
        if not names or controller in names.split(",")
    }
    for root, point, kind, options in _MOUNT.findall(mounts):
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            # A container's mount starts at its own group, which it may know by another path.
            path, top = own[kind], _unescaped(root)
            inside = path.is_relative_to(top) and ".." not in path.parts
            below = path.relative_to(top) if inside else PurePosixPath()
            yield from (Path(_unescaped(point), each) for each in (below, *below.parents))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)
