"""Tracing recurrent layers by their types alone.

To type the result of such a layer, PyTorch runs it step by step on fake tensors. That takes time in
proportion to the length, and fixes the length.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from gradsmith.frontends.torch.converters.recurrent import CELLS

_is_tracing = ContextVar("is_tracing", default=False)


@contextmanager
def whole_recurrent_layers() -> Iterator[None]:
    """A block in which recurrent layers, given fake tensors, do not go through their steps."""
    _install()
    token = _is_tracing.set(True)
    try:
        yield
    finally:
        _is_tracing.reset(token)


@cache
def _install() -> None:
    import_module("torch._decomp")  # registers the rules that ours stand in front of
    for kind in CELLS:
        target = getattr(torch.ops.aten, kind).input
        for key in (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd):
            target.py_kernels[key] = partial(_kernel, target.py_kernels[key])
        target._dispatch_cache.clear()


def _kernel(by_steps: Callable[..., Any], x: torch.Tensor, *rest: Any) -> Any:
    # A tracer that records the ops inside the layer needs the true ones.
    if not (_is_tracing.get() and is_fake(x) and get_proxy_mode() is None):
        return by_steps(x, *rest)
    start, weights, *_, both_ways, batch_first = rest
    starts = [start] if torch.is_tensor(start) else start
    y, *finals = fake_results(x.transpose(0, 1) if batch_first else x, starts, weights, both_ways)
    return y.transpose(0, 1) if batch_first else y, *finals


def fake_results(
    x: torch.Tensor, starts: Sequence[torch.Tensor], weights: Sequence[Any], both_ways: bool
) -> list[torch.Tensor]:
    """Tensors like a layer's outputs and last states, which autograd sees come from its inputs."""
    sources = [each for each in (x, *starts, *weights) if each.requires_grad]
    link = sum((each.sum() for each in sources), x.new_zeros(()))
    output = (*x.shape[:2], starts[0].shape[2] * (1 + both_ways))
    return [x.new_empty(shape) + link for shape in (output, *(each.shape for each in starts))]
