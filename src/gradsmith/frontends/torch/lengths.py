"""Keeping the sizes of a model's inputs symbolic through its Python, or saying where that ends."""

import builtins
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.torch.frames import current_line


class LengthError(UnsupportedError):
    """The model has called `len` on a tensor with a symbolic size, which Python makes an int."""


class _Lengths(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.Tensor.__len__ and isinstance(result, torch.SymInt):
            raise LengthError("len() of a tensor fixes its size", where=current_line())
        return result


class SizeUse:
    """What the traces of one model have shown of how its Python uses sizes."""

    def __init__(self) -> None:
        self.calls_len = False
        # The line that has fixed an axis, by the position of its input and the axis.
        self.fixed_at: dict[tuple[int, int], str | None] = {}

    @contextmanager
    def watching(self, inputs: Sequence[torch.Tensor]) -> Iterator[None]:
        """Until `calls_len` is set, `len` of a symbolic tensor raises `LengthError`.

        Replacing a builtin slows all of a trace, so that is only for the models that need it.
        """
        plain = len

        def symbolic(x: Any) -> Any:
            return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else plain(x)

        lengths = patch.object(builtins, "len", symbolic) if self.calls_len else _Lengths()
        with self._noting_fixed_axes(inputs), lengths:
            yield

    def _noting_fixed_axes(self, inputs: Sequence[torch.Tensor]) -> AbstractContextManager[Any]:
        sizes = {
            (position, axis): size.node
            for position, tensor in enumerate(inputs)
            for axis, size in enumerate(tensor.shape)
            if isinstance(size, torch.SymInt)
        }
        if not sizes:
            return nullcontext()
        shapes = next(iter(sizes.values())).shape_env
        original = shapes._set_replacement

        def replace(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            for place, size in sizes.items():
                if (
                    place not in self.fixed_at
                    and size._expr.xreplace(shapes.replacements).is_number
                ):
                    self.fixed_at[place] = current_line()

        return patch.object(shapes, "_set_replacement", replace)
