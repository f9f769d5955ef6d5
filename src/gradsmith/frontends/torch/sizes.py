"""PyTorch's symbolic sizes as dimensions, and the conditions on them that a trace relies on.

Sizes and conditions are read as text, the one form that live and saved programs both have.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.torch.counts import TraceCounts
from gradsmith.ir import Dim, Expr, const, symbol
from gradsmith.ir.dims import (
    Atom,
    Symbol,
    ceil_divide,
    counts_of,
    dim_max,
    dim_min,
    product,
    provably_nonnegative,
    substitute,
)
from gradsmith.ir.dims.bounds import at_bounds
from gradsmith.ops.primitives import arithmetic, functions
from gradsmith.ops.primitives.views import dim_value
from gradsmith.ops.tensor.shapes import reshaped

_INTEGER: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv, "CeilDiv": ceil_divide, "Mod": operator.mod,
    "PythonMod": operator.mod, "Min": dim_min, "min": dim_min, "Max": dim_max, "max": dim_max,
}  # fmt: skip
_REAL: dict[str, Callable[..., Expr]] = {
    "Add": arithmetic.add, "Sub": arithmetic.subtract, "Mult": arithmetic.multiply,
    "Div": arithmetic.divide, "IntTrueDiv": arithmetic.divide, "FloatTrueDiv": arithmetic.divide,
    "Pow": functions.power, "FloatPow": functions.power, "USub": arithmetic.negative,
    "OpaqueUnaryFn_sqrt": functions.sqrt, "ToFloat": lambda x: x,
}  # fmt: skip
# Each gives a margin: a dimension that is at least 0 exactly where the comparison holds.
_COMPARISONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "GtE": lambda a, b: a - b,
    "Gt": lambda a, b: a - b - 1,
    "LtE": lambda a, b: b - a,
    "Lt": lambda a, b: b - a - 1,
    "Eq": lambda a, b: dim_min(a - b, b - a),
    "NotEq": lambda a, b: dim_max(a - b, b - a) - 1,
}
_SIGNS = {"GtE": ">=", "Gt": ">", "LtE": "<=", "Lt": "<", "Eq": "==", "NotEq": "!="}
_UNLIMITED = 1 << 62  # a margin this wide is PyTorch's way of saying that a count has no bound
_CONNECTIVES = {"And": "and", "BitAnd": "and", "Or": "or", "BitOr": "or"}


def _parts(node: ast.expr) -> tuple[str, list[ast.expr]]:
    """The name of the operator or function at the top of `node`, and its operands."""
    match node:
        case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
            return type(kind).__name__, [left, right]
        case ast.UnaryOp(unary, operand):
            return type(unary).__name__, [operand]
        case ast.BoolOp(connective, values):
            return type(connective).__name__, values
        case ast.Call(ast.Name(name), args) | ast.Call(ast.Attribute(_, name), args):
            return "NotEq" if name == "Ne" else name, args
    return "", []


def _tree(value: Any) -> ast.expr:
    return ast.parse(str(value), mode="eval").body


class TraceSizes:
    """The sizes of one trace. `conditions` maps what it assumed, in words, to margins.

    The `firm` conditions are those that our conversion relies on, and not only PyTorch's trace.
    """

    def __init__(self) -> None:
        self.conditions: dict[str, Dim] = {}
        self.firm: set[str] = set()
        self.example: dict[Atom, Dim] = {}
        self.counts = TraceCounts()
        self._symbols: dict[str, Dim] = {}
        self._equal: dict[Dim, Dim] = {}
        self._read: dict[Any, Dim] = {}

    def name(self, size: Any, name: str, example: int) -> None:
        """Call `size` by `name`, if it is a symbol that has no name yet."""
        if str(size).isidentifier() and str(size) not in self._symbols:
            self._symbols[str(size)] = symbol(name)
            self.example[Symbol(name)] = example

    def dim(self, size: Any) -> Dim:
        if isinstance(size, int):
            return size
        key = size.node.expr if hasattr(size, "node") else size  # spelling it out is slow
        if key not in self._read:
            self._read[key] = self._dim(_tree(size))
        return self._read[key]

    def real(self, value: Any) -> Expr:
        """A symbolic float, such as `seq ** -0.5`, as a float64 scalar."""
        return self._real(_tree(value))

    def negative(self, dim: Dim) -> bool:
        """Whether `dim` is below 0 in the example. It must then be so, or not, at every call."""
        if self.at_example(dim) < 0:
            self.require(f"{dim} < 0", -dim - 1)
            return True
        self.require(f"{dim} >= 0", dim)
        return False

    def at_example(self, dim: Dim) -> int:
        return int(substitute(at_bounds(dim), self.example))

    def restart(self) -> None:
        """Begin another conversion of the trace, which will give its counts the same names."""
        self.counts = TraceCounts()
        self._read.clear()

    def respelled(self, x: Expr) -> Expr:
        """`x`, with any count that PyTorch has since found to equal another size as that size."""
        theirs = self.counts.theirs
        sizes: dict[Atom, Dim] = {k: self.dim(theirs[k]) for k in counts_of(x.shape) if k in theirs}
        return reshaped(x, [substitute(size, sizes) for size in x.shape])

    def margin(self, condition: Any) -> Dim:
        """A dimension that is at least 0 exactly where a condition in PyTorch's symbols holds."""
        return self._condition(_tree(condition))[1]

    def assume(self, condition: Any, firm: bool = True) -> None:
        """Note a condition in PyTorch's symbols."""
        self.require(*self._condition(_tree(condition), certain=True), firm)

    def require(self, text: str, margin: Dim, firm: bool = True) -> None:
        if provably_nonnegative(margin):
            return
        if counts_of([margin]):
            if not holds(at_bounds(margin) - _UNLIMITED, self.example):
                self.counts.conditions[text] = margin
        else:
            self.conditions[text] = margin
            if firm:
                self.firm.add(text)

    def _dim(self, node: ast.expr) -> Dim:
        match node, _parts(node):
            case ast.Constant(int(value)), _:
                return value
            case ast.Name(name), _:
                if name in self.counts.by_symbol:
                    return self.counts.by_symbol[name]
                if name not in self._symbols:
                    raise UnsupportedError("a size depends on the data")
                return self._symbols[name]
            case _, ("USub", [operand]):
                return -self._dim(operand)
            case _, ("Pow" | "PowByNatural", [base, ast.Constant(int(count))]) if 0 <= count < 16:
                return product([self._dim(base)] * count)
            case _, ("TruncToInt" | "trunc", [ratio]):
                top, bottom = self._ratio(ratio)
                return ceil_divide(top, bottom) if self.negative(top) else top // bottom
            case _, ("FloorToInt" | "floor", [ratio]):
                return operator.floordiv(*self._ratio(ratio))  # type: ignore[no-any-return]
            case _, ("CeilToInt" | "ceil", [ratio]):
                return ceil_divide(*self._ratio(ratio))
            case _, (name, operands) if name in _INTEGER:
                dim = reduce(_INTEGER[name], map(self._dim, operands))
                return self._equal.get(dim, dim)
        raise UnsupportedError(f"the size {ast.unparse(node)} is not integer arithmetic")

    def _ratio(self, node: ast.expr) -> tuple[Dim, Dim]:
        """A float of sizes as an exact fraction, whose sign is on top."""
        match node, _parts(node):
            case ast.Constant(float(value)), _ if (value * 1024).is_integer():
                return value.as_integer_ratio()
            case _, ("ToFloat" | "float", [operand]):
                return self._ratio(operand)
            case _, ("Mult" | "Div" | "IntTrueDiv" | "FloatTrueDiv" as name, [left, right]):
                (a, b), (c, d) = self._ratio(left), self._ratio(right)
                if name == "Mult":
                    return a * c, b * d
                return (-a * d, -b * c) if self.negative(c) else (a * d, b * c)
        return self._dim(node), 1

    def _real(self, node: ast.expr) -> Expr:
        name, operands = _parts(node)
        if isinstance(node, ast.Constant):
            return const(node.value, "float64")
        if name in _REAL:
            return _REAL[name](*map(self._real, operands))
        return dim_value(self._dim(node), "float64")

    def _condition(self, node: ast.expr, certain: bool = False) -> tuple[str, Dim]:
        name, operands = _parts(node)
        if isinstance(node, ast.Constant):
            return str(node.value), 0 if node.value else -1
        if name in ("Not", "Invert"):
            text, margin = self._condition(operands[0])
            return f"not ({text})", -margin - 1
        if name in _CONNECTIVES:
            texts, margins = zip(*map(self._condition, operands), strict=True)
            word = _CONNECTIVES[name]
            combine = dim_min if word == "and" else dim_max
            return f"({f' {word} '.join(texts)})", reduce(combine, margins)
        if name not in _COMPARISONS:
            raise UnsupportedError(f"cannot check that {ast.unparse(node)}, as the model assumes")
        if name == "Eq" and certain and (bound := self._unclamped(*operands)):
            return bound
        a, b = map(self._dim, operands)
        if name == "Eq" and certain and self.counts.equate(a, b):
            self._read.clear()
        return f"{a} {_SIGNS[name]} {b}", _COMPARISONS[name](a, b)

    def _unclamped(self, left: ast.expr, right: ast.expr) -> tuple[str, Dim] | None:
        """Read `min(seq, 512) == seq`, which slicing a table leaves, as `seq <= 512`."""
        for clamp, other in ((left, right), (right, left)):
            name, operands = _parts(clamp)
            if name.lower() == "min" and len(operands) == 2:
                size, (a, b) = self._dim(other), map(self._dim, operands)
                if size in (a, b):
                    limit = b if size == a else a
                    self._equal[dim_min(a, b)] = size
                    self._read.clear()
                    return f"{size} <= {limit}", limit - size
        return None


def holds(margin: Dim, sizes: Mapping[Atom, Dim]) -> bool:
    return provably_nonnegative(substitute(margin, sizes))
