"""Linear systems, factors and determinants, of small matrices on the last two axes."""

from gradsmith.ir import Expr
from gradsmith.ir.dtypes import FLOATS
from gradsmith.ops.attributes import Flag, Operand
from gradsmith.ops.composite import composite
from gradsmith.ops.primitive import common_dtype
from gradsmith.ops.primitives import matrices
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.functions import exp
from gradsmith.ops.tensor.shapes import squeeze
from gradsmith.ops.tensor.slicing import split


@composite(widen=True)
def solve(a: Operand, b: Operand) -> Expr:
    """The `x` of `a @ x = b`, for matrices whose batches broadcast. A singular `a` is an error."""
    return matrices.finite(matrices.solve(a, b), [a, b], "cannot solve with a singular matrix")


@composite(widen=True)
def solve_triangular(a: Operand, b: Operand, lower: Flag = True) -> Expr:
    """`solve`, reading only one triangle of `a`. A zero on its diagonal gives infinity or NaN."""
    return matrices.solve_lower(a, b) if lower else matrices.solve(a, b, upper=True)


@composite(widen=True)
def cholesky(a: Operand) -> Expr:
    """The lower triangular `y` of `y @ y.T = a`. It reads the lower triangle of `a`, which must be
    positive definite, and the gradient is symmetric."""
    message = "cholesky needs a matrix that is positive definite"
    return matrices.finite(matrices.cholesky(a), [a], message)


def _sign_and_logarithm(a: Expr) -> list[Expr]:
    """In float64, since exp magnifies the rounding of a logarithm."""
    common_dtype([a], FLOATS)
    both = matrices.log_determinant(as_dtype_of(a, "float64"))
    return [squeeze(part, -1) for part in split(both, 2, -1)]


@composite
def slogdet(a: Operand) -> tuple[Expr, ...]:
    """The sign of each determinant, and the logarithm of its magnitude."""
    return tuple(as_dtype_of(part, a.dtype) for part in _sign_and_logarithm(a))


@composite
def det(a: Operand) -> Expr:
    """The determinant of each matrix. The gradient at a singular one is an error."""
    sign, logarithm = _sign_and_logarithm(a)
    return as_dtype_of(sign * exp(logarithm), a.dtype)
