"""A routine as a function of PyTorch's tensors, which it reads and fills where they lie."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch

from gradsmith.capture.ports import in_memory
from gradsmith.errors import ShapeError
from gradsmith.ir import Dim, Expr, Shape
from gradsmith.ir.dims import Atom, substitute
from gradsmith.ir.routine import Routine
from gradsmith.lower.tensors import strides_in_order
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Frame, Program

Order: TypeAlias = tuple[int, ...]  # the axes of a tensor, outermost in memory first
Sizes: TypeAlias = Mapping[Atom, Dim]

_KEPT_FRAMES = 64


class Laid(NamedTuple):
    """A value, and the order that its axes are to have in memory."""

    value: Expr
    order: Order

    def in_memory(self) -> Expr:
        return in_memory(self.value, self.order)


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class NativeCall:
    """`routine` has each tensor as it lies in memory, with its axes in the order given here.

    Its first parameter has no elements. It is there for its shape, which holds every symbol.
    """

    def __init__(
        self, routine: Routine, inputs: Sequence[Order], outputs: Sequence[Order], memory: Memory
    ) -> None:
        self._program, self._memory = Program(routine), memory
        self._inputs, self._outputs = inputs, outputs
        self._frames: dict[Shape, tuple[Frame, list[_Tensor], list[_Tensor]]] = {}

    def __call__(self, sizes: Sizes, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with self._memory.lock:
            frame, inputs, outputs = self._frame(sizes)
            given = list(map(_dense, tensors, inputs))
            results = [_empty(each) for each in outputs]
            frame.words[frame.first_argument + 1 :] = [x.data_ptr() for x in (*given, *results)]
            if (failure := frame.enter()) is not None:
                raise failure
        return results

    def _frame(self, sizes: Sizes) -> tuple[Frame, list[_Tensor], list[_Tensor]]:
        key = tuple(sizes.values())
        if (found := self._frames.get(key)) is None or found[0].is_stale():
            params, result = self._program.routine.graph
            frame = self._program.frame(self._memory, [_shape(x, sizes) for x in params])
            if len(self._frames) >= _KEPT_FRAMES:
                self._frames.clear()
            found = self._frames[key] = (
                frame,
                [_tensor(*each, sizes) for each in zip(params[1:], self._inputs, strict=True)],
                [_tensor(*each, sizes) for each in zip(result.args, self._outputs, strict=True)],
            )
        return found


def _shape(value: Expr, sizes: Sizes) -> tuple[int, ...]:
    return tuple(int(substitute(dim, sizes)) for dim in value.shape)


def _tensor(value: Expr, order: Order, sizes: Sizes) -> _Tensor:
    lying = _shape(value, sizes)
    shape = tuple(lying[order.index(axis)] for axis in range(len(order)))
    strides = strides_in_order(tuple(max(size, 1) for size in shape), order)
    return _Tensor(shape, tuple(map(int, strides)), getattr(torch, value.dtype))


def _empty(like: _Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.strides, dtype=like.dtype, device="cpu")


def _dense(tensor: torch.Tensor, like: _Tensor) -> torch.Tensor:
    """`tensor` as native code wants it in memory, copied if need be."""
    if tensor.shape != like.shape or tensor.dtype is not like.dtype or not tensor.is_cpu:
        raise ShapeError(
            f"a tensor of {like.dtype} {list(like.shape)} on the CPU has become one of "
            f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}",
            hint="call backward() before converting or moving the model",
        )
    if tensor.layout is not torch.strided:  # a gradient may be sparse
        tensor = tensor.to_dense()
    if tensor.stride() == like.strides and not (tensor.is_neg() or tensor._is_zerotensor()):
        return tensor
    return _empty(like).copy_(tensor.detach())
