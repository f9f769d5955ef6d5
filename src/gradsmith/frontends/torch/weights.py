"""A program's parameters and buffers, under their state-dict names."""

from collections.abc import Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.backbone import BackboneBuilder
from gradsmith.frontends.torch.sharing import as_view, has_memory, overlap, overlapping
from gradsmith.frontends.torch.stand_ins import stood_for
from gradsmith.frontends.torch.tensors import constant, dtype_of, view_of
from gradsmith.ir import Array, Expr, Origin, Var, Weight, located
from gradsmith.ops.primitives.markers import stop_gradient

_WORTH_THREADS = 64 << 20  # bytes of weights to copy


class TorchWeights:
    """Declares weights in `backbone`, each tensor once however many names it has."""

    def __init__(self, backbone: BackboneBuilder, tensors: dict[str, torch.Tensor]) -> None:
        self._backbone = backbone
        self.vars: dict[str, Var] = {}
        self.trainable: set[Var] = set()
        self._tensors: dict[str, torch.Tensor] = {}
        ties: dict[Hashable, list[str]] = {}
        for name, tensor in tensors.items():
            ties.setdefault(_identity(tensor), []).append(name)
        arrays = arrays_of({name: tensors[name] for name, *_ in ties.values()})
        for name, *aliases in ties.values():
            self._declare(name, tensors[name], arrays[name], tuple(aliases))
        for group in overlapping(self._tensors):
            self._tie(group)

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self._declare(name, tensor, arrays_of({name: tensor})[name], ())

    def _declare(
        self, name: str, tensor: torch.Tensor, array: Array, aliases: tuple[str, ...]
    ) -> None:
        trains = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
        weight = Weight(array, "parameter" if trains else "frozen", aliases)
        var = self._backbone.add_weight(name, weight, dtype_of(tensor.dtype))
        self.vars |= dict.fromkeys((name, *aliases), var)
        self._tensors[name] = tensor
        if trains:
            self.trainable.add(var)

    def constant(self, name: str, tensor: torch.Tensor) -> Expr:
        """A tensor from outside the state dict. One that shows a weight's memory follows it."""
        sharing = [other for other, each in self._tensors.items() if overlap(tensor, each)]
        if not sharing:
            return constant(tensor)
        self._backbone.share([name, *sharing])
        for other in sharing:
            if view := as_view(name, tensor, other, self._tensors[other]):
                return view.expression(stop_gradient(self.vars[other]))
        self._require_fixed([name, *sharing])
        return constant(tensor)

    def _tie(self, names: list[str]) -> None:
        """Make all of `names` views of one of them, and if possible of one that trains."""
        tensors = self._tensors
        for base in sorted(names, key=lambda name: self.vars[name] not in self.trainable):
            views = [as_view(n, tensors[n], base, tensors[base]) for n in names if n != base]
            if all(views):
                self._backbone.share(names, filter(None, views))
                return
        self._require_fixed(names)
        self._backbone.share(names)

    def _require_fixed(self, names: list[str]) -> None:
        """Tensors that no view can tie become copies, which is right only if they never change."""
        if any(self.vars.get(name) in self.trainable for name in names):
            raise UnsupportedError(
                f"{' and '.join(names)} share memory, but are not all views of one of them",
                hint="keep one parameter and take the views inside forward, or clone() them",
            )


def arrays_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    """What a module keeps for each weight: a copy, or the array that a stand-in stands for."""
    arrays, views = {}, {}
    for name, tensor in tensors.items():
        if (array := stood_for(tensor)) is not None:
            arrays[name] = array
            continue
        with located(Origin(name)):
            views[name] = view_of(tensor)
    if sum(x.nbytes for x in views.values()) < _WORTH_THREADS:
        return arrays | {name: x.copy() for name, x in views.items()}
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # most of the time is page faults
        return arrays | dict(zip(views, threads.map(np.ndarray.copy, views.values()), strict=True))


def _identity(tensor: Any) -> Hashable:
    """A saved program keeps ties as shared memory, not as one object."""
    if stood_for(tensor) is not None:
        return id(tensor.untyped_storage())
    if not has_memory(tensor):
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
