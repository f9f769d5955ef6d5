"""Windows on x86-64. `hosts.System` says what each function does."""

import ctypes
import mmap
import msvcrt
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_size_t, c_uint32, c_void_p, c_wchar_p
from functools import cache
from pathlib import Path
from typing import Any

from gradsmith.hosts.cores import Core

assert sys.platform == "win32"  # type checkers read on only for Windows

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_security = ctypes.WinDLL("advapi32", use_last_error=True)

_POOL_FUNCTIONS = {
    "lock": "AcquireSRWLockExclusive",
    "unlock": "ReleaseSRWLockExclusive",
    "wait": "SleepConditionVariableSRW",
    "broadcast": "WakeAllConditionVariable",
    "yield": "SwitchToThread",
}
# Virus scanners and indexers open each new file for a moment, and it cannot be renamed meanwhile.
_RENAME_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6, 1.0)

# The constants of the Windows API, by their own names.
_CURRENT_PROCESS = _INVALID_HANDLE_VALUE = c_void_p(-1)
_INFINITE = 0xFFFFFFFF
_RELATION_PROCESSOR_CORE, _RELATION_CACHE = 0, 2
_MOVEFILE_REPLACE_EXISTING, _MOVEFILE_WRITE_THROUGH = 1, 8
_ERROR_ACCESS_DENIED, _ERROR_SHARING_VIOLATION = 5, 32
_GENERIC_WRITE, _CREATE_NEW, _FILE_ATTRIBUTE_NORMAL = 0x40000000, 1, 0x80
_SE_FILE_OBJECT, _OWNER_AND_DACL_SECURITY_INFORMATION = 1, 5
_TOKEN_QUERY, _TOKEN_USER, _SDDL_REVISION_1, _ACCESS_DENIED_ACE_TYPE = 8, 1, 1, 1
# FILE_WRITE_DATA, FILE_APPEND_DATA, WRITE_DAC, WRITE_OWNER, GENERIC_ALL and GENERIC_WRITE.
_WRITE_ACCESS = 0x2 | 0x4 | 0x40000 | 0x80000 | 0x10000000 | _GENERIC_WRITE
_SYSTEM, _ADMINISTRATORS = "S-1-5-18", "S-1-5-32-544"

_kernel.CreateThread.restype = _kernel.CreateFileW.restype = c_void_p


class _SecurityAttributes(ctypes.Structure):
    _fields_ = (("length", c_uint32), ("descriptor", c_void_p), ("is_inherited", c_int))


def _require(succeeded: Any) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())


# Processors. Windows deals them into like groups of at most 64, and starts a process in one.


def allowed_cpus() -> set[int]:
    own, every = c_size_t(), c_size_t()
    _kernel.GetProcessAffinityMask(_CURRENT_PROCESS, byref(own), byref(every))
    # The mask is empty once a process has threads in several groups.
    return set(_bits(own.value) or range(min(os.cpu_count() or 1, 64)))


def cores() -> list[Core]:
    # PROCESSOR_RELATIONSHIP: the efficiency class, and the mask and number of the core's group.
    found = [struct.unpack_from("<xB22xQH", each) for each in _records(_RELATION_PROCESSOR_CORE)]
    classes = {efficiency for efficiency, _, _ in found}
    slow = min(classes) if len(classes) > 1 else None
    return [Core(_bits(mask), efficiency == slow) for efficiency, mask, group in found if not group]


def l2_bytes() -> int | None:
    # CACHE_RELATIONSHIP: the level and the size.
    caches = (struct.unpack_from("<B3xI", each) for each in _records(_RELATION_CACHE))
    return next((size for level, size in caches if level == 2), None)


def _bits(mask: int) -> frozenset[int]:
    return frozenset(bit for bit in range(mask.bit_length()) if mask >> bit & 1)


