"""The example that a model is traced on: its tensors, their names and their symbolic axes."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from gradsmith.errors import InvalidTypeError, InvalidValueError, ShapeError
from gradsmith.frontends.dynamic import BATCH, Dynamic, require_inputs
from gradsmith.frontends.torch.lengths import SizeUse
from gradsmith.ops.attributes import wrap_axis


class Input(NamedTuple):
    name: str
    tensor: torch.Tensor
    axes: dict[int, str]  # the symbolic ones


class Example:
    """Arguments of `forward`. The tensors among them are inputs, and the rest are constants."""

    def __init__(self, model: torch.nn.Module, arguments: Any, dynamic: Dynamic) -> None:
        self._by_keyword = isinstance(arguments, Mapping)
        if isinstance(arguments, torch.Tensor | np.ndarray):
            arguments = (arguments,)
        if not isinstance(arguments, Mapping | tuple | list):
            raise InvalidTypeError(
                f"example_inputs is a tuple or a dict of arguments, not {type(arguments).__name__}"
            )
        named = dict(arguments) if isinstance(arguments, Mapping) else _named(model, arguments)
        found, self._structure = pytree.tree_flatten_with_path(named)
        self._leaves: list[Any] = []
        tensors: dict[str, torch.Tensor] = {}
        for path, leaf in found:
            leaf = torch.from_numpy(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf
            if isinstance(leaf, torch.Tensor):
                name = "_".join(str(key).strip("[].'") for key in path)
                if name in tensors:
                    raise InvalidValueError(f"two inputs would be named {name}", hint="rename one")
                tensors[name] = leaf.detach()
            self._leaves.append(leaf)
        if not tensors:
            raise InvalidValueError("example_inputs holds no tensor")
        self.inputs = _inputs(tensors, dynamic)
        self.size_use = SizeUse()

    @property
    def constants(self) -> list[Any]:
        return [leaf for leaf in self._leaves if not isinstance(leaf, torch.Tensor)]

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments, with `tensors` for the inputs."""
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        named = pytree.tree_unflatten(leaves, self._structure)
        return ([], named) if self._by_keyword else (list(named.values()), {})

    def tensors(self, sizes: Mapping[str, int] | None = None) -> tuple[torch.Tensor, ...]:
        """Copies of the inputs, cut or repeated to `sizes`. Other symbolic axes are at least 2, or
        PyTorch could not tell them from axes that broadcast."""
        copies = []
        for _, tensor, axes in self.inputs:
            for axis, name in axes.items():
                size = (sizes or {}).get(name, max(tensor.shape[axis], 2))
                if size != tensor.shape[axis]:
                    rows = torch.arange(size, device=tensor.device) % tensor.shape[axis]
                    tensor = tensor.index_select(axis, rows)
            copies.append(tensor.clone(memory_format=torch.contiguous_format))
        return tuple(copies)


def _named(model: torch.nn.Module, arguments: Sequence[Any]) -> dict[str, Any]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"input_{position}" for position in range(len(names), len(arguments))]
    return dict(zip(names, arguments, strict=False))


def _inputs(tensors: Mapping[str, torch.Tensor], dynamic: Dynamic) -> list[Input]:
    require_inputs(dynamic, tensors)
    inputs = [Input(name, x, _axes(x, dynamic.get(name, {}))) for name, x in tensors.items()]
    first: dict[str, tuple[str, int]] = {}
    for name, tensor, axes in inputs:
        for axis, dim in axes.items():
            source, size = first.setdefault(dim, (name, tensor.shape[axis]))
            if size == 0:
                raise ShapeError(f"the example of {name} is empty")
            if tensor.shape[axis] != size:
                raise ShapeError(
                    f"{dim} is {size} in {source} but {tensor.shape[axis]} in {name}",
                    hint=f'rename the axis, or fix it: dynamic={{"{name}": {{{axis}: None}}}}',
                )
    return inputs


def _axes(tensor: torch.Tensor, given: Mapping[int, str | None]) -> dict[int, str]:
    axes = {wrap_axis(axis, tensor.ndim): name for axis, name in given.items()}
    if tensor.ndim and BATCH not in axes.values():
        axes.setdefault(0, BATCH)
    return {axis: name for axis, name in sorted(axes.items()) if name is not None}
