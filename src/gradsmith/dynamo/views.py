"""Outputs that share memory. Native code makes whole tensors, and PyTorch takes the views again."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from gradsmith.capture.ports import Ports
from gradsmith.capture.recording import Recording
from gradsmith.capture.tensors import Tensors, Traced
from gradsmith.ir import Dim, TensorType
from gradsmith.ir.dims import Atom, substitute


@dataclass(frozen=True)
class Size:
    dim: Dim

    def at(self, sizes: Mapping[Atom, Dim]) -> int:
        return int(substitute(self.dim, sizes))


@dataclass(frozen=True)
class _Like:
    """An operand of which only the type matters, as the second of `view_as`."""

    type: TensorType

    def at(self, sizes: Mapping[Atom, Dim]) -> torch.Tensor:
        shape = [Size(dim).at(sizes) for dim in self.type.shape]
        return torch.empty(shape, dtype=getattr(torch, self.type.dtype), device="cpu")


class ViewStep(NamedTuple):
    """One view op, with the operands after its first. Of several results it takes `position`."""

    op: Any
    operands: tuple[Any, Any]
    position: int
    is_tracked: bool

    def replay(self, base: torch.Tensor, sizes: Mapping[Atom, Dim]) -> Any:
        args, kwargs = pytree.tree_map_only((Size, _Like), lambda x: x.at(sizes), self.operands)
        with torch.set_grad_enabled(self.is_tracked):
            return pytree.tree_leaves(self.op(base, *args, **kwargs))[self.position]


class ViewTracker(Tensors):
    """A tracer that notes how each view was taken."""

    def __init__(self, recording: Recording, ports: Ports, context: Any) -> None:
        super().__init__(recording, ports, context)
        self.reshaped: set[Traced] = set()  # in place, so that their steps no longer lead to them
        self._sources: dict[Traced, tuple[Traced, ViewStep]] = {}

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = super().call(func, args, kwargs)
        if not args or not torch.is_tensor(args[0]) or not self.is_known(args[0]):
            return result
        source = self.of(args[0])
        if torch.Tag.inplace_view in func.tags:
            self.reshaped.add(source)
        for position, x in enumerate(pytree.tree_leaves(result)):
            if not torch.is_tensor(x) or not self.is_known(x):
                continue
            if (view := self.of(x)) is not source and view.plain.shares_with(source.plain):
                operands = pytree.tree_map(self._portable, (args[1:], kwargs))
                step = ViewStep(func, operands, position, torch.is_grad_enabled())
                self._sources.setdefault(view, (source, step))
        return result

    def _portable(self, operand: Any) -> Any:
        if isinstance(operand, torch.SymInt):
            return Size(self.recording.sizes.dim(operand))
        return _Like(self.of(operand).read().tensor_type) if torch.is_tensor(operand) else operand

    def lineage(self, view: Traced) -> list[Traced]:
        """The tensor that owns the memory of `view`, and then each view on the way to it."""
        found = [view]
        while found[-1] in self._sources:
            found.append(self._sources[found[-1]][0])
        return found[::-1]

    def step_to(self, view: Traced) -> ViewStep:
        return self._sources[view][1]
