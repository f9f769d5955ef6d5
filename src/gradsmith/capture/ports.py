"""Ports: the memory of PyTorch's that a step reads and writes where it lies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gradsmith.capture.python.places import Place
from gradsmith.capture.python.snapshot import HeapSnapshot
from gradsmith.capture.recording import Recording
from gradsmith.frontends.torch.aliasing import MutableTensor
from gradsmith.frontends.torch.tensors import dtype_of, view_of
from gradsmith.ir import Array, Expr, TensorType, Var
from gradsmith.ir.dtypes import DTYPES
from gradsmith.ops.primitives.views import inverse
from gradsmith.ops.tensor.shapes import permuted, reshaped


@dataclass(eq=False)
class TensorPort:
    """`var` is a tensor as it lies in memory: with its axes in `order`, and row-major."""

    place: Place
    tensor: torch.Tensor
    var: Var
    order: tuple[int, ...]
    storage: MutableTensor
    is_dense: bool  # else each call reads a copy
    sharers: list[Place] = field(default_factory=list)  # other tensors of the very same memory

    @property
    def is_symbolic(self) -> bool:
        return not isinstance(self.var.tensor_type.size, int)

    @property
    def is_written(self) -> bool:
        return self.storage.read() is not self.var


def memory_order(tensor: Any) -> tuple[int, ...]:
    """The axes of `tensor`, outermost in memory first."""
    if tensor.is_contiguous():
        return tuple(range(tensor.ndim))
    strides = tensor.stride()
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -strides[axis]))


def _is_dense(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    step = 1
    for axis in reversed(order):
        if tensor.shape[axis] != 1 and tensor.stride(axis) != step:
            return tensor.numel() == 0
        step *= tensor.shape[axis]
    return True


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The first byte of `tensor`, and the one after its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return start, start + (last + 1) * tensor.element_size() * (tensor.numel() > 0)


def in_memory(value: Expr, order: Sequence[int]) -> Expr:
    return permuted(value, list(order))


class Ports:
    def __init__(self, recording: Recording, snapshot: HeapSnapshot) -> None:
        self.all: list[TensorPort] = []
        self._recording, self._snapshot = recording, snapshot
        self._by_memory: dict[Any, TensorPort] = {}

    def add(
        self, tensor: torch.Tensor, shape: Any, place: Place | None
    ) -> tuple[TensorPort, MutableTensor]:
        """The port of `tensor`, whose sizes are `shape`, and the tensor as a view of it."""
        recording, place = self._recording, place or self._snapshot.root(tensor, "a tensor")
        self._require_ordinary(tensor, place.path)
        order = memory_order(tensor)
        is_dense = _is_dense(tensor, order)
        order = order if is_dense else tuple(range(tensor.ndim))
        sizes = tuple(recording.sizes.dim(shape[axis]) for axis in order)
        is_fixed = all(isinstance(size, int) for size in sizes)
        key = (extent(tensor), tensor.dtype) if is_dense and is_fixed and tensor.numel() else None
        if (port := self._by_memory.get(key)) is not None:
            port.sharers.append(place)
        else:
            type_ = TensorType(sizes, dtype_of(tensor.dtype))
            var = recording.parameter(place.path, type_, lambda: _example(tensor, order))
            port = TensorPort(place, tensor, var, order, MutableTensor(var), is_dense)
            self.all.append(port)
            self._by_memory.update({key: port} if key else {})
        return port, view(port, sizes, order)

    def _require_ordinary(self, tensor: torch.Tensor, path: str) -> None:
        refuse = self._recording.refuse
        if torch.nn.parameter.is_lazy(tensor):
            refuse(f"{path} is not initialized", "run the model once first")
        if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_nested:
            refuse(f"{path} is not a dense tensor on the CPU")
        if str(tensor.dtype).removeprefix("torch.") not in DTYPES or tensor.is_neg():
            refuse(f"{path} has the dtype {tensor.dtype}", f"use one of {', '.join(DTYPES)}")
        kind: Any = type(tensor)
        plain = kind.__torch_function__ is torch._C._disabled_torch_function_impl
        if kind is not torch.Tensor and not plain:
            refuse(f"{path} is a {kind.__name__}", "pass it on with as_subclass(torch.Tensor)")

    def require_apart(self) -> None:
        """What is written must not be seen through another port, which would miss the writes."""
        spans = sorted(((*extent(p.tensor), p) for p in self.all), key=lambda span: span[:2])
        for position, (_, end, port) in enumerate(spans):
            if port.is_written and not port.is_dense:
                self._recording.refuse(
                    f"it writes to {port.place.path}, whose elements are not side by side",
                    "give it memory of its own, with clone()",
                )
            for start, stop, other in spans[position + 1 :]:
                if start >= end:
                    break
                if stop > start and (port.is_written or other.is_written):
                    self._recording.refuse(
                        f"{port.place.path} and {other.place.path} overlap, and one is written",
                        "take the view inside the step, or give each its own memory with clone()",
                    )


def view(port: TensorPort, sizes: Any, order: Sequence[int]) -> MutableTensor:
    """The tensor whose axes lie in `order` in the memory of `port`, with `sizes` in that order."""
    value = permuted(reshaped(port.storage.read(), sizes), list(inverse(order)))
    return MutableTensor(value, port.storage)


def as_tensor(array: Any) -> torch.Tensor:
    """A tensor of the array's elements, in its memory if PyTorch can read them there."""
    native = array.dtype.newbyteorder("=")
    return torch.as_tensor(np.require(array, native, ("C", "A", "W")))


def _example(tensor: torch.Tensor, order: Sequence[int]) -> Array:
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        return view_of(tensor).transpose(order)
