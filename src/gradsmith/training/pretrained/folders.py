"""A model's folder: finding it, and mapping the tensors of its safetensors files."""

import json
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.files import FileError, PathLike, as_path, reading
from gradsmith.ir import Array
from gradsmith.ir.dtypes import numpy_dtype
from gradsmith.runtime.mapped import FileBytes
from gradsmith.training.files.tensors import read_metadata

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
GENERATION = "generation_config.json"
_LENGTH_BYTES = 8  # a safetensors file begins with the length of its header
_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8",
}  # fmt: skip


def folder_of(name: PathLike, revision: str | None = None) -> Path:
    """The folder `name`, or that of the Hub's model, which is downloaded if need be."""
    folder = as_path(name)
    if not folder.is_dir():
        if not isinstance(name, str) or folder.is_absolute() or name[:1] in ".~" or folder.exists():
            raise FileError(f"there is no folder {name}")
        folder = _downloaded(name, revision)
    if not (folder / CONFIG).is_file():
        raise FileError(f"{name} has no {CONFIG}", hint="name a model that save_pretrained wrote")
    return folder


def _downloaded(name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        folder = Path(hf_hub_download(name, CONFIG, revision=revision)).parent
    except Exception as error:  # its HTTP library's errors have no common base with its own
        raise FileError(
            f"there is no folder {name}, and the Hugging Face Hub gave no such model: "
            + first_line(error)
        ) from error

    def fetch(file: str) -> bool:
        """The folder is named after its commit, at which a cached file needs no request."""
        try:
            hf_hub_download(name, file, revision=folder.name)
        except errors.EntryNotFoundError:
            return False
        except Exception as error:
            raise FileError(f"cannot download {file} of {name}: {first_line(error)}") from error
        return True

    fetch(GENERATION)
    if not fetch(WEIGHTS) and fetch(INDEX):
        for shard in _weight_files(folder):
            fetch(shard.name)
    return folder


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / INDEX).exists():
        raise FileError(
            f"{folder} has no {WEIGHTS}",
            hint="load it with transformers, and then call its save_pretrained or gs.from_torch",
        )
    with reading(folder / INDEX) as index:
        try:
            names = dict.fromkeys(json.loads(index.read_bytes())["weight_map"].values())
            return [folder / os.path.basename(name) for name in names]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InvalidValueError(f"{index} is not an index of safetensors files") from None


class StoredTensor(NamedTuple):
    """A tensor of a file, mapped twice. Nothing is read until it is used."""

    name: str
    array: Array
    private: Array  # its bytes, where a write changes only this process's copy


def stored_tensors(folder: Path) -> Iterator[StoredTensor]:
    for path in _weight_files(folder):
        read_metadata(path)  # the library checks the header against the file
        pages, private = FileBytes.of(path), FileBytes.of(path, mmap.ACCESS_COPY)
        start = _LENGTH_BYTES + int.from_bytes(pages[:_LENGTH_BYTES], "little")
        header = json.loads(pages[_LENGTH_BYTES:start])
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise UnsupportedError(f"{name} in {path} has the dtype {entry['dtype']}")
            dtype, offset = numpy_dtype(_DTYPES[entry["dtype"]]), start + entry["data_offsets"][0]
            nbytes = math.prod(entry["shape"]) * dtype.itemsize
            own: Array = np.ndarray(nbytes, np.uint8, private, offset)
            yield StoredTensor(name, pages.array(entry["shape"], dtype, offset), own)
