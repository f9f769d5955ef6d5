"""Python numbers whose values differ from call to call, as scalars of the graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from gradsmith.ir import Expr, const
from gradsmith.ir.dtypes import is_float
from gradsmith.ops import op
from gradsmith.ops.primitives.arithmetic import as_dtype_of

DTYPES: dict[type, str] = {bool: "bool", int: "int64", float: "float64"}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = {
    "lt": op.less, "le": op.less_equal, "gt": op.greater, "ge": op.greater_equal, "eq": op.equal,
    "ne": op.not_equal,
}  # fmt: skip
MATH: dict[str, Callable[..., Expr]] = {
    "sqrt": op.sqrt, "exp": op.exp, "expm1": op.expm1, "log1p": op.log1p, "sin": op.sin,
    "cos": op.cos, "tanh": op.tanh, "erf": op.erf, "fabs": op.abs, "pow": op.power,
    "isnan": op.isnan, "isinf": op.isinf, "isfinite": lambda x: op.abs(x) < math.inf,
    "log": lambda x, base=None: op.log(x) if base is None else op.log(x) / op.log(base),
    "log2": lambda x: op.log(x) / math.log(2), "log10": lambda x: op.log(x) / math.log(10),
}  # fmt: skip


class NumberContext(Protocol):
    """What a number needs of its trace."""

    def decide(self, value: Expr) -> Any:
        """The value in this call, which every later call must then have too."""

    def shared(self, key: Any, make: Callable[[], Expr]) -> Expr:
        """`make()`, or what it gave before under `key`."""

    def size(self, value: Any) -> Expr:
        """A symbolic number of PyTorch's."""

    def text(self, value: Any, show: Callable[[Any], str]) -> str:
        """Text that stands for `show` of the value that a call has."""


class Number:
    """Arithmetic adds to the graph. Whatever needs the value itself has it checked at each call.

    It is no subclass of float, whose value native code would read without our knowing.
    """

    __slots__ = ("context", "kind", "value")
    __array_ufunc__ = None

    def __init__(self, value: Expr, context: NumberContext) -> None:
        self.kind: type = float if is_float(value.dtype) else bool if value.dtype == "bool" else int
        self.value, self.context = as_dtype_of(value, DTYPES[self.kind]), context

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For isinstance."""
        return self.kind

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Its presence lets PyTorch's parser take a number. The tracer's mode does the rest."""
        raise TypeError("a number from inside a compiled step is used after it")

    def decided(self) -> Any:
        return self.kind(self.context.decide(self.value))

    def apply(self, function: Callable[..., Expr], kind: type, *operands: Any) -> Any:
        """`function` of `operands`, which are numbers of any sort, all taken as `kind`."""
        values = [self._operand(each) for each in operands]
        if any(each is None for each in values):
            return NotImplemented
        dtype = DTYPES[kind]

        def make() -> Expr:
            pairs = (
                as_dtype_of(x, dtype) if isinstance(x, Expr) else const(x, dtype) for x in values
            )
            return function(*pairs)

        key = (function, kind, *(id(x) if isinstance(x, Expr) else repr(x) for x in values))
        return Number(self.context.shared(key, make), self.context)

    def _operand(self, other: Any) -> Any:
        if type(other) is Number:
            return other.value
        if isinstance(other, torch.SymInt | torch.SymFloat):
            return self.context.size(other)
        other = other.item() if isinstance(other, np.generic) else other
        return other if isinstance(other, int | float) else None

    def _binary(self, name: str, a: Any, b: Any) -> Any:
        real = any(isinstance(x, float | np.floating | torch.SymFloat) for x in (a, b))
        if name == "pow" and not real and not b >= 0:
            real = True
        if name == "pow" and not real:  # exact while the result is below 2**53
            return round(self.apply(op.power, float, a, b))
        function = _COMPARISONS.get(name) or getattr(operator, name)
        return self.apply(function, float if real or name == "truediv" else int, a, b)

    def __bool__(self) -> bool:
        truth = self if self.kind is bool else self._binary("ne", self, 0)
        return bool(truth.decided())

    def __float__(self) -> float:
        return float(self.decided())

    def __int__(self) -> int:
        return int(self.__trunc__().decided())

    def __index__(self) -> int:
        return operator.index(self.decided())

    def __hash__(self) -> int:
        return hash(self.decided())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.decided(), dtype)

    def __neg__(self) -> Any:
        return self.apply(op.negative, float if self.kind is float else int, self)

    def __pos__(self) -> Number:
        return self

    def __abs__(self) -> Any:
        return self.apply(op.abs, float if self.kind is float else int, self)

    def _whole(self, rounding: Callable[[Expr], Expr]) -> Any:
        whole = self.apply(rounding, float, self) if self.kind is float else self
        return whole.apply(_same, int, whole)

    def __floor__(self) -> Any:
        return self._whole(op.floor)

    def __ceil__(self) -> Any:
        return self._whole(op.ceil)

    def __trunc__(self) -> Any:
        return self._whole(_same)

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return self._whole(op.round)
        if self.kind is not float:
            return round(self.decided(), digits)
        scale = 10.0**digits
        return self.apply(op.round, float, self._binary("mul", self, scale)) / scale

    def __format__(self, spec: str) -> str:
        return self.context.text(self, lambda value: format(value, spec))

    def __repr__(self) -> str:
        return self.context.text(self, repr)

    def __copy__(self) -> Number:
        return self

    def __deepcopy__(self, memo: Any) -> Number:
        return self


def _same(x: Expr) -> Expr:
    return x


def _define(name: str, reflected: bool) -> None:
    def method(self: Number, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        return self._binary(name, other, self) if reflected else self._binary(name, self, other)

    setattr(Number, f"__{'r' * reflected}{name}__", method)


for _name in (*_ARITHMETIC, *_COMPARISONS):
    _define(_name, reflected=False)
for _name in _ARITHMETIC:
    _define(_name, reflected=True)
