"""Writing trained weights into the tensors of a PyTorch model: all of them, or none."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gradsmith.errors import InvalidTypeError, InvalidValueError, ShapeError
from gradsmith.frontends.torch.sharing import overlapping
from gradsmith.ir import Array
from gradsmith.names import listed

_SAME_MODEL = "pass the model that was imported, or one built in the same way"


def write_back(model: Any, weights: Mapping[str, Array]) -> None:
    """Copy `weights` in place, so that the model keeps its dtypes, ties and views."""
    if not isinstance(model, torch.nn.Module):
        raise InvalidTypeError(f"copy_to takes a torch.nn.Module, not a {type(model).__name__}")
    tensors = _tensors_for(model, weights)
    with torch.inference_mode():  # which may write to tensors of either kind
        values = {name: _fitted(name, weights[name], x) for name, x in tensors.items()}
        # Only tensors that share memory can contradict each other, so they go first.
        shared = [name for group in overlapping(tensors) for name in group]
        shared += [name for name, x in tensors.items() if 0 in x.stride() and name not in shared]
        saved = {name: tensors[name].clone() for name in shared}
        for name in shared:
            _write(tensors[name], values[name])
        if lost := [name for name in shared if not _same(tensors[name], values[name])]:
            for name in shared:
                _write(tensors[name], saved[name])
            raise InvalidValueError(
                f"the model ties {listed(lost)} to values that the trainer keeps apart",
                hint=_SAME_MODEL,
            )
        for name in tensors.keys() - shared:
            tensors[name].copy_(values[name])


def _tensors_for(model: torch.nn.Module, weights: Mapping[str, Array]) -> dict[str, torch.Tensor]:
    stored = {name: x for name, x in model.state_dict(keep_vars=True).items() if torch.is_tensor(x)}
    own: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
    own |= model.named_buffers(remove_duplicate=False)
    if unknown := [name for name in weights if name not in own]:
        raise InvalidValueError(
            f"the model has no parameter or buffer named {listed(unknown)}", hint=_SAME_MODEL
        )
    tensors = {name: own[name] for name in weights}
    left = set(map(id, own.values())).difference(map(id, tensors.values()))
    if missing := [name for name, x in stored.items() if id(x) in left]:
        raise InvalidValueError(f"the trainer has no value for {listed(missing)}", hint=_SAME_MODEL)
    return tensors


def _fitted(name: str, array: Array, tensor: torch.Tensor) -> torch.Tensor:
    """`array` as a tensor that can be copied to `tensor`."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided:
        raise InvalidValueError(f"the model's {name} has no dense memory to write to")
    if array.shape != tensor.shape:
        raise ShapeError(
            f"{name} is {array.shape} in the trainer, but {tuple(tensor.shape)} in the model",
            hint=_SAME_MODEL,
        )
    if array.dtype.name == "bfloat16":  # which PyTorch does not take from NumPy
        value = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    else:
        value = torch.from_numpy(array)
    if value.dtype == tensor.dtype:
        return value.to(tensor.device)
    if not (value.is_floating_point() and tensor.is_floating_point()):
        raise InvalidTypeError(
            f"{name} is {array.dtype} in the trainer, but {tensor.dtype} in the model"
        )
    rounded = value.to(tensor.dtype)
    if (rounded.isinf() & value.isfinite()).any():
        raise InvalidValueError(f"{name} has values too large for the model's {tensor.dtype}")
    return rounded.to(tensor.device)


def _write(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """`copy_`, which itself refuses an expanded tensor."""
    once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    tensor[once].copy_(value[once])


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(torch.isclose(first, second, rtol=0, atol=0, equal_nan=True).all())
