"""Losses, optimizers and schedules, and the trainer that compiles them into one step."""

from importlib import import_module
from typing import Any

__all__ = ["AppendLoss", "SetupTrainer", "Trainer", "loss", "optimizer", "schedule"]

# Loaded on first use, so that writing a loss or an optimizer does not load LLVM.
_HOMES = {
    "AppendLoss": "gradsmith.relax.append_loss",
    "SetupTrainer": "gradsmith.relax.setup_trainer",
    "Trainer": "gradsmith.training.trainer",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
