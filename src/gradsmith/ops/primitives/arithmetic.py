"""Elementwise arithmetic, comparisons, logic and conversion."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from gradsmith.errors import InvalidTypeError
from gradsmith.ir import Array, Constant, Expr
from gradsmith.ir.dtypes import DTYPES, FLOATS, is_float, is_integer, truncated
from gradsmith.ir.types import same_type
from gradsmith.loops.scalars import Scalar, apply, select
from gradsmith.ops.attributes import DType, Operand
from gradsmith.ops.definition import P
from gradsmith.ops.primitive import Elementwise, Gradients, Primitive, common_dtype


class Unary(Elementwise):
    x: Operand


class UnaryOp(Primitive):
    """What type checkers take an op with `Unary` rules for, where a function returns one."""

    if TYPE_CHECKING:

        def __call__(self, x: Operand) -> Expr: ...


class BinaryRules(Elementwise):
    x1: Operand
    x2: Operand

    def without(self, neutral: float, either_side: bool = False) -> Expr | None:
        """The other operand, if one is the constant `neutral` and does not broadcast it."""
        for kept, other in [(self.x1, self.x2), (self.x2, self.x1)][: 1 + either_side]:
            if is_constant(other, neutral) and same_type(kept.type, self.infer()):
                return kept
        return None


def is_constant(x: Expr, value: float) -> bool:
    return isinstance(x, Constant) and x.data.size == 1 and bool(x.data.item() == value)


class Where(Elementwise):
    """`x1` where `condition` holds, and `x2` elsewhere."""

    condition: Operand
    x1: Operand
    x2: Operand

    reference = staticmethod(np.where)
    compute = staticmethod(select)

    def result_dtype(self) -> str:
        if self.condition.dtype != "bool":
            raise InvalidTypeError(f"the condition must be bool, not {self.condition.type}")
        return common_dtype([self.x1, self.x2])

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return None, where(self.condition, dy, 0), where(self.condition, 0, dy)


where = Primitive("where", Where)


def elementwise(
    base: Callable[P, Elementwise],
    name: str,
    doc: str,
    reference: Callable[..., Any],
    compute: Callable[..., Scalar],
    gradient: Callable[..., Gradients] | None = None,
    **rules: Any,
) -> Primitive[P]:
    """The op `name` on the operands of `base`. `gradient` takes `dy`, `y` and then the operands.

    `rules` are further members of its class, such as `cost`.
    """
    rules.update(__doc__=doc, __module__=__name__)
    rules.update(reference=staticmethod(reference), compute=staticmethod(compute))
    if gradient:
        rules["gradient"] = lambda self, dy, y: gradient(dy, y, *self.args)
    return Primitive(name, type(name, (cast(type, base),), rules))


def _flat(dy: Expr, y: Expr, *operands: Expr) -> Gradients:
    return [None] * len(operands)


add = elementwise(BinaryRules, "add", "`x1 + x2`.", np.add, operator.add, lambda dy, *_: (dy, dy))
subtract = elementwise(
    BinaryRules, "subtract", "`x1 - x2`.", np.subtract, operator.sub, lambda dy, *_: (dy, -dy)
)
negative = elementwise(Unary, "negative", "`-x`.", np.negative, operator.neg, lambda dy, *_: (-dy,))


class Multiply(BinaryRules):
    """`x1 * x2`."""

    reference = np.multiply
    compute = operator.mul

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return dy * self.x2, dy * self.x1

    def simplified(self) -> Expr | None:
        return self.without(1, either_side=True)


multiply = Primitive("multiply", Multiply)


class Divide(BinaryRules):
    """`x1 / x2`. Integers round toward zero, and give zero when divided by zero."""

    cost = 4

    def reference(self, a: Array, b: Array) -> Any:
        return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b

    def compute(self, a: Scalar, b: Scalar) -> Scalar:
        if is_float(a.dtype):
            return a / b
        down = a / b
        return select((down < 0) & (down * b).ne(a), down + 1, down)

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return dy / self.x2, -(dy * y) / self.x2

    def simplified(self) -> Expr | None:
        return self.without(1)


divide = Primitive("divide", Divide)


def _floored_division(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """Python's `divmod`."""
    if not is_float(a.dtype):
        return a / b, select(b.eq(0), 0, a - a / b * b)
    rest = apply("fmod", a, b)
    crosses = rest.ne(0) & ((rest < 0) ^ (b < 0))
    whole = apply("round", (a - rest) / b)
    quotient = select(b.eq(0), a / b, select(crosses, whole - 1, whole))
    return quotient, select(crosses, rest + b, rest)


floor_divide = elementwise(
    BinaryRules,
    "floor_divide",
    "`x1 / x2` rounded down. Integers give zero when divided by zero.",
    np.floor_divide,
    lambda a, b: _floored_division(a, b)[0],
    _flat,
    cost=20,
)
mod = elementwise(
    BinaryRules,
    "mod",
    "The remainder of `floor_divide`, which has the sign of `x2`.",
    np.mod,
    lambda a, b: _floored_division(a, b)[1],
    lambda dy, y, a, b: (dy, -dy * floor_divide(a, b)),
    cost=20,
)


