"""Elementwise functions of real numbers. `codegen.math` holds their vector polynomials."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from gradsmith.ir import Array, Expr
from gradsmith.ir.dtypes import FLOATS, is_float
from gradsmith.loops.scalars import Scalar, apply, number, select
from gradsmith.ops.primitive import Gradients, Primitive
from gradsmith.ops.primitives.arithmetic import (
    BinaryRules,
    Unary,
    UnaryOp,
    elementwise,
    equal,
    is_constant,
    where,
)


def _function(
    name: str,
    doc: str,
    reference: Callable[[Array], Any],
    gradient: Callable[[Expr, Expr, Expr], Expr],
    cost: int = 12,
) -> UnaryOp:
    """The op `name`, computed by the scalar op of that name. `gradient` takes `dy, y, x`."""
    rules = reference, partial(apply, name), lambda dy, y, x: (gradient(dy, y, x),)
    return cast(UnaryOp, elementwise(Unary, name, doc, *rules, accepts=FLOATS, cost=cost))


sqrt: UnaryOp = _function("sqrt", "The square root.", np.sqrt, lambda dy, y, x: dy * 0.5 / y, 6)
exp: UnaryOp = _function("exp", "`e` to the power `x`.", np.exp, lambda dy, y, x: dy * y)
expm1 = _function("expm1", "`exp(x) - 1`, exact near 0.", np.expm1, lambda dy, y, x: dy * exp(x))
log = _function("log", "The natural logarithm.", np.log, lambda dy, y, x: dy / x)
log1p = _function("log1p", "`log(1 + x)`, exact near 0.", np.log1p, lambda dy, y, x: dy / (x + 1))
sin: UnaryOp = _function("sin", "The sine.", np.sin, lambda dy, y, x: dy * cos(x), 30)
cos: UnaryOp = _function("cos", "The cosine.", np.cos, lambda dy, y, x: -dy * sin(x), 30)
tanh = _function("tanh", "The hyperbolic tangent.", np.tanh, lambda dy, y, x: dy * (1 - y * y))
erf = _function(
    "erf",
    "The error function.",
    np.vectorize(math.erf, otypes=[np.float64]),
    lambda dy, y, x: dy * (2 / math.sqrt(math.pi)) * exp(-(x * x)),
)


class Power(BinaryRules):
    """`x1` to the power `x2`. An integer to a negative power is rounded toward zero."""

    cost = 40

    def reference(self, a: Array, b: Array) -> Any:
        if a.dtype.kind == "f":
            return np.power(a, b)
        exact = np.power(a, np.where(b < 0, b & 1, b))
        return np.where((b < 0) & (np.abs(a) != 1), 0, exact)

    def compute(self, a: Scalar, b: Scalar) -> Scalar:
        if is_float(a.dtype):
            return apply("pow", a, b)
        # Bits of the exponent past the seventh matter only to results that overflow anyway.
        result: Scalar = number(1, a.dtype)
        square = a
        for bit in range(7):
            result = select(((b >> bit) & 1).ne(0), result * square, result)
            square = square * square
        result = select(a.eq(0) & b.ne(0), 0, result)
        return select((b < 0) & apply("abs", a).ne(1), 0, result)

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        base, exponent = self.x1, self.x2
        # Where a factor is zero the other may be infinite, and the derivative is still zero.
        lowered = where(equal(exponent, 0), 1, exponent - 1)
        flat = equal(base, 0) & (exponent >= 0)
        return dy * exponent * base**lowered, dy * y * log(where(flat, 1, base))

    def simplified(self) -> Expr | None:
        x = self.x1
        if self.x2.ndim > x.ndim:
            return None
        for exponent in (1, 2, 3):
            if is_constant(self.x2, exponent):
                return math.prod([x] * (exponent - 1), start=x)
        return None


power = Primitive("power", Power)
