"""Gaussian elimination and Cholesky factorization, for batches of small matrices.

The loops are the unblocked ones of Golub and Van Loan, *Matrix Computations*. Where a matrix is
singular or not positive definite, the result is not finite.
"""

import math
from collections.abc import Sequence

import numpy as np

from gradsmith.errors import ShapeError
from gradsmith.ir import Array, Dim, Expr, TensorType
from gradsmith.ir.dims import provably_equal
from gradsmith.loops.scalars import Scalar, apply, index_value, number, select
from gradsmith.loops.writer import Elements, LoopWriter
from gradsmith.ops.attributes import Flag, Operand
from gradsmith.ops.primitive import Gradients, Primitive, common_dtype
from gradsmith.ops.primitives.arithmetic import equal, logical_not, where
from gradsmith.ops.primitives.domains import check_domain
from gradsmith.ops.serial import Serial
from gradsmith.ops.tensor.elementwise import isfinite
from gradsmith.ops.tensor.products import matmul
from gradsmith.ops.tensor.shapes import moved, positions, reshaped, tril, triu
from gradsmith.ops.tensor.slicing import Span, cut, flip
from gradsmith.ops.tensor.statistics import reduce_all


def transposed(a: Expr) -> Expr:
    return moved(a, -1, -2)


def diagonal_mask(a: Expr) -> Expr:
    return equal(positions(a.shape, a.ndim - 2), positions(a.shape, a.ndim - 1))


def finite(y: Expr, operands: Sequence[Expr], message: str) -> Expr:
    """The matrices `y`. It is an error if one is not finite although its `operands` are."""
    fails = logical_not(reduce_all(isfinite(y), (-2, -1), True))
    for x in operands:
        fails = fails & reduce_all(isfinite(x), (-2, -1), True)
    return where(equal(check_domain(fails.astype("int64"), message), 0), y, 0)


class _OfSquares(Serial):
    in_step = True
    a: Operand

    def result(self, *core: Dim) -> TensorType:
        return TensorType((*self.batch(), *core), common_dtype(self.args, ("float32", "float64")))

    def size(self) -> Dim:
        if self.a.ndim < 2 or not provably_equal(*self.a.shape[-2:]):
            raise ShapeError(f"needs a square matrix or a batch of them, not {self.a.type}")
        size: Dim = self.a.shape[-1]
        return size

    def cycles(self) -> Dim:
        return self.size() * self.size() * (self.size() + self.args[-1].shape[-1])


def _side_by_side(code: LoopWriter, *parts: Elements) -> Elements:
    rows = parts[0].shape[0]
    start: Dim = 0
    matrix = code.array("matrix", parts[0].dtype, (rows, sum(each.shape[1] for each in parts)))
    for part in parts:
        with code.loop("row", rows) as row, code.loop("column", part.shape[1]) as column:
            code.set(matrix(row, start + column), part(row, column))
        start += part.shape[1]
    return matrix


def _eliminate(code: LoopWriter, matrix: Elements, k: Dim) -> Scalar:
    """Clear column `k` below the diagonal, with partial pivoting; say if rows were swapped."""
    rows, columns = matrix.shape
    best = code.variable("best", index_value(k))
    peak = code.variable("peak", apply("abs", matrix(k, k)))
    with code.loop("row", rows, k + 1) as row:
        magnitude = apply("abs", matrix(row, k))
        code.set(best, select(magnitude > peak, index_value(row), best))
        code.set(peak, apply("max", magnitude, peak))
    pivot = code.position("pivot", best)
    with code.loop("column", columns, k) as column:
        held = code.variable("held", matrix(pivot, column))
        code.set(matrix(pivot, column), matrix(k, column))
        code.set(matrix(k, column), held)
    with code.loop("row", rows, k + 1) as row:
        factor = code.variable("factor", select(peak.eq(0), 0, matrix(row, k) / matrix(k, k)))
        with code.loop("column", columns, k + 1) as column:
            code.set(matrix(row, column), matrix(row, column) - factor * matrix(k, column))
    return best.ne(index_value(k))


