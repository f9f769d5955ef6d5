"""Telling a PyTorch loss from one of our ops, without importing PyTorch for those who lack it."""

import sys
from typing import Any

from gradsmith.errors import Error, UnsupportedError


def is_from_torch(loss: Any) -> bool:
    """Whether `loss` is a torch module or one of PyTorch's functions."""
    if "torch" not in sys.modules or isinstance(loss, type):
        return False
    package = str(getattr(getattr(loss, "func", loss), "__module__", "")).partition(".")[0]
    return package == "torch" or isinstance(loss, sys.modules["torch"].nn.Module)


def more_telling(on_ours: Exception, on_torch: Error) -> Exception:
    """The error to report for a function that works on neither kind of tensor."""
    if isinstance(on_torch, UnsupportedError):  # it runs in PyTorch, but cannot be imported
        return on_torch
    cause = on_torch.__cause__
    is_its_own = type(cause) is type(on_ours) and str(cause) == str(on_ours)
    uses_our_ops = isinstance(on_ours, Error) and "torch" not in on_ours.message
    return on_ours if is_its_own or uses_our_ops else on_torch
