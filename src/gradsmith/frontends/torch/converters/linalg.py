"""Linear systems, Cholesky factors and determinants."""

import math
from functools import reduce
from typing import Any

from gradsmith.frontends.torch.converters.registry import Site, as_tensor, converts, op, refuse
from gradsmith.ir import Expr
from gradsmith.ops.primitives import matrices
from gradsmith.ops.primitives.domains import check_domain
from gradsmith.ops.primitives.matrices import diagonal_mask, transposed
from gradsmith.ops.tensor.shapes import reshaped

_TAYLOR_RADIUS, _TAYLOR_TERMS = 0.5, 12  # the series is then off by 2e-14
_MOST_SQUARINGS = 16


def _identity(a: Expr) -> Expr:
    return diagonal_mask(a).astype(a.dtype)


@converts("linalg_solve")
def solve(site: Site, a: Expr, b: Expr, *, left: bool, solver: Any = op.solve) -> Any:
    has_vectors = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    if has_vectors:
        refuse(not left, "of vectors, with left=False")
        return reshaped(solver(a, op.expand_dims(b, -1)), site.shape)
    return solver(a, b) if left else transposed(solver(transposed(a), transposed(b)))


@converts("linalg_inv", "inverse")
def inverse(site: Site, a: Expr) -> Expr:
    return op.solve(a, _identity(a))


@converts("linalg_matrix_power", "matrix_power")
def power(site: Site, a: Expr, exponent: int) -> Expr:
    base, factors = inverse(site, a) if exponent < 0 else a, []
    for bit in range(abs(exponent).bit_length()):
        factors += [base] if abs(exponent) >> bit & 1 else []
        base = base @ base
    return reduce(op.matmul, factors) if factors else site.filled(_identity(a))


@converts("linalg_solve_ex")
def solve_unchecked(site: Site, a: Expr, b: Expr, *, left: bool, check_errors: bool) -> list[Any]:
    return [solve(site, a, b, left=left, solver=op.solve if check_errors else matrices.solve), None]


@converts("linalg_inv_ex")
def inverse_unchecked(site: Site, a: Expr, *, check_errors: bool) -> list[Expr | None]:
    return [(op.solve if check_errors else matrices.solve)(a, _identity(a)), None]


@converts("linalg_matrix_exp", "matrix_exp")
def exponential(site: Site, a: Expr) -> Expr:
    """Scaling and squaring (Moler and Van Loan, 2003), around Taylor's series."""
    a = as_tensor(a, "float64")
    norm = op.sqrt(op.sum(op.square(op.stop_gradient(a)), (-2, -1), True))
    halvings = op.maximum(op.ceil(op.log(norm / _TAYLOR_RADIUS) / math.log(2)), 0)
    message = f"matrix_exp takes a norm of at most {_TAYLOR_RADIUS * 2**_MOST_SQUARINGS:g}"
    fits = op.equal(check_domain((halvings > _MOST_SQUARINGS).astype("int64"), message), 0)
    small, y = op.where(fits, a / 2**halvings, 0), _identity(a)
    for term in range(_TAYLOR_TERMS, 0, -1):
        y = _identity(a) + small @ y / term
    for done in range(_MOST_SQUARINGS):
        base = op.where(halvings > done, y, 0)  # so that a square that is not taken cannot overflow
        y = op.where(halvings > done, base @ base, y)
    return y


@converts("linalg_solve_triangular")
def solve_triangular(
    site: Site, a: Expr, b: Expr, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Expr:
    a = op.where(diagonal_mask(a), 1, a) if unitriangular else a
    if left:
        return op.solve_triangular(a, b, not upper)
    return transposed(op.solve_triangular(transposed(a), transposed(b), upper))


@converts("triangular_solve")
def solve_triangular_for(
    site: Site, b: Expr, a: Expr, upper: bool, transpose: bool, unit: bool
) -> list[Expr | None]:
    a = transposed(a) if transpose else a
    return [solve_triangular(site, a, b, upper=upper != transpose, unitriangular=unit), None]


@converts("linalg_cholesky", "cholesky")
def cholesky(site: Site, a: Expr, upper: bool = False) -> Expr:
    return transposed(op.cholesky(transposed(a))) if upper else op.cholesky(a)


@converts("linalg_cholesky_ex")
def cholesky_and_status(site: Site, a: Expr, *, upper: bool, check_errors: bool) -> list[Expr]:
    """The status counts from 1 to the first leading minor that is not positive, or is 0."""
    y = (op.cholesky if check_errors else matrices.cholesky)(transposed(a) if upper else a)
    failed = op.sum((diagonal_mask(y) & op.isnan(y)).astype("int64"), (-2, -1))
    return [transposed(y) if upper else y, op.where(failed > 0, a.shape[-1] + 1 - failed, 0)]


@converts("cholesky_solve")
def solve_by_factor(site: Site, b: Expr, factor: Expr, upper: bool) -> Expr:
    lower = transposed(factor) if upper else factor

    def solved(side: Expr) -> Expr:
        return op.solve_triangular(transposed(lower), op.solve_triangular(lower, side), lower=False)

    # PyTorch gives a gradient to the triangle that it does not read, as if that were zeros.
    unread = op.triu(lower, 1) - op.stop_gradient(op.triu(lower, 1))
    change = unread @ transposed(op.tril(lower))
    return solved(b - (change + transposed(change)) @ solved(b))


@converts("cholesky_inverse")
def inverse_by_factor(site: Site, factor: Expr, upper: bool) -> Expr:
    return solve_by_factor(site, _identity(factor), factor, upper)


@converts("linalg_det", "det")
def determinant(site: Site, a: Expr) -> Expr:
    return op.det(a)


@converts("linalg_slogdet", "slogdet")
def sign_and_logarithm(site: Site, a: Expr) -> Any:
    return list(op.slogdet(a))


@converts("logdet")
def log_determinant(site: Site, a: Expr) -> Expr:
    sign, logarithm = op.slogdet(a)
    return op.where(sign < 0, math.nan, logarithm)
