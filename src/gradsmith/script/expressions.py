"""Evaluating a script's expressions, over a closed set of forms.

A value is an `Expr`, or is static: a number, a dimension, text, a type, an op or a tuple of them.
Python evaluates none of the text; the only functions that run are ops and those in `_CALLABLE`.
"""

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any

import numpy as np

from gradsmith import ir
from gradsmith.errors import InvalidTypeError, OutOfRangeError, ScriptError
from gradsmith.ir import Dim, Expr, Function, IRModule, Poly, TensorType, TupleType, apply_graph
from gradsmith.ir.dims import dim_max, dim_min
from gradsmith.ir.module.callee import Callee
from gradsmith.ir.nodes import as_expr
from gradsmith.ops.definition import Op, find_op
from gradsmith.ops.gradient import grad
from gradsmith.script import constants, forms, limits, types
from gradsmith.script.scope import BUILTINS, AttributeArray, Context

_CALLABLE = (
    types.Tensor, types.Tuple, types.Shape, TensorType, ir.const,
    forms.shape, forms.op, forms.int64, forms.bounded, Expr.astype, grad, float, int, len,
)  # fmt: skip
_OPS: Mapping[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide",
    ast.FloorDiv: "floor_divide", ast.Mod: "mod", ast.Pow: "power", ast.MatMult: "matmul",
    ast.BitAnd: "logical_and", ast.BitOr: "logical_or", ast.BitXor: "logical_xor",
    ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal",
    ast.Eq: "equal", ast.NotEq: "not_equal", ast.USub: "negative", ast.Invert: "logical_not",
}  # fmt: skip
_ARITHMETIC: Mapping[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Div: operator.truediv,
    ast.USub: operator.neg,
}  # fmt: skip


