"""Dimensions as users write them: integers, names, or arithmetic such as "2 * n + 1"."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from gradsmith.errors import ShapeError
from gradsmith.ir.dims import Dim, Poly, dim_max, dim_min, key_of, symbol
from gradsmith.ir.dims.polynomial import terms_of

_LONGEST_TEXT = 2000
_MOST_TERMS = 64
_LONGEST_KEY = 4096  # written out, each nested % is twice as long as its operand
_OPERATORS: dict[type[ast.operator], Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def as_dim(value: Any) -> Dim:
    """`value` as a dimension. Text is read, never executed."""
    if isinstance(value, Poly):
        return value
    if isinstance(value, str):
        return _parse(value)
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise ShapeError(f"a dimension is an integer or a name, not {value!r}")


def _parse(text: str) -> Dim:
    try:
        if len(text) <= _LONGEST_TEXT:
            return _read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        pass
    raise ShapeError(
        f"cannot read {text[:80]!r} as a dimension",
        hint="use names and integers with +, -, *, //, %, min and max",
    )


def _read(node: ast.expr) -> Dim:
    match node:
        case ast.Constant(int(value)) if not isinstance(value, bool):
            return value
        case ast.Name(name):
            return symbol(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_read(operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            dim = _OPERATORS[type(op)](_read(left), _read(right))
            if len(terms_of(dim)) <= _MOST_TERMS and len(key_of(dim)) <= _LONGEST_KEY:
                return dim
        case ast.Call(ast.Name("min" | "max" as which), [a, b], []):
            return (dim_min if which == "min" else dim_max)(_read(a), _read(b))
    raise ValueError
