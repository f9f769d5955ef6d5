"""Checkpoints: a trainer as named logical arrays plus metadata, and that as one file.

docs/checkpoints.md describes the format.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.export import state_file
from gradsmith.files import PathLike, reading
from gradsmith.ir import Array
from gradsmith.ir.routine import Role, StateVar
from gradsmith.names import listed
from gradsmith.training import schedule as schedules
from gradsmith.training.engine.engine import Engine
from gradsmith.training.engine.store import StateStore
from gradsmith.training.files.tensors import read_metadata, read_tensors, write_tensors
from gradsmith.training.fit.position import Position
from gradsmith.training.settings import as_count, as_hyperparameter
from gradsmith.training.step.routines import HYPER, PREFIX, WEIGHTS

VERSION = 2
_VERSION_KEY, _RUN_KEY, _DIGEST_KEY = "gradsmith.version", "gradsmith.run", "gradsmith.sha256"
_BEST = PREFIX + "best/"


class RunSettings(NamedTuple):
    """What a run was set up with, and its arrays do not tell."""

    schedule: schedules.Schedule | schedules.Sampled | None = None  # None is a constant rate
    lora_alpha: float | None = None
    columns: Mapping[str, list[str]] = {}
    omitted: Mapping[str, str] = {}  # the digests of the frozen weights that are not stored

    def require_alpha(self, alpha: float | None, source: PathLike) -> None:
        """Refuse adapters that were trained under another scale than the model's, `alpha`."""
        if alpha is not None and self.lora_alpha not in (None, alpha):
            raise InvalidValueError(
                f"the adapters in {source} were trained with alpha={self.lora_alpha}, but this "
                f"model has alpha={alpha}",
                hint=f"make it with LoRA(..., alpha={self.lora_alpha})",
            )

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"schedule": schedules.to_json(self.schedule)}

    @staticmethod
    def from_json(data: Any) -> RunSettings:
        """The inverse of `to_json`. Raises ValueError or TypeError on anything else."""
        match data:
            case {"schedule": rate, "lora_alpha": float() | None as alpha, "columns": dict(names)}:
                omitted = data.get("omitted", {})
                digests = list(omitted.values()) if isinstance(omitted, dict) else None
                if all(map(_is_names, [*names.values(), digests])):
                    return RunSettings(schedules.from_json(rate), alpha, names, omitted)
        raise ValueError("malformed settings")


def _is_names(data: Any) -> bool:
    return isinstance(data, list) and all(isinstance(name, str) for name in data)


class Best(NamedTuple):
    """The weights that change, as they were after the open run's best epoch."""

    epoch: int
    arrays: Mapping[str, Array]


class Checkpoint(NamedTuple):
    arrays: Mapping[str, Array]
    optimizer: str
    position: Position
    settings: RunSettings | None = None  # version 1 and a library's state have none
    best: Best | None = None


def require_omitted(store: StateStore, omitted: Mapping[str, str], source: PathLike) -> None:
    """Raise unless `store` has the frozen weights that the file `source` leaves out."""
    with store.lock:
        if absent := [name for name in omitted if name not in store.entries]:
            fault = f"this model lacks {listed(absent, 3)}"
        elif unset := [name for name in omitted if name in store.unset]:
            fault = f"this trainer has no value for {listed(unset, 3)}"
        elif others := [name for name, digest in omitted.items() if store.digest(name) != digest]:
            fault = f"this trainer has other values in {listed(others, 3)}"
        else:
            return
    raise InvalidValueError(
        f"{source} leaves out the frozen weights that it was trained with, and {fault}",
        hint="make the trainer from the same files of the base model, with the same quantize",
    )


def restore(engine: Engine, checkpoint: Checkpoint, source: PathLike) -> None:
    """Give `engine` the checkpoint's arrays, if every one of them fits."""
    weights = {k: v for k, v in checkpoint.arrays.items() if not k.startswith(PREFIX)}
    omitted = checkpoint.settings.omitted if checkpoint.settings else {}
    require_omitted(engine, omitted, source)
    entries = {name: entry for name, entry in engine.entries.items() if name not in omitted}
    if fault := _difference(weights, {k: x for k, x in entries.items() if x.role in WEIGHTS}):
        raise InvalidValueError(f"{source} is another model's checkpoint: {fault}")
    fault = _difference(checkpoint.arrays, entries)
    if not fault and checkpoint.best:
        best = checkpoint.best.arrays
        fault = _difference(best, {name: entries[name] for name in best if name in entries})
    if checkpoint.optimizer != engine.step.optimizer:
        fault = f"it used {checkpoint.optimizer:.80}, and this trainer uses {engine.step.optimizer}"
    if fault:
        raise InvalidValueError(
            f"{source} is from a trainer that was set up differently: {fault}",
            hint="use the same optimizer, groups, trainable, clip_norm and accumulate, or take "
            "only the weights with load_params",
        )
    for name, array in checkpoint.arrays.items():
        entry = engine.entries[name]
        if entry.role == Role.HYPERPARAMETER:
            as_hyperparameter(name.removeprefix(HYPER), array)
        elif entry.role not in WEIGHTS and entry.type.dtype == "int64":
            as_count(name, array, least=0)
    engine.write(checkpoint.arrays)