def _records(relation: int) -> Iterator[bytes]:
    """What the system knows of one kind of part. Each record follows its kind and its size."""
    size = c_uint32()
    _kernel.GetLogicalProcessorInformationEx(relation, None, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    if _kernel.GetLogicalProcessorInformationEx(relation, buffer, byref(size)):
        data = buffer.raw[: size.value]
        while data:
            (length,) = struct.unpack_from("<4xI", data)
            yield data[8:length]
            data = data[length:]


# Threads


def pool_functions() -> dict[str, int]:
    return {
        role: ctypes.cast(_kernel[name], c_void_p).value or 0
        for role, name in _POOL_FUNCTIONS.items()
    }


def initialize_monitor(mutex: int, condition: int) -> None:
    _kernel.InitializeSRWLock(c_void_p(mutex))
    _kernel.InitializeConditionVariable(c_void_p(condition))


def start_thread(routine: int, argument: int) -> int | None:
    call = map(c_void_p, (routine, argument))
    thread: int | None = _kernel.CreateThread(None, c_size_t(0), *call, 0, None)
    return thread


def join_thread(thread: int) -> None:
    _kernel.WaitForSingleObject(c_void_p(thread), c_uint32(_INFINITE))
    _kernel.CloseHandle(c_void_p(thread))


def at_fork(**hooks: Callable[[], object]) -> None:
    """Processes do not fork here."""


# Memory


def physical_bytes() -> int:
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
    _require(_kernel.GlobalMemoryStatusEx(status))
    return int(status[1])


def map_pages(nbytes: int) -> mmap.mmap:
    return mmap.mmap(-1, nbytes)


def prefer_huge_pages(pages: mmap.mmap, start: int, nbytes: int) -> None:
    """Large pages need a privilege that users do not have."""


def is_private_mapping(address: int, nbytes: int) -> bool:
    return False


def has_written_pages(address: int, nbytes: int) -> bool:
    return True


def trim_heap() -> None:
    """Windows' heap gives free pages back by itself."""


def page_out(address: int, nbytes: int) -> None:
    """Windows trims a working set by itself."""


# Files


def sync_file(path: Path) -> None:
    with path.open("r+b") as file:  # flushing needs the right to write
        os.fsync(file.fileno())


def replace_file(source: Path, target: Path) -> None:
    flags = _MOVEFILE_REPLACE_EXISTING | _MOVEFILE_WRITE_THROUGH
    pauses = list(_RENAME_PAUSES)
    while not _kernel.MoveFileExW(str(source), str(target), flags):
        code = ctypes.get_last_error()
        if code not in (_ERROR_ACCESS_DENIED, _ERROR_SHARING_VIOLATION):
            raise ctypes.WinError(code)
        if not pauses:
            raise ctypes.WinError(code, "it is open in a program, or you may not replace it")
        time.sleep(pauses.pop(0))


def cache_home() -> str:
    return os.environ.get("LOCALAPPDATA") or os.path.expanduser(r"~\AppData\Local")


def create_protected(path: Path) -> int:
    # The folder's own list, which a file would inherit, may let every user write.
    writers = "".join(f"(A;;FA;;;{sid})" for sid in _trusted())
    descriptor = c_void_p()
    _require(
        _security.ConvertStringSecurityDescriptorToSecurityDescriptorW(
            f"D:P{writers}(A;;FR;;;WD)", _SDDL_REVISION_1, byref(descriptor), None
        )
    )
    try:
        attributes = _SecurityAttributes(ctypes.sizeof(_SecurityAttributes), descriptor, False)
        handle = _kernel.CreateFileW(
            str(path),
            _GENERIC_WRITE,
            0,
            byref(attributes),
            _CREATE_NEW,
            _FILE_ATTRIBUTE_NORMAL,
            None,
        )
        _require(handle != _INVALID_HANDLE_VALUE.value)
    finally:
        _kernel.LocalFree(descriptor)
    return msvcrt.open_osfhandle(handle, os.O_WRONLY | os.O_NOINHERIT)


def is_protected(descriptor: int) -> bool:
    handle = c_void_p(msvcrt.get_osfhandle(descriptor))
    owner, acl, whole = c_void_p(), c_void_p(), c_void_p()
    if _security.GetSecurityInfo(
        handle, _SE_FILE_OBJECT, _OWNER_AND_DACL_SECURITY_INFORMATION,
        byref(owner), None, byref(acl), None, byref(whole),
    ):  # fmt: skip
        return False
    try:
        # With no list at all, as on FAT, everyone may do anything.
        return bool(acl) and {_sid_text(owner), *_writers(acl)} <= set(_trusted())
    finally:
        _kernel.LocalFree(whole)


def _writers(acl: c_void_p) -> Iterator[str]:
    """Those whom an access control list lets change a file, or the list itself."""
    entry, index = c_void_p(), 0
    while _security.GetAce(acl, index, byref(entry)):
        kind, rights = struct.unpack("<B3xI", ctypes.string_at(entry, 8))
        if kind != _ACCESS_DENIED_ACE_TYPE and rights & _WRITE_ACCESS:
            yield _sid_text(c_void_p((entry.value or 0) + 8))
        index += 1


@cache
def _trusted() -> tuple[str, ...]:
    """The security identifiers of this process's user and of those who could act as any user."""
    token, user = c_void_p(), (c_void_p * 32)()  # TOKEN_USER, then the identifier that it points to
    _require(_security.OpenProcessToken(_CURRENT_PROCESS, _TOKEN_QUERY, byref(token)))
    try:
        size = c_uint32(ctypes.sizeof(user))
        _require(_security.GetTokenInformation(token, _TOKEN_USER, user, size, byref(size)))
    finally:
        _kernel.CloseHandle(token)
    return _sid_text(c_void_p(user[0])), _SYSTEM, _ADMINISTRATORS


def _sid_text(sid: c_void_p) -> str:
    text = c_wchar_p()
    _require(_security.ConvertSidToStringSidW(sid, byref(text)))
    try:
        return text.value or ""
    finally:
        _kernel.LocalFree(text)
