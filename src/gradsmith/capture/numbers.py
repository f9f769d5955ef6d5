"""Python numbers whose values differ from call to call, as scalars of the graph."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from gradsmith.capture.python.bytecode import is_program
from gradsmith.ir import Expr, const
from gradsmith.ir.dtypes import is_float
from gradsmith.ops import op
from gradsmith.ops.primitives.arithmetic import as_dtype_of

DTYPES: dict[type, str] = {bool: "bool", int: "int64", float: "float64"}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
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
PYTHON_MATH = {name: getattr(math, name) for name in MATH}  # a trace replaces the module's own
_UFUNCS = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "power": "pow",
    "floor_divide": "floordiv", "remainder": "mod", "less": "lt", "less_equal": "le",
    "greater": "gt", "greater_equal": "ge", "equal": "eq", "not_equal": "ne",
}  # fmt: skip


def _is_zero(_: Expr, divisor: Expr) -> Expr:
    return op.equal(divisor, 0.0)


def _overflows(function: Callable[..., Expr], limit: float) -> Callable[..., Expr]:
    return lambda *operands: op.abs(function(*operands)) >= limit


def _leaves_the_reals(function: Callable[..., Expr]) -> Callable[..., Expr]:
    def test(*operands: Expr) -> Expr:
        result = function(*operands)
        found = op.isnan(result) | op.isinf(result)
        for each in operands:
            found = found & (op.abs(each) < math.inf)
        return found

    return test


# Where Python raises, or gives a number that no 64 bits hold. These take floats.
_PARTIAL = ("sqrt", "exp", "expm1", "log1p", "pow", "log", "log2", "log10")
_REAL_EXCEPTIONS: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("truediv", "floordiv", "mod"), _is_zero),
    **{name: _leaves_the_reals(MATH[name]) for name in _PARTIAL},
}
_WHOLE_EXCEPTIONS = _REAL_EXCEPTIONS | {
    "mul": _overflows(operator.mul, 2.0**62),
    "pow": _overflows(op.power, 2.0**40),  # from where rounding the float might miss
}


class NumberContext(Protocol):
    """What a number needs of its trace."""

    def decide(self, value: Expr, likely: bool | None = None) -> Any:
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

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if method == "__call__" and not options and not any(map(_is_array, operands)):
            if name in _UFUNCS:
                return self._binary(_UFUNCS[name], *operands)
            if name in MATH and name != "pow":
                return self.apply(MATH[name], float, *operands)
        return getattr(ufunc, method)(*map(_decided, operands), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.kind, name):
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        return getattr(self.decided(), name)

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

    def math(self, name: str, *operands: Any) -> Any:
        """The function of that name in Python's `math`."""
        if self._is_exception(_REAL_EXCEPTIONS.get(name), operands):
            return PYTHON_MATH[name](*map(_decided, operands))
        return self.apply(MATH[name], float, *operands)

    def _is_exception(self, test: Callable[..., Expr] | None, operands: Any) -> bool:
        """Whether Python has to compute this itself. PyTorch's own arithmetic is not checked."""
        if test is None or (test is _is_zero and type(operands[1]) in DTYPES and operands[1]):
            return False
        if not is_program(sys._getframe(), past="gradsmith"):
            return False
        found = self.apply(test, float, *operands)
        return found is not NotImplemented and bool(self.context.decide(found.value, False))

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
        if self._is_exception((_REAL_EXCEPTIONS if real else _WHOLE_EXCEPTIONS).get(name), (a, b)):
            return getattr(operator, name)(_decided(a), _decided(b))
        if name == "pow" and not real:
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

    def __divmod__(self, other: Any) -> Any:
        return self._binary("floordiv", self, other), self._binary("mod", self, other)

    def __neg__(self) -> Any:
        return self.apply(op.negative, float if self.kind is float else int, self)

    def __pos__(self) -> Number:
        return self

    def __abs__(self) -> Any:
        return self.apply(op.abs, float if self.kind is float else int, self)

    def _whole(self, rounding: Callable[[Expr], Expr]) -> Any:
        whole = self.apply(rounding, float, self) if self.kind is float else self
        if self.kind is float and self._is_exception(_fits_no_integer, (whole,)):
            return int(whole.decided())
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
        return self.context.text(self, operator.methodcaller("__format__", spec))

    def __repr__(self) -> str:
        return self.context.text(self, repr)

    def __copy__(self) -> Number:
        return self

    def __deepcopy__(self, memo: Any) -> Number:
        return self


def _same(x: Expr) -> Expr:
    return x


def _fits_no_integer(x: Expr) -> Expr:
    return op.isnan(x) | (op.abs(x) >= 2.0**63)


def _is_array(x: Any) -> bool:
    return not isinstance(x, int | float | np.generic)


def _decided(x: Any) -> Any:
    return x.decided() if type(x) is Number else x


def _define(name: str, reflected: bool) -> None:
    def method(self: Number, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        if name in _BITWISE:
            pair = self.decided(), _decided(other)
            return getattr(operator, f"__{name}__")(*(pair[::-1] if reflected else pair))
        return self._binary(name, other, self) if reflected else self._binary(name, self, other)

    setattr(Number, f"__{'r' * reflected}{name}__", method)


for _name in (*_ARITHMETIC, *_BITWISE, *_COMPARISONS):
    _define(_name, reflected=False)
for _name in (*_ARITHMETIC, *_BITWISE):
    _define(_name, reflected=True)
