"""The command's models and losses, from files and from names."""

import json
import logging
from collections.abc import Callable
from pathlib import Path

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.files import reading
from gradsmith.ir import IRModule, Shape
from gradsmith.training import loss as losses
from gradsmith.training.files.modules import load_module

_LOSSES = {
    "cross_entropy": "CrossEntropyLoss",
    "bce": "BCEWithLogitsLoss",
    "mse": "MSELoss",
    "l1": "L1Loss",
    "huber": "HuberLoss",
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


def make_loss(text: str, axis: int | None, find_axis: Callable[[], int]) -> losses.Loss | None:
    """A loss from its short name, its class's name, or `gs.loss.build`'s dict as JSON.

    A cross entropy's classes are on `axis`, or else on the JSON's, or else on `find_axis()`.
    """
    if text.lstrip().startswith("{"):
        try:
            config = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidValueError(f"--loss is not valid JSON: {error}") from None
    else:
        config = {"type": _LOSSES.get(text.lower().replace("-", "_"), text)}
    if config.get("type") != "CrossEntropyLoss":
        if axis is not None:
            raise InvalidValueError("--class-axis is for --loss cross_entropy")
        return None if text == "none" else losses.build(config)
    if axis is None:
        axis = config["axis"] if "axis" in config else find_axis()
    return losses.build(config | {"axis": axis})


def class_axis(predictions: Shape, labels: Shape | None) -> int:
    """The axis of `predictions` that `labels` lack. The first axis of both counts rows."""

    def fits(axis: int) -> bool:
        size, rest = predictions[axis], predictions[1:axis] + predictions[axis + 1 :]
        if not isinstance(size, int) or size < 2:
            return False
        if labels is None:
            return axis in (1, len(predictions) - 1)
        pairs = zip(rest, labels[1:], strict=False)
        return all(a == b or not isinstance(a, int) for a, b in pairs)

    axes = [axis for axis in range(1, len(predictions)) if fits(axis)]
    if len(axes) > 1:
        raise InvalidValueError(
            f"the predictions have the shape {predictions}, so the classes could be on the axis "
            + " or ".join(map(str, axes)),
            hint="say which with --class-axis",
        )
    return axes[0] if axes else -1  # with no axis that fits, the loss says what is wrong
