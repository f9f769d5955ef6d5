"""Finding out whether a trace in train mode leaves anything unknown about eval mode."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from inspect import getattr_static
from typing import Any
from unittest.mock import patch

import torch
from torch import fx, nn

# All that these do with their mode is hand it to one op, whose conversion knows both modes.
_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_DROPOUTS = {kind.forward.__code__ for kind in _LAYERS}
_MODE_ARGUMENTS = ("train", "training", "use_input_stats", "dropout", "dropout_p")


class ModeWatch:
    """`matters` says whether eval mode may differ in anything but what dropout layers give."""

    def __init__(self, model: nn.Module) -> None:
        self._switched = set(map(id, model.modules()))  # any other keeps its mode
        kinds = set(map(type, model.modules()))
        self.matters = any(getattr_static(kind, "training", None) is not None for kind in kinds)
        self._is_handed_on = self._has_dropped = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        def read(module: nn.Module) -> bool:
            training: bool = vars(module)["training"]
            if sys._getframe(1).f_code in _DROPOUTS:
                self._is_handed_on = training and id(module) in self._switched
            else:
                self.matters |= id(module) in self._switched
            return training

        def write(module: nn.Module, training: bool) -> None:
            vars(module)["training"] = training
            self.matters |= id(module) in self._switched

        with patch.object(nn.Module, "training", property(read, write), create=True):
            yield

    def note(self, node: fx.Node) -> None:
        target: Any = node.target
        # In eval mode dropout gives its very input, so a later write may reach both.
        self.matters |= self._has_dropped and target._schema.is_mutable
        if is_in_train_mode(node):  # unless a layer gave it that mode, it keeps it in eval mode
            self.matters |= not self._is_handed_on
            self._is_handed_on, self._has_dropped = False, True


def is_in_train_mode(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    given = [node.kwargs.get(name) for name in _MODE_ARGUMENTS] if node.kwargs else []
    return any(given) or any(
        node.args[n] for n in _mode_positions(node.target) if n < len(node.args)
    )


@cache
def _mode_positions(target: Any) -> list[int]:
    return [n for n, each in enumerate(target._schema.arguments) if each.name in _MODE_ARGUMENTS]