def _shared_between(dy: Expr, first_wins: Expr, second_wins: Expr) -> Gradients:
    return (
        where(first_wins, dy, where(second_wins, 0, dy * 0.5)),
        where(second_wins, dy, where(first_wins, 0, dy * 0.5)),
    )


maximum = elementwise(
    BinaryRules,
    "maximum",
    "The greater operand, or NaN if either is. Ties share the gradient.",
    np.maximum,
    partial(apply, "max"),
    lambda dy, y, a, b: _shared_between(dy, a > b, b > a),
)
minimum = elementwise(
    BinaryRules,
    "minimum",
    "The lesser operand, or NaN if either is. Ties share the gradient.",
    np.minimum,
    partial(apply, "min"),
    lambda dy, y, a, b: _shared_between(dy, a < b, b < a),
)


def _sign(x: Scalar) -> Scalar:
    return select(x > 0, 1, select(x < 0, -1, x))


sign = elementwise(Unary, "sign", "-1, 0 or 1, and NaN for NaN.", np.sign, _sign, _flat, cost=3)
absolute = elementwise(
    Unary,
    "abs",
    "`|x|`, with slope 0 at 0.",
    np.abs,
    partial(apply, "abs"),
    lambda dy, y, x: (dy * sign(x),),
)


def _rounding(name: str, doc: str, function: Callable[..., Any]) -> UnaryOp:
    def reference(x: Array) -> Any:
        return function(x) if x.dtype.kind == "f" else x

    def compute(x: Scalar) -> Scalar:
        return apply(name, x) if is_float(x.dtype) else x

    return cast(UnaryOp, elementwise(Unary, name, doc, reference, compute, _flat))


floor = _rounding("floor", "The nearest integer at or below `x`.", np.floor)
ceil = _rounding("ceil", "The nearest integer at or above `x`.", np.ceil)
round_to_even = _rounding("round", "The nearest integer; halves go to the even one.", np.rint)


def _predicate(
    base: Callable[P, Elementwise],
    name: str,
    doc: str,
    rule: Callable[..., Scalar],
    dtypes: Sequence[str] = DTYPES,
) -> Primitive[P]:
    """The op that gives booleans as NumPy's function `name` does, on the operands of `base`."""

    def boolean(self: Elementwise) -> str:
        common_dtype(self.args, dtypes)
        return "bool"

    return elementwise(base, name, doc, getattr(np, name), rule, result_dtype=boolean)


equal = _predicate(BinaryRules, "equal", "`x1 == x2`.", Scalar.eq)
not_equal = _predicate(BinaryRules, "not_equal", "`x1 != x2`.", Scalar.ne)
less = _predicate(BinaryRules, "less", "`x1 < x2`.", operator.lt)
less_equal = _predicate(BinaryRules, "less_equal", "`x1 <= x2`.", operator.le)
greater = _predicate(BinaryRules, "greater", "`x1 > x2`.", operator.gt)
greater_equal = _predicate(BinaryRules, "greater_equal", "`x1 >= x2`.", operator.ge)
logical_and = _predicate(BinaryRules, "logical_and", "Both.", operator.and_, ("bool",))
logical_or = _predicate(BinaryRules, "logical_or", "Either.", operator.or_, ("bool",))
logical_xor = _predicate(BinaryRules, "logical_xor", "Just one.", operator.xor, ("bool",))
logical_not = _predicate(Unary, "logical_not", "Not `x`.", operator.invert, ("bool",))
isnan = _predicate(Unary, "isnan", "Whether `x` is NaN.", lambda x: x.ne(x), FLOATS)
isinf = _predicate(
    Unary, "isinf", "Whether `x` is infinite.", lambda x: apply("abs", x).eq(np.inf), FLOATS
)


class Astype(Unary):
    """`x` in another dtype. Floats become integers toward zero, and NaN becomes 0.

    Out of range, they wrap in uint8 and int8, and saturate in int32 and int64.
    """

    dtype: DType

    def result_dtype(self) -> str:
        return self.dtype

    def reference(self, x: Array) -> Any:
        return truncated(x, self.dtype) if x.dtype.kind == "f" and is_integer(self.dtype) else x

    def compute(self, x: Scalar) -> Scalar:
        return x  # `lower` converts every result to its dtype

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return (dy,)

    def simplified(self) -> Expr | None:
        return self.x if self.x.dtype == self.dtype else None


astype = Primitive("astype", Astype)


def as_dtype_of(x: Expr, dtype: str) -> Expr:
    """`astype`, without a node where there is nothing to convert."""
    return x if x.dtype == dtype else astype(x, dtype)