def _difference(arrays: Mapping[str, Array], entries: Mapping[str, StateVar]) -> str | None:
    if missing := [name for name in entries if name not in arrays]:
        return f"it lacks {listed(missing, 3)}"
    if extra := [name for name in arrays if name not in entries]:
        return f"it also has {listed(extra, 3)}"
    for name, entry in entries.items():
        shape, dtype = arrays[name].shape, arrays[name].dtype.name
        if (shape, dtype) != (entry.type.shape, entry.type.dtype):
            return f"its {name} is {dtype}{list(shape)}, not {entry.type}"
    return None


def write_checkpoint(path: PathLike, checkpoint: Checkpoint) -> None:
    assert checkpoint.settings is not None
    fields = checkpoint.position.to_json() | checkpoint.settings.to_json()
    arrays, best = dict(checkpoint.arrays), checkpoint.best
    if best is not None:
        arrays |= {_BEST + name: array for name, array in best.arrays.items()}
        fields["best_epoch"] = best.epoch
    run = json.dumps({"optimizer": checkpoint.optimizer, **fields})
    digest = _digest(arrays, run)
    metadata = {_VERSION_KEY: str(VERSION), _RUN_KEY: run, _DIGEST_KEY: digest}
    write_tensors(path, arrays, metadata)


def read_checkpoint(path: PathLike) -> Checkpoint:
    arrays, metadata = read_tensors(path)
    if _VERSION_KEY not in metadata:
        raise InvalidValueError(
            f"{path} is not a gradsmith checkpoint", hint="load plain weights with load_params"
        )
    checkpoint = _parsed(path, metadata)
    if metadata.get(_DIGEST_KEY) != _digest(arrays, metadata[_RUN_KEY]):
        raise InvalidValueError(f"{path} is corrupt: its contents do not match its checksum")
    best = checkpoint.best
    if best is not None:
        names = [name for name in arrays if name.startswith(_BEST)]
        best = best._replace(arrays={n.removeprefix(_BEST): arrays.pop(n) for n in names})
    return checkpoint._replace(arrays=arrays, best=best)


def read_device_state(path: PathLike) -> state_file.State | None:
    """An exported library's state, or None if the file is of another kind."""
    with reading(path) as source, source.open("rb") as file:
        if file.read(len(state_file.MAGIC)) != state_file.MAGIC:
            return None
        file.seek(0)
        return state_file.decode(file.read(), str(path))


def read_weights(path: PathLike) -> dict[str, Array]:
    """The weights of a checkpoint or a library's state, or a plain safetensors file's arrays."""
    state = read_device_state(path)
    if state is None and _VERSION_KEY not in read_metadata(path):
        return read_tensors(path)[0]
    arrays = (state or read_checkpoint(path)).arrays
    return {name: array for name, array in arrays.items() if not name.startswith(PREFIX)}


def read_settings(path: PathLike) -> RunSettings:
    """The settings in any file that `read_weights` takes. A checkpoint's arrays are not read."""
    metadata = {} if read_device_state(path) else read_metadata(path)
    return (_VERSION_KEY in metadata and _parsed(path, metadata).settings) or RunSettings()


def _parsed(path: PathLike, metadata: Mapping[str, str]) -> Checkpoint:
    """A checkpoint with no arrays yet."""
    version = metadata[_VERSION_KEY]
    if version not in ("1", str(VERSION)):
        raise UnsupportedError(
            f"{path} has the checkpoint format version {version:.20}, and this gradsmith reads "
            f"only versions 1 and {VERSION}",
            hint="a newer format needs a newer gradsmith",
        )
    try:
        run = json.loads(metadata.get(_RUN_KEY, ""))
        settings = None if version == "1" else RunSettings.from_json(run)
        position = Position.from_json(run if settings else _with_data(run))
        epoch = run.get("best_epoch")
        if epoch is not None and epoch not in range(1, len(position.records) + 1):
            raise ValueError
    except (ValueError, TypeError, RecursionError):
        raise InvalidValueError(f"{path} is corrupt: {_RUN_KEY} is malformed") from None
    return Checkpoint(
        {}, str(run.get("optimizer")), position, settings, epoch and Best(int(epoch), {})
    )


def _with_data(run: Any) -> dict[str, Any]:
    """Version 1 tells of its data only the number of rows, with which a fingerprint begins."""
    fields = {**run}
    rows = re.match(r"\d+ rows", str(fields.get("batching")))
    return fields | {"data": rows[0] if rows else ""}


def _digest(arrays: Mapping[str, Array], run: str) -> str:
    digest = hashlib.sha256(run.encode())
    for name in sorted(arrays):
        array = arrays[name]
        digest.update(f"\0{name}\0{array.dtype.name}\0{list(array.shape)}\0".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
