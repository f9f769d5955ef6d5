"""Reading and writing files so that a failure is a clear error and loses nothing."""

import math
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from gradsmith.errors import Error, InvalidTypeError
from gradsmith.hosts import system

PathLike: TypeAlias = str | os.PathLike[str]


class FileError(Error, OSError):
    """A file cannot be read or written."""


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InvalidTypeError(f"expected the path of a file, not {path!r:.80}")
    return Path(path)


@contextmanager
def _accessing(path: PathLike, verb: str) -> Iterator[None]:
    """Turn the system's errors into ours."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        raise FileError(f"cannot {verb} {path}: {error.strerror or error}") from None


@contextmanager
def reading(path: PathLike) -> Iterator[Path]:
    """A block that reads `path`. A pipe or a device is refused, since it may never end."""
    with _accessing(path, "read"):
        source = as_path(path)
        if not stat.S_ISREG(source.stat().st_mode):
            raise FileError(f"cannot read {path}: it is not a regular file")
        source.open("rb").close()  # for the system's own words, which libraries replace
        yield source


def writable(path: PathLike, follow_link: bool = True) -> Path:
    """The file that writing `path` replaces. Ask early, not after hours of training."""
    with _accessing(path, "write"):
        target = Path(os.path.realpath(as_path(path))) if follow_link else as_path(path)
        if target.exists() and not target.is_file():
            raise FileError(f"cannot write {path}: it is not a regular file")
        if not target.parent.is_dir():
            raise FileError(f"cannot write {path}: there is no folder {target.parent}")
        if not os.access(target.parent, os.W_OK):
            raise FileError(f"cannot write {path}: its folder is read-only")
        # Renaming would replace it all the same.
        if target.exists() and not target.is_symlink() and not os.access(target, os.W_OK):
            raise FileError(f"cannot write {path}: it is read-only")
    return target


@contextmanager
def replacing(path: PathLike, follow_link: bool = True) -> Iterator[Path]:
    """A temporary file that becomes `path`, whole and on the disk, only if the block succeeds.

    A symbolic link stays one, unless `follow_link` is False. An old file's permissions are kept.
    """
    target = writable(path, follow_link)
    with _accessing(path, "write"):
        # A name has at most 255 bytes, and a character at most 4.
        temporary = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
        is_new = not target.exists()
        temporary.touch(0o666 if is_new else 0o600, exist_ok=False)
        try:
            mode = (temporary if is_new else target).stat().st_mode
            yield temporary
            system.sync_file(temporary)
            temporary.chmod(stat.S_IMODE(mode))
            system.replace_file(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def make_folder(path: PathLike) -> Path:
    with _accessing(path, "create the folder"):
        as_path(path).mkdir(parents=True, exist_ok=True)
    return as_path(path)


def json_safe(value: Any) -> Any:
    """`value` with null for the NaNs and infinities that JSON lacks."""
    if isinstance(value, dict):
        return {key: json_safe(each) for key, each in value.items()}
    if isinstance(value, list):
        return [json_safe(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
