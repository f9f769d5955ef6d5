"""Shape arithmetic: the values of small tensors, as numbers or as symbolic dimensions.

ONNX computes shapes with ordinary ops on tensors. Folding runs on our primitives and not on ONNX's
ops, so whatever a converter builds can be folded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradsmith.errors import UndecidableError
from gradsmith.ir import Array, Call, Constant, Dim, Expr, Poly, Tuple, TupleItem, const, postorder
from gradsmith.ir.dims import dim_max, dim_min, exact_quotient, product, provably_nonnegative
from gradsmith.ir.dtypes import is_float, is_integer, numpy_dtype
from gradsmith.ir.types import tensor_types
from gradsmith.ops import op
from gradsmith.ops.composite import body_of
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.interpreter import evaluate
from gradsmith.ops.nn.modes import mode_rule_of
from gradsmith.ops.primitive import ReduceRules, rules_of
from gradsmith.ops.tensor.shapes import reshaped

_MOST_ELEMENTS = 1024  # shapes and index vectors fit; larger tensors are left to the compiled code
# A size times a float with no more fraction bits than this is exact in float32.
_LARGEST_DENOMINATOR = 256
_HOLDS_SIZES = ("int32", "int64", "float32", "float64", "bool")


@dataclass(frozen=True)
class Ratio:
    """A dimension over a positive integer: what floating arithmetic makes of a size."""

    top: Dim
    bottom: int = 1

    @staticmethod
    def of(value: Any) -> Ratio:
        if isinstance(value, Ratio):
            return value
        if not isinstance(value, float):
            return Ratio(value if isinstance(value, Poly) else int(value))
        if not math.isfinite(value) or value.as_integer_ratio()[1] > _LARGEST_DENOMINATOR:
            raise UndecidableError(f"a size times {value} depends on rounding")
        return Ratio(*value.as_integer_ratio())

    def plain(self) -> Any:
        """The simplest thing that holds this value."""
        whole = exact_quotient(self.top, self.bottom)
        if whole is not None:
            return whole
        return self.top / self.bottom if isinstance(self.top, int) else self

    def __add__(self, other: Ratio) -> Ratio:
        return Ratio(self.top * other.bottom + other.top * self.bottom, self.bottom * other.bottom)

    def __neg__(self) -> Ratio:
        return Ratio(-self.top, self.bottom)

    def __sub__(self, other: Ratio) -> Ratio:
        return self + -other

    def __mul__(self, other: Ratio) -> Ratio:
        return Ratio(self.top * other.top, self.bottom * other.bottom)

    def __truediv__(self, other: Ratio) -> Ratio:
        if isinstance(other.top, int) and other.top != 0:
            sign = 1 if other.top > 0 else -1
            return Ratio(self.top * other.bottom * sign, self.bottom * abs(other.top))
        quotient = exact_quotient(self.top * other.bottom, other.top)
        if quotient is None:
            raise UndecidableError(f"{other.top} may not divide {self.top}")
        return Ratio(quotient, self.bottom)

    def __floordiv__(self, other: Ratio) -> Ratio:
        if other.top == 0 or not (isinstance(other.top, int) or provably_nonnegative(other.top)):
            raise UndecidableError(f"the sign of {other.top} is not known")
        return Ratio(self.top * other.bottom // (self.bottom * other.top))


_ZERO, _ONE = Ratio(0), Ratio(1)


def _extremum(choose: Callable[[Dim, Dim], Dim]) -> Callable[[Ratio, Ratio], Ratio]:
    return lambda a, b: Ratio(choose(a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom)


_maximum, _minimum = _extremum(dim_max), _extremum(dim_min)


def _truncated(a: Ratio, b: Ratio = _ONE) -> Ratio:
    if provably_nonnegative(-b.top):
        a, b = -a, -b
    exact = exact_quotient(a.top * b.bottom, a.bottom * b.top)
    return _maximum(a, _ZERO) // b - _maximum(-a, _ZERO) // b if exact is None else Ratio(exact)


def _equal(a: Ratio, b: Ratio) -> bool:
    gap = (a - b).top
    return not provably_nonnegative(gap - 1) and not gap < 0 and gap <= 0


# Comparing dimensions raises UndecidableError where the answer depends on the sizes.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": Ratio.__add__,
    "subtract": Ratio.__sub__,
    "multiply": Ratio.__mul__,
    "negative": Ratio.__neg__,
    "floor_divide": Ratio.__floordiv__,
    "mod": lambda a, b: a - a // b * b,
    "maximum": _maximum,
    "minimum": _minimum,
    "abs": lambda a: _maximum(a, -a),
    "floor": lambda a: a // _ONE,
    "ceil": lambda a: -(-a // _ONE),
    "equal": _equal,
    "not_equal": lambda a, b: not _equal(a, b),
    "less": lambda a, b: (a - b).top < 0,
    "less_equal": lambda a, b: (a - b).top <= 0,
    "greater": lambda a, b: (a - b).top > 0,
    "greater_equal": lambda a, b: (a - b).top >= 0,
    "where": lambda condition, a, b: a if condition.top else b,
}
_REDUCERS = {"add": Ratio.__add__, "mul": Ratio.__mul__, "max": _maximum, "min": _minimum}


def _scalar_rule(call: Call) -> Callable[..., Any] | None:
    if call.op is op.divide:
        return Ratio.__truediv__ if is_float(call.dtype) else _truncated
    if call.op is op.astype:
        if call.dtype == "bool":
            return lambda a: not _equal(a, _ZERO)
        return (lambda a: a) if is_float(call.dtype) else _truncated
    return _ELEMENTWISE.get(call.op.name)


def _on_arrays(rule: Callable[..., Any], arity: int) -> Any:
    def apply(*elements: Any) -> Any:
        return Ratio.of(rule(*map(Ratio.of, elements))).plain()

    return np.frompyfunc(apply, arity, 1)


def _symbolic(call: Call, args: list[Array]) -> Any:
    """The elements of a primitive's result, some of whose operands hold dimensions, or None."""
    kind, rules = kind_of(call), rules_of(call)
    if kind is Kind.REINDEX or (kind is Kind.GATHER and not any(map(is_symbolic, args[1:]))):
        return rules.reference(*args)
    if kind is Kind.ELEMENTWISE and (rule := _scalar_rule(call)):
        return _on_arrays(rule, len(args))(*(arg.astype(object) for arg in args))
    if isinstance(rules, ReduceRules) and "axis" in call.attrs:
        (total,) = args
        for axis in call.attrs.axis:
            total = _on_arrays(_REDUCERS[rules.reducer()], 2).reduce(total, axis, keepdims=True)
        return total.reshape(call.shape)
    return None


