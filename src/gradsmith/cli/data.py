"""The command's arrays: reading them, matching them to a model's arguments, and writing them."""

import re
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from gradsmith.errors import InvalidValueError
from gradsmith.files import reading, replacing
from gradsmith.ir import Array, Var
from gradsmith.names import listed, suggestion
from gradsmith.training.files.tensors import read_tensors, write_tensors

SUFFIXES = (".npy", ".npz", ".safetensors")
_USUAL_INPUTS, _USUAL_TARGETS = ("x", "inputs", "input"), ("y", "targets", "target", "labels")
# What NumPy's readers let through from a damaged header or archive.
_DAMAGED = (
    ValueError, TypeError, EOFError, SyntaxError, OverflowError, RuntimeError,
    tokenize.TokenError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


def read_arguments(
    paths: Sequence[Path],
    inputs: Sequence[Var],
    targets: Sequence[Var],
    input_keys: Sequence[str] = (),
    target_keys: Sequence[str] = (),
) -> tuple[list[Array], list[Array]]:
    """The arrays in `paths` for `inputs` and for `targets`.

    The keys choose them; failing that their names do; and arrays whose names say nothing go in
    the order that the command line or `numpy.savez` gave them.
    """
    arrays = _read_all(paths)
    chosen = _by_key(inputs, input_keys, arrays, "input")
    chosen |= _by_key(targets, target_keys, arrays, "target")
    for params, usual in ((inputs, _USUAL_INPUTS), (targets, _USUAL_TARGETS)):
        found = [name for name in arrays if name.lower() in usual and name not in chosen.values()]
        if len(params) == len(found) == 1:
            chosen.setdefault(params[0], found[0])
    missing = [param for param in (*inputs, *targets) if param not in chosen]
    spare = [name for name in arrays if name not in chosen.values()]
    ordered = all(path.suffix.lower() == ".npy" for path in paths) or all(
        re.fullmatch(r"(.*:)?arr_\d+", name) for name in spare
    )
    if missing and (len(spare) != len(missing) or not (ordered or len(spare) == 1)):
        raise InvalidValueError(
            f"cannot tell which arrays are {listed(missing)}: the data has {listed(arrays)}",
            hint="name them with --input and --target; the rows of several files are not joined",
        )
    chosen |= zip(missing, spare, strict=False)
    return [arrays[chosen[x]] for x in inputs], [arrays[chosen[y]] for y in targets]


def _by_key(
    params: Sequence[Var], keys: Sequence[str], arrays: Mapping[str, Array], what: str
) -> dict[Var, str]:
    """The arrays that `keys` name or, without keys, those that have a parameter's own name."""
    if not keys:
        return {param: param.name_hint for param in params if param.name_hint in arrays}
    if len(keys) != len(params):
        raise InvalidValueError(f"give --{what} once for each of: {listed(params)}")
    for key in keys:
        if key not in arrays:
            raise InvalidValueError(f"the data has no array {key}", hint=suggestion(key, arrays))
    return dict(zip(params, keys, strict=True))


def _read_all(paths: Sequence[Path]) -> dict[str, Array]:
    """Arrays by name. Where files share a name, none has it: each is called `path:name`."""
    found = [(path, name, array) for path in paths for name, array in _read(path).items()]
    uses = Counter(name for _, name, _ in found)
    arrays: dict[str, Array] = {}
    for path, name, array in found:
        key = name if uses[name] == 1 else f"{path}:{name}"
        while key in arrays:  # one file may be both the input and the target
            key += "'"
        arrays[key] = array
    return arrays


def _read(path: Path) -> dict[str, Array]:
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise InvalidValueError(
            f"{path} must end in .npy, .npz, .safetensors, .csv, .tsv or .parquet"
        )
    if suffix == ".safetensors":
        return read_tensors(path)[0]
    with reading(path):
        try:
            loaded = np.load(path, mmap_mode="r", allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {path.stem: loaded}
            with loaded:
                return {name: np.asarray(loaded[name]) for name in loaded.files}
        except _DAMAGED:
            raise InvalidValueError(
                f"{path} is truncated, corrupt or not a {suffix} file of plain numbers"
            ) from None


def check_suffix(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise InvalidValueError(f"{path} must end in .npy, .npz or .safetensors")
    return path.suffix.lower()


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    suffix = check_suffix(path)
    if suffix == ".safetensors":
        return write_tensors(path, arrays)
    if suffix == ".npy" and len(arrays) > 1:
        raise InvalidValueError(f"{path} cannot hold {len(arrays)} arrays", hint="use .npz")
    # NumPy's formats have no bfloat16.
    plain = {
        k: v.astype(np.float32) if v.dtype.name == "bfloat16" else v for k, v in arrays.items()
    }
    with replacing(path) as temporary, temporary.open("wb") as file:
        if suffix == ".npy":
            np.save(file, next(iter(plain.values())))
        else:
            np.savez(file, **plain)  # type: ignore[arg-type]
