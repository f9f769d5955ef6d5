"""Making one value wait for another."""

from gradsmith.errors import ShapeError
from gradsmith.ir import Expr, const
from gradsmith.ops.composite import composite
from gradsmith.ops.primitives.arithmetic import equal, not_equal, where


@composite("grad.after")
def after(x: Expr, scalar: Expr) -> Expr:
    """`x`, once `scalar` has been computed and every check behind it has passed."""
    if scalar.ndim:
        raise ShapeError(f"can only wait for a scalar, not {scalar.type}")
    always = equal(scalar, scalar) | not_equal(scalar, scalar)
    return where(always, x, const(0, x.dtype))
