"""A module on disk: its script, and its weights in a safetensors file beside it."""

import json
from pathlib import Path
from typing import Any

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.files import PathLike, as_path, reading, replacing
from gradsmith.ir import Array, IRModule, Weight
from gradsmith.script import parse
from gradsmith.training.files.tensors import read_tensors, write_tensors

_KEY = "gradsmith.weights"


def weights_beside(path: PathLike) -> Path:
    script = as_path(path)
    return script.parent / f"{script.stem}.weights.safetensors"


def save_module(module: IRModule, path: PathLike) -> None:
    """Write the script to `path`, say `net.py`, and the weights to `net.weights.safetensors`."""
    if not isinstance(module, IRModule):
        raise InvalidTypeError(f"save_module takes an IRModule and a path, not {module!r:.80}")
    weights, beside = module.weights, weights_beside(path)
    described = {name: [weight.role, list(weight.aliases)] for name, weight in weights.items()}
    # The old script is replaced only once both files have been written.
    with replacing(path) as temporary:
        temporary.write_text(module.script() + "\n", encoding="utf-8")
        if weights or beside.exists():
            arrays = {name: weight.array for name, weight in weights.items()}
            write_tensors(beside, arrays, {_KEY: json.dumps(described)})


def load_module(path: PathLike) -> IRModule:
    """The module in a script file, with the weights beside it if any. Nothing is executed."""
    with reading(path) as source:
        text = source.read_bytes()
    module = parse(text, str(path))
    if not isinstance(module, IRModule):
        raise InvalidValueError(f"{path} defines a lone function, not an @I.ir_module class")
    beside = weights_beside(path)
    if not beside.exists():
        return module
    arrays, metadata = read_tensors(beside)
    if _KEY not in metadata:
        return module.with_weights({name: Weight(array) for name, array in arrays.items()})
    try:
        described = json.loads(metadata[_KEY])
        if not isinstance(described, dict) or described.keys() != arrays.keys():
            raise ValueError
        return module.with_weights({k: _weight(arrays[k], v) for k, v in described.items()})
    except (ValueError, RecursionError):
        raise InvalidValueError(f"{beside} is corrupt: {_KEY} is malformed") from None


def _weight(array: Array, description: Any) -> Weight:
    match description:
        case ["parameter" | "frozen" | "state" as role, list(aliases)]:
            if all(isinstance(alias, str) for alias in aliases):
                return Weight(array, role, tuple(aliases))
    raise ValueError
