"""Watching a model run in PyTorch: what it writes to, and how each result was computed."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from gradsmith.frontends.torch.inference import QuickMode
from gradsmith.frontends.torch.snapshot import LARGEST_COPY

_OVERWRITES = (
    "copy_", "fill_", "zero_", "uniform_", "normal_", "bernoulli_", "random_", "exponential_",
    "cauchy_", "geometric_", "log_normal_",
)  # fmt: skip


def _dense(*values: Any) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves(values)
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.layout == torch.strided]


@cache
def _may_write(func: Any) -> bool:
    has_mode = any(each.name == "training" for each in func._schema.arguments)
    return (func._schema.is_mutable or has_mode) and torch.Tag.inplace_view not in func.tags


def _written(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if not _may_write(func):
        return []
    declared = func._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    names = [each.name for each in declared if each.is_write]
    if given.get("training"):  # batch norm does not declare these
        names += ["running_mean", "running_var"]
    return _dense([given.get(name) for name in names])


class _Journal(QuickMode):
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._intact = {id(storage := x.untyped_storage()): storage for x in tensors}
        self.saved: list[tuple[Any, Any]] = []

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        for x in _written(func, args, kwargs):
            if (storage := self._intact.pop(id(x.untyped_storage()), None)) is not None:
                self.saved.append((storage, storage.clone()))  # type: ignore[no-untyped-call]
        return func(*args, **kwargs)


@contextmanager
def undoing_writes(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Give `tensors` their elements back afterwards. Only those that are written are copied."""
    held = [(x, x.data) for x in _dense(list(tensors))]
    journal = _Journal([x for x, _ in held])
    try:
        with journal:
            yield
    finally:
        for storage, saved in journal.saved:
            storage.resize_(saved.size()).copy_(saved)
        for x, data in held:
            if not x.is_set_to(data):
                x.data = data


@contextmanager
def backed_up(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """`undoing_writes` for code that is being traced, whose ops we cannot watch."""
    small = [x for x in _dense(list(tensors)) if x.nbytes <= LARGEST_COPY and not x.is_inference()]
    copies = [(x, x.detach().clone()) for x in small if not x.is_meta]
    try:
        yield
    finally:
        for x, saved in copies:
            if not torch.isclose(x, saved, rtol=0, atol=0, equal_nan=True).all():
                x.data.copy_(saved)


class _Source(NamedTuple):
    formula: int  # a hash
    varies: bool  # from call to call


class Dataflow(TorchDispatchMode):
    """Value numbering: tensors have the same fingerprint if the same ops made them from the same
    sources. A tensor that depends on no source is a constant, and is known by its elements."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sources: Any = WeakIdKeyDictionary()

    def name(self, tensors: Any, name: Hashable, varies: bool = True) -> None:
        """Make `tensors` sources."""
        for index, x in enumerate(_dense(tensors)):
            self._sources[x.untyped_storage()] = _Source(hash((name, index)), varies)

    def age(self) -> None:
        """Tell what is left of earlier calls from what the next one computes."""
        for storage, source in list(self._sources.items()):
            if source.varies:
                self._sources[storage] = _Source(hash((source, "earlier")), True)

    def fingerprint(self, x: Any) -> Hashable:
        if not isinstance(x, torch.Tensor):
            return "a generator" if isinstance(x, torch.Generator) else repr(x)
        if x.layout != torch.strided:
            return x.shape
        if source := self._sources.get(x.untyped_storage()):
            return source, x.shape, x.stride(), x.storage_offset(), x.requires_grad
        data = x.detach().cpu().clone(memory_format=torch.contiguous_format)
        return x.shape, x.dtype, hash(data.view(-1).view(torch.uint8).numpy().tobytes())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        written = _written(func, args, kwargs)
        replaced = name in _OVERWRITES and args[0].nbytes == args[0].untyped_storage().nbytes()
        shape_only = replaced or name.endswith("_like") or name.startswith("new_")
        operands = pytree.tree_leaves((args[1:] if shape_only else args, kwargs))
        sources = [s for x in _dense(operands) if (s := self._sources.get(x.untyped_storage()))]
        random = torch.Tag.nondeterministic_seeded in func.tags
        if not sources and not random and "empty" not in name:
            for x in written:
                self._sources.pop(x.untyped_storage(), None)
            return func(*args, **kwargs)
        formula = hash((func, *map(self.fingerprint, operands)))
        result = func(*args, **kwargs)
        self.name((result, written), formula, random or any(each.varies for each in sources))
        return result
