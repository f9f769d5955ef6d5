"""Which tensors share memory, and how one is a view of another."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gradsmith.frontends.torch.stand_ins import stood_for
from gradsmith.frontends.torch.tensors import view_of
from gradsmith.ops.strided import StridedView


def has_memory(tensor: Any) -> bool:
    is_real = tensor.layout == torch.strided and stood_for(tensor) is None
    return is_real and bool(tensor.data_ptr()) and tensor.numel() > 0


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of its first byte, and of the one after its last."""
    reach = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (reach + 1) * tensor.element_size()


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they have an element in common. Parts of one buffer may interleave and have none."""
    if not (has_memory(first) and has_memory(second)) or first.device != second.device:
        return False
    (start, end), (other_start, other_end) = _span(first), _span(second)
    if start >= other_end or other_start >= end:
        return False
    return first.device.type != "cpu" or np.shares_memory(view_of(first), view_of(second))


def overlapping(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """The groups of several that shared elements connect, each in the order of `tensors`."""
    spans = {name: _span(tensor) for name, tensor in tensors.items() if has_memory(tensor)}
    groups = {name: {name} for name in spans}
    reaching: list[str] = []
    for name in sorted(spans, key=spans.__getitem__):
        reaching = [other for other in reaching if spans[other][1] > spans[name][0]]
        for other in reaching:
            if other not in groups[name] and overlap(tensors[name], tensors[other]):
                joined = groups[name] | groups[other]
                groups |= dict.fromkeys(joined, joined)
        reaching.append(name)
    ordered: dict[int, list[str]] = {}
    for name, group in groups.items():
        ordered.setdefault(id(group), []).append(name)
    return [group for group in ordered.values() if len(group) > 1]


def as_view(
    name: str, tensor: torch.Tensor, base_name: str, base: torch.Tensor
) -> StridedView | None:
    """`tensor` as a view of `base`, if that has no gaps or repeats and holds all of it."""
    order = sorted(range(base.ndim), key=lambda axis: -base.stride()[axis])
    offset, rest = divmod(tensor.data_ptr() - base.data_ptr(), base.element_size())
    if rest or tensor.dtype != base.dtype or not base.detach().permute(order).is_contiguous():
        return None
    view = StridedView(name, base_name, tuple(order), offset, tuple(tensor.shape), tensor.stride())
    return view if view.fits(base.shape) else None
