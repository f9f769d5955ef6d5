"""A stand-in for a Python number that differs from call to call, to see what depends on it."""

import math
import operator
from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_CONVERSIONS = ("int", "float", "index", "hash", "round", "floor", "ceil", "trunc", "array")


class Unknown:
    """A number strictly between `low` and `high`, of which `sample` is one value.

    It may be stored, printed and combined with other numbers. A comparison that its bounds leave
    open is put to `branch`, with the sample's answer. The tensors that are computed from it go
    to `spread`, if that is given. Any other use calls `escape`.
    """

    def __init__(
        self,
        sample: Any,
        branch: Callable[[bool], bool],
        escape: Callable[[], NoReturn],
        low: float = -math.inf,
        high: float = math.inf,
        spread: Callable[[Any], None] | None = None,
    ) -> None:
        self._sample, self._branch, self._escape = sample, branch, escape
        self._low, self._high, self._spread = low, high, spread

    def __bool__(self) -> bool:
        return self._compared(operator.ne, 0)

    def __neg__(self) -> Any:
        return self._combined(operator.mul, -1)

    def __abs__(self) -> "Unknown":
        return self._derived(abs(self._sample))

    def __repr__(self) -> str:
        return str(self._sample)

    def __format__(self, spec: str) -> str:
        return format(self._sample, spec)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = next(x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, cls))
        if first._spread is None:
            first._escape()
        args, kwargs = pytree.tree_map_only(cls, lambda x: x._sample, (args, kwargs or {}))
        result = func(*args, **kwargs)
        first._spread(args[0] if result is None else result)
        return result

    def _derived(self, sample: Any) -> "Unknown":
        return Unknown(sample, self._branch, self._escape, spread=self._spread)

    def _number(self, other: Any) -> Any:
        if isinstance(other, Unknown):
            return other._sample
        return other if isinstance(other, Real) else self._escape()

    def _combined(self, function: Callable[[Any, Any], Any], other: Any) -> Any:
        if torch.is_tensor(other):
            return self.__torch_function__(function, (), (self, other))
        return self._derived(function(self._sample, self._number(other)))

    def _compared(self, function: Callable[[Any, Any], Any], other: Any) -> bool:
        if other is None:
            return function is operator.ne
        answer = bool(function(self._sample, bound := self._number(other)))
        settled = not isinstance(other, Unknown) and not self._low < bound < self._high
        return answer if settled else self._branch(answer)


def _define_arithmetic(name: str) -> None:
    function = getattr(operator, name)
    setattr(Unknown, f"__{name}__", lambda x, y: x._combined(function, y))
    setattr(Unknown, f"__r{name}__", lambda x, y: x._combined(lambda a, b: function(b, a), y))


def _define_comparison(name: str) -> None:
    setattr(Unknown, f"__{name}__", lambda x, y: x._compared(getattr(operator, name), y))


for _name in _ARITHMETIC:
    _define_arithmetic(_name)
for _name in _COMPARISONS:
    _define_comparison(_name)
for _name in _CONVERSIONS:
    setattr(Unknown, f"__{_name}__", lambda x, *_, **__: x._escape())
