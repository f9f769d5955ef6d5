"""Batch norm with `momentum=None`, which reads its count of batches into Python."""

import sys
from traceback import walk_stack
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode


def _is_called_by_batch_norm() -> bool:
    frames = (frame.f_code for frame, _ in walk_stack(sys._getframe(1)))
    caller = next(code for code in frames if code.co_name != "__torch_function__")
    return caller is _BatchNorm.forward.__code__


class CumulativeAverages(TorchFunctionMode):
    """Tells the layer that its count is 1, so that it gives the batch's own statistics, and then
    moves the running ones toward them by the true count."""

    _count: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__float__ and _is_called_by_batch_norm():
            self._count = args[0]
            return 1.0
        if func is not torch.nn.functional.batch_norm or self._count is None:
            return func(*args, **kwargs or {})
        count, self._count = self._count, None
        x, *running = args[:3]
        seen: Any = [torch.zeros_like(each) for each in running]
        y = func(x, *seen, *args[3:], **kwargs or {})
        for old, new in zip(running, seen, strict=True):
            old.add_((new - old).detach() / count)
        return y
