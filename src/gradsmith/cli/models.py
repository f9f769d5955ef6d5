"""The command's models and losses, from files and from names."""

import json
import logging
from pathlib import Path
from typing import Any

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.files import reading
from gradsmith.ir import IRModule
from gradsmith.training import loss as losses
from gradsmith.training.module_files import load_module

_LOSSES: dict[str, dict[str, Any]] = {
    "cross_entropy": {"type": "CrossEntropyLoss", "axis": -1},
    "bce": {"type": "BCEWithLogitsLoss"},
    "mse": {"type": "MSELoss"},
    "l1": {"type": "L1Loss"},
    "huber": {"type": "HuberLoss"},
}


def read_model(path: Path) -> IRModule:
    """An ONNX file or a PyTorch export by its suffix, and anything else as a script."""
    with reading(path):
        suffix = path.suffix.lower()
    if suffix == ".onnx":
        from gradsmith.frontends.onnx import from_onnx

        return from_onnx(path)
    if suffix == ".pt2":
        return _read_export(path)
    if suffix in (".pt", ".pth", ".bin", ".safetensors", ".npz", ".npy"):
        raise InvalidValueError(
            f"{path} holds arrays or pickled objects, not a model",
            hint="the model is an .onnx file, a .pt2 from torch.export.save, or a script",
        )
    return load_module(path)


def _read_export(path: Path) -> IRModule:
    try:
        import torch
    except ImportError:
        raise UnsupportedError(
            f"reading {path} needs PyTorch", hint="pip install 'gradsmith[torch]'"
        ) from None
    from gradsmith.frontends.torch import from_torch

    logging.disable(logging.WARNING)  # PyTorch logs a traceback before it raises
    try:
        program = torch.export.load(path)
    except Exception as error:  # it has no one class for a bad file
        raise InvalidValueError(
            f"{path} is not a file from torch.export.save ({type(error).__name__})"
        ) from None
    finally:
        logging.disable(logging.NOTSET)
    return from_torch(program)


def make_loss(text: str) -> losses.Loss | None:
    """A loss from its short name, its class's name, or `gs.loss.build`'s dict as JSON."""
    if text == "none":
        return None
    if not text.lstrip().startswith("{"):
        return losses.build(_LOSSES.get(text.lower().replace("-", "_"), {"type": text}))
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"--loss is not valid JSON: {error}") from None
    return losses.build(config)
