"""A bounded folder of compiled code. Whatever goes wrong with it costs only time."""

import hashlib
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import llvmlite
import numpy as np

from gradsmith.errors import InvalidValueError
from gradsmith.hosts import system

_DEFAULT_MEGABYTES = 256
_MOST_ENTRIES = 1000  # every write lists the folder
_DIGEST_BYTES = 32
# The folder may hold other people's files too. Drafts match, so abandoned ones are evicted.
_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16})?\.gradsmith")


def compiler_version(package: Path) -> bytes | None:
    """A digest of the sources in `package` and of the libraries that shape generated code."""
    versions = (sys.version_info[:2], llvmlite.__version__, np.__version__)
    digest, found = hashlib.sha256(repr(versions).encode()), False
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
        for name in sorted(name for name in names if name.endswith((".py", ".ll"))):
            try:
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(os.fsencode(name) + hashlib.sha256(file.read()).digest())
            except OSError:
                return None
            found |= name.endswith(".py")
    return digest.digest() if found else None


# Read now, so that it describes the code that is running even if the files change later.
_VERSION = compiler_version(Path(__file__).parents[1])


def megabytes_in(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not re.fullmatch("[0-9]{1,12}", text):
        raise InvalidValueError(
            f"{variable} is a whole number of megabytes, not {text!r}",
            hint="0 turns the cache off",
        )
    return int(text)


def _most_bytes() -> int:
    return megabytes_in("GRADSMITH_CACHE_MB", _DEFAULT_MEGABYTES) << 20


def cache_folder() -> Path | None:
    """Where entries are kept, or None if there is no cache."""
    if _VERSION is None or not _most_bytes():
        return None
    if chosen := os.environ.get("GRADSMITH_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    base = system.cache_home()
    return Path(base, "gradsmith") if os.path.isabs(base) else None


def cached(key: bytes | None, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, or gave under `key` in any process. A key of None is never kept."""
    if key is None:
        return make()
    if (data := find(key)) is None:
        keep(key, data := make())
    return data


def find(key: bytes) -> bytes | None:
    return None if (path := _path(key)) is None else _read(path)


def keep(key: bytes, data: bytes) -> None:
    if (path := _path(key)) is not None:
        with suppress(OSError):
            _write(path, data)


def _path(key: bytes) -> Path | None:
    if _VERSION is None or (folder := cache_folder()) is None:
        return None
    return folder / f"{hashlib.sha256(_VERSION + key).hexdigest()}.gradsmith"


def _seal(path: Path, data: bytes) -> bytes:
    """It covers the name too, so that an entry copied over another does not pass for it."""
    return hashlib.sha256(path.name.encode() + data).digest()


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            # Entries are run, so those that another user could have written are not read.
            if not system.is_protected(file.fileno()):
                return None
            seal, data = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if seal != _seal(path, data):
        return None
    with suppress(OSError):
        os.utime(path)
    return data


def _write(path: Path, data: bytes) -> None:
    most_bytes = _most_bytes()
    if _DIGEST_BYTES + len(data) > most_bytes:
        return
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.urandom(8).hex()}{path.suffix}")
    try:
        with open(system.create_protected(draft), "wb") as file:
            file.write(_seal(path, data) + data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    evict(path.parent, most_bytes)


def evict(folder: Path, most_bytes: int) -> None:
    """Remove the entries that were used longest ago, until the rest are within bounds."""
    entries = []
    with os.scandir(folder) as listing:
        for entry in listing:
            if _OURS.fullmatch(entry.name):
                with suppress(OSError):  # another process evicted it first
                    status = entry.stat()
                    entries.append((status.st_mtime_ns, status.st_size, entry.path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        if total > most_bytes or count > _MOST_ENTRIES:
            with suppress(OSError):
                os.unlink(path)