def is_symbolic(value: Array) -> bool:
    return value.dtype == object


class Folder:
    """Finds the values that are known at import, given those of some variables.

    A value is an array of the tensor's dtype or, if it depends on sizes, of objects.
    """

    def __init__(self, given: Mapping[Any, Array] | None = None) -> None:
        self._given = {} if given is None else given
        self._values: dict[Expr, Any] = {}

    def value(self, root: Expr) -> Any:
        """The value of `root`, or None."""
        for node in postorder([root], stop=self._values):
            self._values[node] = self._compute(node, [self._values[arg] for arg in node.args])
        return self._values[root]

    def simplified(self, x: Expr) -> Expr:
        """`x`, written directly as numbers or dimensions if it is known."""
        value = self.value(x)
        if value is None or not x.args:
            return x
        if not is_symbolic(value):
            return Constant(value)
        return tensor_of(value, x.dtype) if is_integer(x.dtype) else x

    def _compute(self, node: Expr, args: list[Any]) -> Any:
        if isinstance(node, Constant):
            return node.data
        if isinstance(node, Tuple):
            return tuple(args)
        if any(arg is None for arg in args):
            return None
        if isinstance(node, TupleItem):
            return args[0][node.index]
        if not isinstance(node, Call):
            return self._given.get(node)
        if not all(_is_small(each.shape) for each in tensor_types(node.type)):
            return None
        if mode_rule_of(node) is not None:  # dropout of a constant is no constant
            return None
        if kind_of(node) is Kind.COMPOSITE:
            return self.value(body_of(node))
        if node.op is op.dim_value:
            return _settled(node.attrs.dim, node.dtype)
        if any(node.attrs.dims()):
            return None
        if not any(map(is_symbolic, args)):
            return evaluate(node.with_args([Constant(arg) for arg in args]))
        try:
            elements = _symbolic(node, args)
        except UndecidableError:
            return None
        return None if elements is None else _settled(elements, node.dtype)


def _is_small(shape: tuple[Dim, ...]) -> bool:
    return all(isinstance(size, int) for size in shape) and product(shape) <= _MOST_ELEMENTS


def _settled(elements: Any, dtype: str) -> Array | None:
    value = np.asarray(elements, object)
    if not any(isinstance(each, Poly | Ratio) for each in value.flat):
        # Integers wrap, as they would at run time.
        exact = np.frompyfunc(lambda n: int(n) % (1 << 64), 1, 1)
        wide = value if is_float(dtype) else np.asarray(exact(value), np.uint64)
        return wide.astype(numpy_dtype(dtype))
    return value if dtype in _HOLDS_SIZES else None


def tensor_of(dims: Any, dtype: str = "int64") -> Expr:
    """An array of dimensions as a tensor."""
    array = np.asarray(dims, object)
    if not any(isinstance(dim, Poly) for dim in array.flat):
        return const(array.astype(np.int64), dtype)
    entries = [op.dim_value(d if isinstance(d, Poly) else int(d), dtype) for d in array.flat]
    joined = op.concat([reshaped(each, (1,)) for each in entries]) if array.ndim else entries[0]
    return reshaped(joined, array.shape)
