"""PyTorch's settings for the thread, which a trace must leave as it finds them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch

_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "the gradient mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "autocast": (
        partial(torch.is_autocast_enabled, "cpu"),
        partial(torch.set_autocast_enabled, "cpu"),
    ),
}


@contextmanager
def keeping_settings(refuse: Callable[[str, str], NoReturn]) -> Iterator[None]:
    before = {name: read() for name, (read, _) in _SETTINGS.items()}
    # Autocast's cache would give the trace casts of earlier weights, and keep the trace's fakes.
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caches)
        changed = [name for name, (read, _) in _SETTINGS.items() if read() != before[name]]
        for name in changed:
            _SETTINGS[name][1](before[name])
    if changed:
        refuse(f"it leaves {changed[0]} changed", "set that outside the step, or set it back")
