"""The scalar expressions of loop functions. Every one is checked, since LLVM would abort."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from gradsmith.errors import InvalidTypeError, InvalidValueError, ScriptError
from gradsmith.ir import Dim, Poly, const
from gradsmith.ir.dtypes import as_dtype, is_float, itemsize
from gradsmith.loops.opcodes import NUMERIC_DTYPES, OPCODES, SCALAR_DTYPES
from gradsmith.loops.scalars import Apply, Buffer, IndexValue, Load, Scalar, index_value, number
from gradsmith.script import forms
from gradsmith.script.expressions import Evaluator

FUNCTIONS = {opcode.word: name for name, opcode in OPCODES.items() if opcode.word}  # `T.<word>`
_OPERATORS: Mapping[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "div",
    ast.USub: "neg", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.Invert: "not",
    ast.LShift: "shl", ast.RShift: "sar",
}  # fmt: skip
_COMPARISONS: Mapping[type[ast.AST], str] = {
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "lt", ast.GtE: "le", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip


def as_scalar(value: Any, dtype: str | None = None) -> Scalar:
    """`value` as a scalar, of `dtype` if one is given. A plain number needs one."""
    if isinstance(value, Poly):
        value = index_value(value)
    elif isinstance(value, int | float) and (dtype or isinstance(value, bool)):
        value = number(const(value, dtype).data.item(), dtype or "bool")
    if not isinstance(value, Scalar):
        raise InvalidTypeError(
            f"expected an element or a typed number, not {value!r:.80}",
            hint="write an element as x[i], and a number as T.float32(0)",
        )
    if dtype not in (None, value.dtype):
        raise InvalidTypeError(f"expected {dtype}, not {value.dtype}", hint=f"write T.{dtype}(...)")
    return value


def as_offset(value: Any) -> Dim:
    if isinstance(value, bool) or not isinstance(value, int | Poly):
        raise InvalidTypeError(
            "an index or a size is one expression of integers, dimensions and counters",
            hint="buffers are flat, as in x[i * n + j]; k = T.index(...) makes an index of data",
        )
    return value


def _alike(what: str, operands: Sequence[Any], accepted: Sequence[str]) -> tuple[Scalar, ...]:
    typed = next((each for each in operands if isinstance(each, Scalar | Poly)), operands[0])
    dtype = as_scalar(typed).dtype
    if dtype not in accepted:
        raise InvalidTypeError(f"{what} takes {', '.join(accepted)}, but got {dtype}")
    return tuple(as_scalar(each, dtype) for each in operands)


def _choice(op: str, condition: Any, a: Any, b: Any) -> Scalar:
    sides = _alike(op, (a, b), SCALAR_DTYPES)
    return Apply(op, sides[0].dtype, (as_scalar(condition, "bool"), *sides))


def _compare(op: type[ast.AST], a: Any, b: Any) -> Scalar:
    name = _COMPARISONS[op]
    low, high = (b, a) if op in (ast.Gt, ast.GtE) else (a, b)
    if all(type(each) in (int, Poly) for each in (a, b)):
        margin = high - low - (name == "lt")
        if name in ("lt", "le") and isinstance(margin, Poly):
            return Apply("nonnegative", "bool", (IndexValue(margin),))
        low, high = index_value(low), index_value(high)
    return Apply(name, "bool", _alike(name, (low, high), SCALAR_DTYPES))


def _convert(value: Any, dtype: str) -> Scalar:
    if is_float(dtype) and isinstance(value, str):
        value = float(value)
    if isinstance(value, int | float):
        return as_scalar(value, dtype)
    source = as_scalar(value)
    return source if source.dtype == dtype else Apply("cast", dtype, (source,))


def _bitcast(value: Any, dtype: Any) -> Scalar:
    source, name = as_scalar(value), as_dtype(dtype)
    if itemsize(source.dtype) != itemsize(name) or not {source.dtype, name} <= set(NUMERIC_DTYPES):
        raise InvalidValueError(f"cannot take the bits of {source.dtype} as {name}")
    return Apply("bitcast", name, (source,))


class ScalarEvaluator(Evaluator):
    """Builds scalars exactly as written, without simplifying, so that printing gives the text."""

    def evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.IfExp(condition, a, b):
                return _choice("guarded", *map(self.value, (condition, a, b)))
            case ast.BinOp(left, ast.LShift() | ast.RShift() as op, right):
                return self.on_scalars(type(op), self.value(left), self.value(right))
        return super().evaluate(node)

    def operate(self, op: type[ast.AST], *operands: Any) -> Any:
        if op in _COMPARISONS:
            return _compare(op, *operands)
        if any(isinstance(each, Scalar) for each in operands):
            return self.on_scalars(op, *operands)
        return super().operate(op, *operands)

    def on_scalars(self, op: type[ast.AST], *operands: Any) -> Scalar:
        if op not in _OPERATORS:
            raise ScriptError("elements have no %, ** or @", hint="use T.fmod, T.pow or //")
        name = _OPERATORS[op]
        accepted = OPCODES[name].dtypes
        if name == "div":  # `/` is for floats, and `//` for integers
            accepted = [dtype for dtype in accepted if is_float(dtype) == (op is ast.Div)]
        args = _alike(name, operands, accepted)
        return Apply(name, args[0].dtype, args)

    def subscript(self, owner: Any, node: ast.expr) -> Any:
        if isinstance(owner, Buffer):
            return Load(owner, as_offset(self.value(node)))
        return super().subscript(owner, node)

    def call(self, function: Any, args: list[Any], named: dict[str, Any]) -> Any:
        word = forms.keyword_of(function) or ""
        name = word.removeprefix("T.")
        counts = {"select": 3, "bitcast": 2, **dict.fromkeys(SCALAR_DTYPES, 1)}
        count = OPCODES[FUNCTIONS[name]].arity if name in FUNCTIONS else counts.get(name)
        if count is None:
            return super().call(function, args, named)
        if named or len(args) != count:
            raise InvalidTypeError(f"{word} takes {count} arguments, by position")
        if name in FUNCTIONS:
            operands = _alike(word, args, OPCODES[FUNCTIONS[name]].dtypes)
            return Apply(FUNCTIONS[name], operands[0].dtype, operands)
        if name == "select":
            return _choice(name, *args)
        return _bitcast(*args) if name == "bitcast" else _convert(args[0], name)
