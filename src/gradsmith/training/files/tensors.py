"""Arrays by name, in safetensors files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from gradsmith.errors import InvalidValueError
from gradsmith.files import FileError, PathLike, reading, replacing
from gradsmith.ir import Array
from gradsmith.ir.dtypes import numpy_dtype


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
    with _opened(path) as file:
        names = file.keys()
        if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
            numpy_dtype("bfloat16")  # NumPy knows it only from then on
        return {name: file.get_tensor(name) for name in names}, file.metadata() or {}


def read_metadata(path: PathLike) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}


@contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    with reading(path) as source:
        try:
            with safetensors.safe_open(source, framework="numpy") as file:
                yield file
        # All but the first come from a dtype or a shape that NumPy does not have.
        except (safetensors.SafetensorError, AttributeError, TypeError, ValueError) as error:
            raise InvalidValueError(
                f"{path} is truncated, corrupt or not a safetensors file ({error})"
            ) from None
