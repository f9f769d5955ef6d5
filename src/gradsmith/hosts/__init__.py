"""What gradsmith asks of the operating system. `system` is the module that answers here."""

import sys
from collections.abc import Callable
from mmap import mmap
from pathlib import Path
from typing import Protocol

from gradsmith.hosts.cores import Core


class System(Protocol):
    """What `posix` and `windows` both provide."""

    # Processors

    def allowed_cpus(self) -> set[int]:
        """The logical processors that the calling thread may run on."""

    def cores(self) -> list[Core]:
        """The machine's cores, or none if the system does not tell."""

    def l2_bytes(self) -> int | None:
        """The size of the first core's second-level cache, if the system tells."""

    # Threads

    def pool_functions(self) -> dict[str, int]:
        """The address of each of the `POOL_FUNCTIONS` of codegen/abi.py."""

    def initialize_monitor(self, mutex: int, condition: int) -> None:
        """Make a mutex and a condition variable in the zeroed memory at these addresses."""

    def start_thread(self, routine: int, argument: int) -> int | None:
        """A native thread that calls `routine(argument)`, or None if there can be no more."""

    def join_thread(self, thread: int) -> None:
        """Wait for a thread to end, and release it."""

    def at_fork(self, **hooks: Callable[[], object]) -> None:
        """`os.register_at_fork`, where processes fork."""

    # Memory

    def physical_bytes(self) -> int:
        """The machine's memory."""

    def map_pages(self, nbytes: int) -> mmap:
        """Zeroed pages that belong to this process alone."""

    def prefer_huge_pages(self, pages: mmap, start: int, nbytes: int) -> None:
        """Ask for huge pages in a range, which the system is free to refuse."""

    def is_private_mapping(self, address: int, nbytes: int) -> bool:
        """Whether the memory is known to show a file, with a page copied when it is written."""

    def has_written_pages(self, address: int, nbytes: int) -> bool:
        """Whether any page of such a mapping may have been written."""

    def page_out(self, address: int, nbytes: int) -> None:
        """Say that a range will not be read soon. It keeps its contents, and may leave memory."""

    def trim_heap(self) -> None:
        """Give the system back the pages of the C heap that hold nothing."""

    # Files

    def sync_file(self, path: Path) -> None:
        """Return when a file's contents are on the disk."""

    def replace_file(self, source: Path, target: Path) -> None:
        """Rename `source` over `target` in one step, and put the new name on the disk."""

    def cache_home(self) -> str:
        """The folder for this user's caches. It is not absolute if there is none."""

    def create_protected(self, path: Path) -> int:
        """A descriptor for writing a new file, of which `is_protected` holds."""

    def is_protected(self, descriptor: int) -> bool:
        """Whether only this user and the administrator can have written an open file."""


if sys.platform == "win32":
    from gradsmith.hosts import windows as _module
else:
    from gradsmith.hosts import posix as _module

system: System = _module