class Solve(_OfSquares):
    """The `x` of `a @ x = b`. If `a` is `upper`, what lies below its diagonal counts as zero."""

    core_ranks = (2, 2)
    b: Operand
    upper: Flag = False

    def infer(self) -> TensorType:
        if self.b.ndim < 2 or not provably_equal(self.size(), self.b.shape[-2]):
            raise ShapeError(f"cannot solve {self.a.type} for {self.b.type}")
        return self.result(*self.b.shape[-2:])

    def reference(self, a: Array, b: Array) -> Array:
        a = (np.triu(a) if self.upper else a).astype(np.float64)
        singular = (np.linalg.slogdet(a).sign == 0)[..., None, None]
        x = np.linalg.solve(np.where(singular, np.eye(a.shape[-1]), a), b)
        return np.where(singular, np.nan, x)

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        db = (solve_lower if self.upper else solve)(transposed(self.a), dy)
        da = -matmul(db, transposed(y))
        return triu(da) if self.upper else da, db

    def write(self, code: LoopWriter, out: Elements, a: Elements, b: Elements) -> None:
        (size, count), matrix = out.shape, _side_by_side(code, a, b)
        if not self.upper:
            with code.loop("k", size) as k:
                _eliminate(code, matrix, k)
        with code.loop("back", size) as back, code.loop("side", count) as side:
            row = size - 1 - back
            rest = code.variable("rest", matrix(row, size + side))
            with code.loop("known", size, row + 1) as known:
                code.set(rest, rest - matrix(row, known) * matrix(known, size + side))
            code.set(matrix(row, size + side), rest / matrix(row, row))
            code.set(out(row, side), matrix(row, size + side))


solve = Primitive("internal.solve", Solve)


def solve_lower(a: Expr, b: Expr) -> Expr:
    """`solve` for the lower triangle of `a`, which is an upper one backward."""
    return flip(solve(flip(a, (-2, -1)), flip(b, -2), upper=True), -2)


class LogDeterminant(_OfSquares):
    """The sign of each determinant and the logarithm of its magnitude, on a last axis."""

    core_ranks = (2,)

    def infer(self) -> TensorType:
        self.size()
        return self.result(2)

    def reference(self, a: Array) -> Array:
        return np.stack(np.linalg.slogdet(a), -1)

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        inverse = solve(transposed(self.a), diagonal_mask(self.a).astype(dy.dtype))
        message = "the determinant of a singular matrix cannot be differentiated"
        scale = reshaped(cut(dy, {dy.ndim - 1: Span(1, 1)}), (*self.batch(), 1, 1))
        return (scale * finite(inverse, [self.a], message),)

    def write(self, code: LoopWriter, out: Elements, a: Elements) -> None:
        matrix = _side_by_side(code, a)
        sign = code.variable("sign", number(1, a.dtype))
        total = code.variable("total", number(0, a.dtype))
        with code.loop("k", a.shape[0]) as k:
            swapped, pivot = _eliminate(code, matrix, k), matrix(k, k)
            code.set(sign, select(pivot.eq(0), 0, select(swapped ^ (pivot < 0), -sign, sign)))
            code.set(total, total + apply("log", apply("abs", pivot)))
        code.set(out(0), sign)
        code.set(out(1), total)


log_determinant = Primitive("internal.log_determinant", LogDeterminant)


class Cholesky(_OfSquares):
    """The lower triangular `y` of `y @ y.T = a`, from the lower triangle of `a`. From the first
    leading minor that is not positive, its diagonal is NaN."""

    core_ranks = (2,)

    def infer(self) -> TensorType:
        return self.result(self.size(), self.size())

    def reference(self, a: Array) -> Array:
        y = np.zeros(a.shape)
        for k in range(a.shape[-1]):
            rest = a[..., k:, k] - np.sum(y[..., k:, :k] * y[..., k : k + 1, :k], -1)
            y[..., k:, k] = rest / np.sqrt(np.where(rest[..., :1] > 0, rest[..., :1], np.nan))
        return y

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        """Murray, "Differentiation of the Cholesky decomposition", 2016. It is symmetric."""
        upper = transposed(y)
        inner = tril(matmul(upper, dy))
        inner = where(diagonal_mask(y), inner, inner + transposed(inner)) * 0.5
        return (solve(upper, transposed(solve(upper, inner, upper=True)), upper=True),)

    def write(self, code: LoopWriter, out: Elements, a: Elements) -> None:
        size, y = a.shape[0], _side_by_side(code, a)
        with code.loop("k", size) as k:
            with code.loop("row", size, k) as row:
                rest = code.variable("rest", y(row, k))
                with code.loop("j", k) as j:
                    code.set(rest, rest - y(row, j) * y(k, j))
                code.set(y(row, k), rest)
            root = code.variable("root", apply("sqrt", select(y(k, k) > 0, y(k, k), math.nan)))
            code.set(out(k, k), root)
            with code.loop("row", size, k + 1) as row:
                code.set(y(row, k), y(row, k) / root)
                code.set(out(row, k), y(row, k))
                code.set(out(k, row), 0)


cholesky = Primitive("internal.cholesky", Cholesky)