class Evaluator:
    """Gives expressions their values. Subclasses add the names that a function defines."""

    def __init__(self, context: Context, names: Mapping[str, Any]) -> None:
        self.context, self.names = context, names
        self.source, self.budget = context.source, context.budget
        self.depth = 0

    def lookup(self, name: str) -> Any:
        for names in (self.names, BUILTINS):
            if name in names:
                return names[name]
        raise ScriptError(f"{name} is not defined")

    def value(self, node: ast.expr) -> Any:
        self.depth += 1
        try:
            limits.at_most(limits.DEEPEST_EXPRESSION, self.depth, "expressions nest too deeply")
            return self.evaluate(node)
        except Exception as error:
            placed = self.source.place(error, node)
            raise placed from placed.__cause__
        finally:
            self.depth -= 1

    def evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return self.lookup(name)
            case ast.Constant(None | int() | float() | str() as literal):
                limits.check_dim(literal)
                return literal
            case ast.Attribute(owner, name):
                return self.context.attribute(self.value(owner), name)
            case ast.Call(function):
                return self.call(self.value(function), *self.arguments(node))
            case ast.Tuple(items):
                return self.checked(tuple(self.items(items)))
            case ast.List(items):
                return self.checked(self.items(items))
            case ast.Dict(keys, values) if None not in keys:
                pairs = zip(keys, values, strict=True)
                return self.checked({self.key(k): self.value(v) for k, v in pairs if k})
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPS:
                return self.operate(type(op), self.value(left), self.value(right))
            case ast.UnaryOp(ast.USub() | ast.Invert() as op, operand):
                return self.operate(type(op), self.value(operand))
            case ast.Subscript(owner, index):
                return self.subscript(self.value(owner), index)
        raise ScriptError(
            "a script cannot have this kind of expression",
            hint="it has names, numbers, text, tuples, indexing, arithmetic and calls of ops",
        )

    def augmented(self, node: ast.AugAssign) -> Any:
        """The new value of the target of a statement such as `x += y`."""
        return self.value(ast.copy_location(ast.BinOp(node.target, node.op, node.value), node))

    def checked(self, value: Any) -> Any:
        self.budget.measure(value)
        return value

    def key(self, node: ast.expr) -> Any:
        key = self.value(node)
        self.budget.pass_on(key)
        return key

    def items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        found: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                found += self.unpack(self.value(node.value))
            else:
                found.append(self.value(node))
        return found

    def unpack(self, value: Any) -> list[Any]:
        if not isinstance(value, Expr | tuple | list):
            raise InvalidTypeError(f"cannot unpack {value!r:.80}, which is not a tuple")
        self.budget.pass_on(value)
        return list(value)

    def arguments(self, node: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        args, named = self.items(node.args), {}
        for each in node.keywords:
            if each.arg is None or each.arg in named:
                raise ScriptError("write out each keyword argument, once")
            named[each.arg] = self.value(each.value)
        for arg in (*args, *named.values()):
            if not isinstance(arg, int | float):
                self.budget.pass_on(arg)
            if isinstance(arg, tuple | list):
                limits.check_shape(arg)
        return args, named

    def call(self, function: Any, args: list[Any], named: dict[str, Any]) -> Any:
        plain = function.__func__ if isinstance(function, MethodType) else function
        if isinstance(function, Op | Callee) or any(plain is f for f in _CALLABLE):
            result = self.checked(function(*args, **named))
            limits.check_dim(result)
            if isinstance(function, Op) and isinstance(result.type, TupleType):
                self.budget.bind(len(result.type.fields))  # each was a node of the op's body
            return result
        if function is constants.array:
            return AttributeArray(constants.array(*args, **named))
        if function is constants.const:
            return self.constant(*args, **named)
        if function is min or function is max:
            return _extreme(function, args, named)
        if isinstance(function, Function) and not named:
            graph = IRModule({function.name: function}).graph(function.name)
            return apply_graph(graph, [as_expr(arg) for arg in args])
        if word := forms.keyword_of(function):
            raise ScriptError(f"{word} is out of place here")
        raise ScriptError(
            f"a script cannot call {getattr(function, '__name__', function)!r:.80}",
            hint="make a function of ops a gs.composite; compute other values outside the script",
        )

    def constant(self, value: Any, dtype: Any = None, shape: Any = None) -> Expr:
        if shape is None:
            return constants.const(value, dtype)
        data = constants.array(value, dtype, shape)
        if 0 in data.strides:
            self.budget.fill(data.nbytes)
        return ir.Constant(data)

    def operate(self, op: type[ast.AST], *operands: Any) -> Any:
        if any(isinstance(each, Expr) for each in operands):
            return self.checked(find_op(_OPS[op])(*operands))
        if op is ast.Add and all(isinstance(each, tuple | list) for each in operands):
            return self.checked((*self.unpack(operands[0]), *self.unpack(operands[1])))
        numbers = [each.item() if isinstance(each, np.generic) else each for each in operands]
        kinds = {type(each) for each in numbers}
        exact = kinds <= {int, Poly} and op is not ast.Div
        if not (exact or kinds <= {int, float}) or (op not in _ARITHMETIC and op is not ast.Pow):
            listed = " and ".join(f"{each!r:.80}" for each in operands)
            hint = "R.dim_value(n, dtype) makes a tensor of a dimension" if Poly in kinds else None
            raise InvalidTypeError(f"cannot apply {_OPS[op]} to {listed}", hint=hint)
        try:
            result = _power(*numbers) if op is ast.Pow else _ARITHMETIC[op](*numbers)
        except (ArithmeticError, ValueError) as error:
            if isinstance(error, ScriptError):
                raise
            raise ScriptError(f"cannot compute this: {error}") from None
        limits.check_dim(result)
        return result

    def subscript(self, owner: Any, node: ast.expr) -> Any:
        if isinstance(node, ast.Slice):
            if not isinstance(owner, tuple | list):
                raise InvalidTypeError(
                    f"cannot slice {owner!r:.80}", hint="for tensors use strided_slice"
                )
            ends: Any = [end and self.value(end) for end in (node.lower, node.upper, node.step)]
            return tuple(self.unpack(owner)[slice(*ends)])
        index = self.key(node)
        if not isinstance(owner, Expr | tuple | list | dict):
            raise InvalidTypeError(f"cannot index {owner!r:.80}")
        if isinstance(owner, tuple | list) and not -len(owner) <= index < len(owner):
            raise OutOfRangeError(f"a tuple of {len(owner)} has no entry {index}")
        return owner[index]


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, Poly) or isinstance(exponent, Poly):
        if not isinstance(exponent, int) or not 0 <= exponent <= limits.HIGHEST_DEGREE:
            raise limits.beyond("this power of a dimension is out of range", limits.HIGHEST_DEGREE)
        result: Dim = 1
        for _ in range(exponent):
            result = result * base
            limits.check_dim(result)
        return result
    if isinstance(base, float) or isinstance(exponent, float) or exponent < 0:
        return math.pow(base, exponent)
    if abs(base) > 1:
        limits.at_most(limits.MOST_BITS, exponent, "an integer has too many bits")
    return base**exponent


def _extreme(which: Any, args: list[Any], named: dict[str, Any]) -> Any:
    if not named and len(args) > 1:
        if all(isinstance(arg, int | float) for arg in args):
            return which(args)
        if all(isinstance(arg, int | Poly) for arg in args):
            result, *others = args
            for other in others:
                result = (dim_min if which is min else dim_max)(result, other)
                limits.check_dim(result)
            return result
    raise InvalidTypeError(
        f"{which.__name__} takes two or more numbers or dimensions",
        hint=f"for tensors use R.{which.__name__} or R.{which.__name__}imum",
    )
