"""Proving that a tensor holds one number up to a diagonal and another above it, as a causal mask
does. It may be a constant or a comparison of indices, under any views and elementwise ops."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradsmith.ir import Array, Call, Constant, Dim, Expr, Poly, Shape
from gradsmith.ir.dims import Counter, variables_of
from gradsmith.ir.dtypes import numpy_dtype
from gradsmith.loops.scalars import Index
from gradsmith.ops import op
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.interpreter import evaluate
from gradsmith.ops.primitive import Pointwise, broadcast_index

_MOST_READS = 128  # of elements, in one proof: it bounds the time and the depth of recursion

_INDEX_DTYPES = ("int32", "int64")
_VIEWS = (op.reshape, op.permute_dims, op.broadcast_to, op.slice, op.require, op.stop_gradient)
_ARITHMETIC: dict[Any, Callable[..., Dim]] = {
    op.add: operator.add,
    op.subtract: operator.sub,
    op.multiply: operator.mul,
    op.negative: operator.neg,
    op.astype: lambda a: a,
}
_MARGINS: dict[Any, Callable[[Dim, Dim], Dim]] = {  # at least 0 where the comparison holds
    op.less: lambda a, b: b - a - 1,
    op.less_equal: lambda a, b: b - a,
    op.greater: lambda a, b: a - b - 1,
    op.greater_equal: lambda a, b: a - b,
}


class CausalMask(NamedTuple):
    """`lower` where `column <= row + diagonal`, else `upper`. With no diagonal they are equal."""

    diagonal: Dim | None
    lower: Any
    upper: Any


_Element: TypeAlias = CausalMask | Poly | None  # a polynomial in the indices, or None for unknown


def causal_mask_of(x: Expr, shape: Shape) -> CausalMask | None:
    """What every matrix of `x`, broadcast to `shape`, provably holds."""
    at = tuple(Counter(f"t{axis}", size).dim for axis, size in enumerate(shape))
    found = _Proof(at[-2] - at[-1]).element(x, broadcast_index(at, x.shape))
    return found if isinstance(found, CausalMask) else None


def number_in(x: Expr) -> float | None:
    """The one number that `x` provably holds everywhere."""
    found = causal_mask_of(x, (1, 1, *x.shape))
    return float(found.lower) if found is not None and found.diagonal is None else None


def _uniform(value: Any) -> CausalMask:
    return CausalMask(None, value, value)


class _Proof:
    def __init__(self, row_less_column: Dim) -> None:
        self.row_less_column, self.reads = row_less_column, 0

    def element(self, node: Expr, at: Index) -> _Element:
        self.reads += 1
        if isinstance(node, Constant):
            return self._in_constant(node.data, at)
        if not isinstance(node, Call) or self.reads > _MOST_READS:
            return None
        if node.op is op.iota:
            return _index(at[0], node.dtype)
        if node.op is op.dim_value:
            return _index(node.attrs.dim, node.dtype)
        if node.op in _VIEWS:
            source: Any = Pointwise.of(node).lower(at, lambda index: index)  # where it reads
            return self.element(node.args[0], source)
        if kind_of(node) is not Kind.ELEMENTWISE:
            return None
        operands = []
        for arg in node.args:
            if (operand := self.element(arg, broadcast_index(at, arg.shape))) is None:
                return None
            operands.append(operand)
        masks = [each for each in operands if isinstance(each, CausalMask)]
        if len(masks) == len(operands):
            return _on_both_sides(node, masks)
        return self._on_indices(node, operands)

    def _on_indices(self, node: Call, operands: Sequence[CausalMask | Poly]) -> _Element:
        if node.args[0].dtype not in _INDEX_DTYPES:
            return None
        if any(isinstance(each, CausalMask) and each.diagonal is not None for each in operands):
            return None
        dims = [int(each.lower) if isinstance(each, CausalMask) else each for each in operands]
        if node.op in _MARGINS:
            return self._split(_MARGINS[node.op](*dims), np.True_, np.False_)
        return _index(_ARITHMETIC[node.op](*dims), node.dtype) if node.op in _ARITHMETIC else None

    def _split(self, margin: Dim, inside: Any, outside: Any) -> CausalMask | None:
        """`inside` where `margin >= 0` and `outside` elsewhere, if a diagonal parts the two."""
        for each, lower, upper in ((margin, inside, outside), (-margin - 1, outside, inside)):
            diagonal = each - self.row_less_column
            if not any(isinstance(atom, Counter) for atom in variables_of(diagonal)):
                return CausalMask(diagonal, lower, upper)
        return None

    def _in_constant(self, data: Array, at: Index) -> _Element:
        if data.size == 0:
            return None
        first = data.flat[0]
        if data.size == 1 or (data == first).all():
            return _uniform(first)
        if data.size in data.shape:
            counts_up = np.array_equal(data.ravel(), first + np.arange(data.size))
            if not counts_up or data.dtype.name not in _INDEX_DTYPES:
                return None
            return _index(int(first) + at[data.shape.index(data.size)], data.dtype.name)
        matrix = data[(0,) * (data.ndim - 2)]
        (rows, columns), lower, upper = matrix.shape, matrix[-1, 0], matrix[0, -1]
        # The diagonals that hold `lower` are counted along the left edge and the top.
        diagonal = int((matrix[:, 0] == lower).sum() + (matrix[0, 1:] == lower).sum()) - rows
        if not (data == np.where(np.tri(rows, columns, diagonal, bool), lower, upper)).all():
            return None
        return self._split(at[-2] + diagonal - at[-1], lower, upper)


def _index(dim: Dim, dtype: str) -> _Element:
    if isinstance(dim, Poly):
        return dim if dtype in _INDEX_DTYPES else None
    return _uniform(np.array(dim).astype(numpy_dtype(dtype)))


def _on_both_sides(node: Call, operands: Sequence[CausalMask]) -> CausalMask | None:
    diagonals = {each.diagonal for each in operands} - {None}
    if len(diagonals) > 1:
        return None
    pairs = [Constant(np.array([each.lower, each.upper])) for each in operands]
    lower, upper = evaluate(node.with_args(pairs))
    return CausalMask(diagonals.pop(), lower, upper) if diagonals else _uniform(lower)
