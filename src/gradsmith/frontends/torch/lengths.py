"""Keeping the sizes of a model's inputs symbolic through its Python, or saying where that ends."""

import builtins
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, cast
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.torch.frames import current_line, package_of
from gradsmith.frontends.torch.ranges.tracing import SymbolicRanges

_TRACERS = ("torch", "gradsmith")  # which take `Rows` for the one item that it is
_JOINS = (torch.cat, torch.concat, torch.concatenate, torch.stack)


class LengthError(UnsupportedError):
    """The model's Python counts the rows of a tensor with a symbolic size, or lists them."""


class FixedAxisError(UnsupportedError):
    """The trace of a model holds for only one size of an axis that was to be symbolic."""


@dataclass(frozen=True, eq=False)
class Rows:
    """The one item of `list(x)` that stands for all. It can only be joined again, or returned."""

    whole: torch.Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        axis = (*args[1:], *(kwargs or {}).values(), 0)[0]
        if func in _JOINS and args and isinstance(axis, int):
            (rows,) = args[0]
            if func is torch.stack:
                return rows.whole.movedim(0, axis).clone()
            axis %= rows.whole.ndim - 1
            return rows.whole.movedim(0, axis).flatten(axis, axis + 1).clone()
        return NotImplemented


class _Lengths(TorchFunctionMode):
    def __init__(self, use: "SizeUse") -> None:
        super().__init__()
        self._use = use
        self._listed: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        use, unbinds = self._use, func is torch.Tensor.unbind and args[1:] == (0,)
        if (unbinds or func is torch.Tensor.__len__) and _has_symbolic_rows(args[0]):
            if not use.calls_len:
                raise LengthError("counting a tensor's rows fixes its size", where=current_line())
            if unbinds and use.may_list_rows:
                use.lists_rows, self._listed = True, args[0]
                return (Rows(args[0]),)
            if args[0] is self._listed:  # `list` goes on to ask how much room to make
                self._listed = None
                return 1
        return func(*args, **kwargs or {})


def _has_symbolic_rows(x: torch.Tensor) -> bool:
    return x.ndim > 0 and isinstance(x.shape[0], torch.SymInt)


class SizeUse:
    """What the traces of one model have shown of how its Python uses sizes."""

    def __init__(self) -> None:
        self.calls_len = False
        # A trace that has made `Rows` is wrong if the model goes through them one by one.
        self.may_list_rows, self.lists_rows = True, False
        self.has_loops = False  # whether to trace a loop over a symbolic `range` as one
        # The line that has fixed an axis, by the position of its input and the axis.
        self.fixed_at: dict[tuple[int, int], str | None] = {}

    @contextmanager
    def watching(self, inputs: Sequence[torch.Tensor]) -> Iterator[None]:
        """Until `calls_len` is set, counting a symbolic tensor's rows raises `LengthError`.

        Replacing a builtin slows all of a trace, so that is only for the models that need it.
        """
        plain = len

        def symbolic(x: Any) -> Any:
            if isinstance(x, torch.Tensor) and x.ndim:
                return x.shape[0]
            if (
                self.lists_rows
                and type(x) in (list, tuple)
                and package_of(sys._getframe(1)) not in _TRACERS
            ):
                return sum(each.whole.shape[0] if type(each) is Rows else 1 for each in x)
            return plain(x)

        lengths = patch.object(builtins, "len", symbolic) if self.calls_len else nullcontext()
        ranges = SymbolicRanges().installed() if self.has_loops else nullcontext()
        with self._noting_fixed_axes(inputs), lengths, _Lengths(self), ranges:
            yield

    def _noting_fixed_axes(self, inputs: Sequence[torch.Tensor]) -> AbstractContextManager[Any]:
        sizes: dict[tuple[int, int], Any] = {
            (position, axis): cast(Any, size).node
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
