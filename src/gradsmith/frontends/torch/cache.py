"""Imports on disk, without their weights."""

import io
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from gradsmith.driver.cache import cache_folder
from gradsmith.frontends.torch.digest import Digest, OpaqueError
from gradsmith.frontends.torch.entries import find_entry, keep_entry
from gradsmith.frontends.torch.examples import Example
from gradsmith.frontends.torch.reads import collecting_reads
from gradsmith.frontends.torch.sharing import overlapping
from gradsmith.frontends.torch.weights import arrays_of
from gradsmith.ir import IRModule


def cached_import(
    model: torch.nn.Module, example: Example, convert: Callable[[], IRModule]
) -> IRModule:
    """What `convert` gives, or gave for a model that differed only in the values of its weights."""
    try:
        digest = _digest(model, example) if cache_folder() else None
    except OpaqueError:
        digest = None
    if digest is None:
        return convert()
    if (found := find_entry(digest.key, lambda: digest)) is not None:
        return _load(found.data, model)
    with collecting_reads() as reads:
        module = convert()
    with suppress(OpaqueError):
        if reads.is_complete:
            keep_entry(digest.key, reads, digest.with_reads(reads), _dump(module))
    return module


def _digest(model: torch.nn.Module, example: Example) -> Digest | None:
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    if any(x.layout != torch.strided for x in tensors.values()):
        return None
    if overlapping(tensors):  # the graph would depend on where they lie
        return None
    saved = [
        buffer
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    ]
    inputs = [(name, tuple(x.shape), x.dtype, x.device, axes) for name, x, axes in example.inputs]
    arguments = example.arguments([...] * len(inputs))  # type: ignore[list-item]
    storages: dict[Any, int] = {}  # a stand-in is tied to another by its storage
    ties = [storages.setdefault(x.untyped_storage(), len(storages)) for x in tensors.values()]
    return Digest([*model.parameters(), *saved], model, inputs, arguments, ties)


def _dump(module: IRModule) -> bytes:
    names = {id(weight.array): name for name, weight in module.weights.items()}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return names.get(id(value))

    pickle.dump(list(module.weights), file := io.BytesIO())
    Pickler(file).dump(module)
    return file.getvalue()


def _load(data: bytes, model: torch.nn.Module) -> IRModule:
    tensors: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
    tensors.update(model.named_buffers(remove_duplicate=False))
    file = io.BytesIO(data)
    arrays = arrays_of({name: tensors[name] for name in pickle.load(file)})

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return arrays[name]

    module: IRModule = Unpickler(file).load()
    return module
