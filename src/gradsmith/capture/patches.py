"""Python's and PyTorch's functions that no mode sees, as a trace needs them."""

from __future__ import annotations

import builtins
import logging
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor

from gradsmith.capture.arrays import TracedArray
from gradsmith.capture.autograd import Autograd
from gradsmith.capture.effects import Effects
from gradsmith.capture.numbers import PYTHON_MATH, Number
from gradsmith.capture.python.bytecode import Author, author_of, is_program
from gradsmith.capture.python.observer import unobserved
from gradsmith.capture.python.snapshot import HeapSnapshot
from gradsmith.capture.tensors import Tensors
from gradsmith.frontends.torch.experts import inferring_grouped_products
from gradsmith.frontends.torch.patching import for_this_thread

_INTEGER_SAMPLERS = (torch.randint, torch.randint_like)


def _unparsed(function: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's parser asks a bound for its value, even though the tracer then takes the call."""
    if not any(type(x) is Number for x in (*args, *kwargs.values())):
        return function(*args, **kwargs)
    return torch.overrides.handle_torch_function(function, (), *args, **kwargs)


def _checked(original: Any, kind: type, condition: Any, message: Any) -> Any:
    """`torch._check` and its kin take nothing but a plain or a symbolic bool."""
    return original(kind, bool(condition) if type(condition) is Number else condition, message)


class Patches:
    def __init__(
        self, tensors: Tensors, autograd: Autograd, snapshot: HeapSnapshot, effects: Effects
    ) -> None:
        self._tensors, self._autograd, self._effects = tensors, autograd, effects
        self._snapshot, self._thread = snapshot, threading.get_ident()
        self.math = {function: self._math(name) for name, function in PYTHON_MATH.items()}
        # Builtins stay as they are for all other code. The observer puts these in a line's way.
        shims: dict[str, Any] = {
            "float": lambda *args: self._converted(float, *args),
            "int": lambda *args, **kwargs: self._converted(int, *args, **kwargs),
            "len": lambda x: x.shape[0] if isinstance(x, FakeTensor) and x.ndim else len(x),
            "print": self._print,
            "getattr": self._naming(getattr, snapshot.load),
            "hasattr": self._naming(hasattr, snapshot.load),
            "setattr": self._naming(setattr, snapshot.note_stored),
        }
        self.shims = {name: self._shim(vars(builtins)[name], own) for name, own in shims.items()}

    @contextmanager
    def installed(self) -> Iterator[None]:
        replacements = [
            (torch, "from_numpy", for_this_thread(torch.from_numpy, self._from_numpy)),
            *((torch, f.__name__, for_this_thread(f, _unparsed)) for f in _INTEGER_SAMPLERS),
            (torch, "_check_with", for_this_thread(torch._check_with, _checked)),
            (FakeTensor, "__repr__", for_this_thread(FakeTensor.__repr__, self._repr)),
            (torch.SymInt, "__repr__", for_this_thread(torch.SymInt.__repr__, self._size_repr)),
            (torch.SymFloat, "__repr__", for_this_thread(torch.SymFloat.__repr__, self._size_repr)),
            # It logs a traceback of every error that it is about to raise.
            (logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
            # It logs each guard on a size, which would pass for the step's own logging.
            (logging.getLogger("torch.__trace"), "disabled", True),
            *((math, name, self.math[each]) for name, each in PYTHON_MATH.items()),
        ]
        with self._autograd.rules.installed(), inferring_grouped_products(), ExitStack() as stack:
            for owner, name, value in replacements:
                stack.enter_context(patch.object(owner, name, value))
            yield

    def _shim(self, builtin: Any, own: Any) -> Callable[..., Any]:
        """Other threads that run in the line's module find the shim too."""

        def shim(*args: Any, **kwargs: Any) -> Any:
            return (own if threading.get_ident() == self._thread else builtin)(*args, **kwargs)

        return shim

    def _print(self, *args: Any, **kwargs: Any) -> None:
        """Containers and the program's objects are put into words now, before they change."""

        def shown(x: Any) -> Any:
            is_own = author_of(type(x).__module__) is Author.PROGRAM and not torch.is_tensor(x)
            changes = (is_own or isinstance(x, dict | list)) and self._snapshot.place_of(x)
            return str(x) if changes else x

        self._effects.defer(print, *map(shown, args), **kwargs)

    def _size_repr(self, original: Any, size: Any) -> Any:
        if not is_program(sys._getframe(2)):
            return original(size)
        with unobserved():
            return repr(Number(self._tensors.recording.size(size), self._tensors.context))

    def _from_numpy(self, original: Any, array: Any) -> Any:
        return array.tensor if type(array) is TracedArray else original(array)

    def _repr(self, original: Any, tensor: Any) -> Any:
        known = self._tensors.is_known(tensor)
        return self._effects.text(tensor, repr) if known else original(tensor)

    def _converted(self, kind: type, *args: Any, **kwargs: Any) -> Any:
        number: Any = self._number(args[0]) if len(args) == 1 and not kwargs else None
        if number is None:
            return kind(*args, **kwargs)
        with unobserved():
            return number + 0.0 if kind is float else math.trunc(number)

    def _math(self, name: str) -> Callable[..., Any]:
        original = PYTHON_MATH[name]

        @wraps(original)
        def function(*args: Any) -> Any:
            if not any(type(x) is Number or isinstance(x, torch.Tensor) for x in args):
                return original(*args)
            if threading.get_ident() != self._thread:
                return original(*args)
            numbers = [self._number(x) for x in args]
            operands = [x if n is None else n for x, n in zip(args, numbers, strict=True)]
            return next(n for n in numbers if n is not None).math(name, *operands)

        return function

    def _number(self, value: Any) -> Number | None:
        if isinstance(value, torch.Tensor):
            return self._tensors.item(value)
        return value if type(value) is Number else None

    def _naming(self, builtin: Any, note: Callable[[list[str]], None]) -> Callable[..., Any]:
        def shim(holder: Any, name: str, *rest: Any) -> Any:
            with unobserved():
                note([name])
                self._snapshot.watch_attributes(holder)
                is_absent = isinstance(holder, ModuleType) and name not in vars(holder)
                if is_absent and builtin is not setattr and is_program(sys._getframe(2)):
                    has = partial(vars(holder).__contains__, name)
                    self._snapshot.reading(has, f"{holder.__name__}.{name}")
            return builtin(holder, name, *rest)

        return shim
