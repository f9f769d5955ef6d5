"""Tracing a loop over a symbolic `range` for three turns, with marks between them."""

import builtins
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.torch.frames import current_line, package_of
from gradsmith.frontends.torch.trees import leaves_of

TRACED_TURNS = 3
_range = range
_library: Any = torch.library.Library("gradsmith_loop", "DEF")  # type: ignore[no-untyped-call]


class UnevenLoopError(UnsupportedError):
    """A loop over a symbolic size whose turns cannot be shown to be alike."""


def _op(schema: str, alike: Callable[..., Any]) -> Any:
    """An op that is only ever traced. `alike` gives a value of its type."""
    name = _library.define(schema)
    _library.impl(name, alike, "CompositeImplicitAutograd")
    return getattr(torch.ops.gradsmith_loop, name).default


# Turn 1 or 2 of `count` starts, or with 3 the loop ends.
MARK = _op("mark(Tensor anything, int turn, SymInt count) -> ()", lambda *_: None)
# The slice of `x` for this turn, which in turn 1 is at `first`.
CURRENT = _op(
    "current(Tensor x, int axis, int first) -> Tensor", lambda x, axis, _: x.select(axis, 0).clone()
)
# What turns 1, 2 and the rest of `count` make, stacked.
COLLECTED = _op(
    "collected(Tensor first, Tensor second, SymInt count) -> Tensor",
    lambda _, y, count: y.expand(count, *y.shape).clone(),
)
torch.fx.node.has_side_effect(MARK)


def _refuse(reason: str) -> NoReturn:
    raise UnevenLoopError(reason, where=current_line())


class _Turn:
    """The loop's variable in a turn after the first. In turn 1 it is `least`."""

    def __init__(self, least: int, loop: object) -> None:
        self.least, self.loop = least, loop

    def __add__(self, other: Any) -> "_Turn":
        return _Turn(self.least + other, self.loop) if type(other) is int else self._used()

    __radd__ = __add__

    def __sub__(self, other: Any) -> "_Turn":
        return self.__add__(-other)

    def _exceeds(self, bound: Any) -> bool:
        return True if type(bound) is int and self.least > bound else self._used()

    __gt__ = __ne__ = _exceeds

    def __ge__(self, bound: Any) -> bool:
        return self._exceeds(bound - 1)

    def __lt__(self, bound: Any) -> bool:
        return not self >= bound

    def __eq__(self, bound: Any) -> bool:
        return not self._exceeds(bound)

    __le__ = __eq__

    def __bool__(self) -> bool:
        return self._exceeds(0)

    def _used(self, *_: Any) -> NoReturn:
        _refuse("its variable is used other than to index a tensor")

    __index__ = __int__ = __float__ = __hash__ = __str__ = __format__ = _used
    __mul__ = __rmul__ = __rsub__ = __mod__ = __floordiv__ = __truediv__ = __neg__ = _used


def _plain_locals(frame: FrameType) -> dict[str, Any]:
    return {name: x for name, x in frame.f_locals.items() if isinstance(x, int | float | str)}


class SymbolicRanges(TorchFunctionMode):
    """Turns reads at the loop's variable, and joins of what its turns make, into the ops above."""

    def __init__(self) -> None:
        super().__init__()
        self._running: tuple[object, int, Any] | None = None  # the loop, its turn and its count
        self._made: dict[int, tuple[torch.Tensor, Any]] = {}  # by id, each with `_running`

    @contextmanager
    def installed(self) -> Iterator[None]:
        mode = self

        class Replacement(type):
            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, _range)

            def __call__(cls, *args: Any) -> Any:
                if args and isinstance(args[-1], torch.SymInt) and mode._running is None:
                    start, frame = args[:-1] or (0,), sys._getframe(1)
                    is_plain = len(start) == 1 and type(start[0]) is int
                    if is_plain and package_of(frame) not in ("torch", "gradsmith"):
                        return mode._turns(start[0], args[-1], frame)
                return _range(*args)

        with patch.object(builtins, "range", Replacement("range", (), {})), self:
            yield

    def _turns(self, start: int, stop: Any, frame: FrameType) -> Iterator[Any]:
        if stop <= start:
            return
        yield start
        loop, count, before = object(), stop - start - 1, _plain_locals(frame)
        for turn in (1, 2, 3):
            MARK(torch.empty(0), turn, count)
            self._running = None if turn == 3 else (loop, turn, count)
            if any(before.get(name) != x for name, x in _plain_locals(frame).items()):
                _refuse("a Python number changes from turn to turn")
            if self._running:
                yield _Turn(start + 1, self._running)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__getitem__":
            result = self._indexed(*args)
        elif name in ("stack", "cat", "concat", "concatenate") and args and not self._running:
            result = self._joined(func, *args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if self._running:
            given = set(map(id, leaves_of(args)))
            made = (x for x in leaves_of(result) if torch.is_tensor(x) and id(x) not in given)
            self._made.update({id(x): (x, self._running) for x in made})
        return result

    def _indexed(self, x: torch.Tensor, index: Any) -> torch.Tensor:
        entries = list(index) if isinstance(index, tuple) else [index]
        for position, entry in enumerate(entries):
            turn = entry.start if isinstance(entry, slice) else entry
            if not isinstance(turn, _Turn):
                continue
            is_single = turn is entry or (
                isinstance(entry.stop, _Turn) and entry.stop.least == turn.least + 1
            )
            before, after = entries[:position], entries[position + 1 :]
            others = (each for each in before + after if each is not None and each is not ...)
            is_basic = all(type(each) in (int, slice, torch.SymInt) for each in others)
            if turn.loop is not self._running or turn.least < 0 or not (is_single and is_basic):
                _refuse("its variable indexes a tensor other than as x[:, t] or x[:, t : t + 1]")
            if any(each is ... for each in before):
                axis = x.ndim - 1 - sum(each is not None for each in after)
            else:
                axis = sum(each is not None for each in before)
            kept = [] if turn is entry else [None]
            part: torch.Tensor = CURRENT(x, axis, turn.least)[(*before, *kept, *after)]
            return part
        return x[index]

    def _joined(self, func: Any, tensors: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        turns = [self._made.get(id(x), (None, (None, 0, 0)))[1] for x in tensors]
        at = next((n for n, (_, turn, _) in enumerate(turns) if turn == 1), None)
        if at is None or at + 1 == len(turns) or turns[at + 1][0] is not turns[at][0]:
            return func(tensors, *args, **kwargs)
        axis = args[0] if args else kwargs.get("dim", kwargs.get("axis", 0))
        rest = COLLECTED(tensors[at], tensors[at + 1], turns[at][2])
        before, after = tensors[:at], tensors[at + 2 :]
        if func is torch.stack:
            before, after = ([x.unsqueeze(axis) for x in each] for each in (before, after))
            rest = rest.movedim(0, axis)
        else:
            axis %= tensors[at].ndim
            rest = rest.movedim(0, axis).flatten(axis, axis + 1)
        return torch.cat([*before, rest, *after], axis)
