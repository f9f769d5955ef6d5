"""Reading and writing files so that a failure is a clear error and loses nothing."""

import os
import secrets
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from gradsmith.errors import Error, InvalidTypeError, InvalidValueError
from gradsmith.ir import Array
from gradsmith.ir.dtypes import numpy_dtype

PathLike: TypeAlias = str | os.PathLike[str]


class FileError(Error, OSError):
    """A file cannot be read or written."""


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InvalidTypeError(f"expected the path of a file, not {path!r:.80}")
    return Path(path)


@contextmanager
def accessing(path: PathLike, verb: str) -> Iterator[None]:
    """Turn the system's errors into ours."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        raise FileError(f"cannot {verb} {path}: {error.strerror or error}") from None


def check_writable(path: PathLike) -> None:
    """Fail now, and not after hours of training, if `path` plainly cannot be written."""
    target = Path(os.path.realpath(as_path(path)))
    if target.exists() and not target.is_file():
        raise FileError(f"cannot write {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise FileError(f"cannot write {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise FileError(f"cannot write {path}: its folder is read-only")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary file that becomes `path`, whole and on the disk, only if the block succeeds."""
    with accessing(path, "write"):
        check_writable(path)
        target = Path(os.path.realpath(path))  # so that a symbolic link stays one
        temporary = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
        temporary.touch(exist_ok=False)
        try:
            mode = (target if target.exists() else temporary).stat().st_mode
            yield temporary
            _sync(temporary)
            temporary.chmod(stat.S_IMODE(mode))
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    with suppress(OSError):  # not every file system can sync a folder
        _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_tensors(
    path: PathLike, arrays: Mapping[str, Array], metadata: Mapping[str, str] | None = None
) -> None:
    if "__metadata__" in arrays:
        raise InvalidValueError("safetensors keeps the name __metadata__ for itself")
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(dense, temporary, dict(metadata) if metadata else None)
        except safetensors.SafetensorError as error:
            raise FileError(f"cannot write {path}: {error}") from None


def read_tensors(path: PathLike) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays of a safetensors file, and its metadata."""
    with accessing(path, "read"):
        as_path(path).open("rb").close()  # for the system's own words on what is wrong
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                if any(file.get_slice(name).get_dtype() == "BF16" for name in file.keys()):  # noqa: SIM118
                    numpy_dtype("bfloat16")  # NumPy knows it only from then on
                names = file.keys()
                return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
        # All but the first come from a dtype or a shape that NumPy does not have.
        except (safetensors.SafetensorError, AttributeError, TypeError, ValueError) as error:
            raise InvalidValueError(
                f"{path} is truncated, corrupt or not a safetensors file ({error})"
            ) from None
