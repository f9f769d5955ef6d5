"""A program's parameters and buffers, under their state-dict names."""

from collections.abc import Hashable
from typing import Any

import torch

from gradsmith.frontends.backbone import Backbone
from gradsmith.frontends.torch.tensors import view_of
from gradsmith.ir import Origin, Var, Weight, located


class Weights:
    """Declares weights in `backbone`, each tensor once however many names it has."""

    def __init__(self, backbone: Backbone, tensors: dict[str, torch.Tensor]) -> None:
        self._backbone = backbone
        self.vars: dict[str, Var] = {}
        self.trainable: set[Var] = set()
        ties: dict[Hashable, list[str]] = {}
        for name, tensor in tensors.items():
            ties.setdefault(_identity(tensor), []).append(name)
        for name, *aliases in ties.values():
            self.add(name, tensors[name], tuple(aliases))

    def add(self, name: str, tensor: torch.Tensor, aliases: tuple[str, ...] = ()) -> None:
        trains = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
        with located(Origin(name)):
            weight = Weight(view_of(tensor).copy(), "parameter" if trains else "frozen", aliases)
        var = self._backbone.add_weight(name, weight)
        self.vars |= dict.fromkeys((name, *aliases), var)
        if trains:
            self.trainable.add(var)


def _identity(tensor: Any) -> Hashable:
    """A saved program keeps ties as shared memory, not as one object."""
    if tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
