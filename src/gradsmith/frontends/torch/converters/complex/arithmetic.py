"""Complex arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any

from gradsmith.frontends import formulas
from gradsmith.frontends.torch.converters.complex.pairs import (
    Complex,
    converts_complex,
    for_a_part,
    paired,
    part_of,
    parts,
)
from gradsmith.frontends.torch.converters.registry import Site, op, refuse
from gradsmith.ir import Expr

Parts = tuple[Expr, Expr]


def _times(x: Parts, y: Parts) -> Parts:
    return x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]


def _is_complex(value: Any) -> bool:
    return isinstance(value, Complex | complex)


@converts_complex("complex")
def from_parts(site: Site, real: Expr, imag: Expr) -> Expr:
    return paired(site, real, imag)


@converts_complex("polar")
def from_polar(site: Site, radius: Expr, angle: Expr) -> Expr:
    radius, angle = map(for_a_part(site).operand, (radius, angle))
    return paired(site, radius * op.cos(angle), radius * op.sin(angle))


@converts_complex("abs", "absolute")
def magnitude(site: Site, x: Complex) -> Expr:
    return formulas.norm(x.pairs, 2, -1, False)


@converts_complex("angle")
def angle(site: Site, x: Complex) -> Expr:
    return op.atan2(x.part(1), x.part(0))


@converts_complex("conj", "_conj", "conj_physical", "_conj_physical")
def conjugate(site: Site, x: Complex) -> Expr:
    return paired(site, x.part(0), -x.part(1))


@converts_complex("neg", "negative")
def negative(site: Site, x: Complex) -> Expr:
    return -x.pairs


@converts_complex("exp")
def exponential(site: Site, x: Complex) -> Expr:
    return from_polar(site, op.exp(x.part(0)), x.part(1))


@converts_complex("add")
def add(site: Site, x: Any, y: Any, alpha: Any = 1) -> Expr:
    a, b = parts(site, x), parts(site, y)
    b = b if isinstance(alpha, int) and alpha == 1 else _times(b, parts(site, alpha))
    return paired(site, a[0] + b[0], a[1] + b[1])


@converts_complex("sub", "subtract")
def subtract(site: Site, x: Any, y: Any, alpha: Any = 1) -> Expr:
    return add(site, x, y, -alpha)


@converts_complex("rsub")
def subtract_from(site: Site, x: Any, y: Any, alpha: Any = 1) -> Expr:
    return add(site, y, x, -alpha)


def _product(site: Site, times: Callable[[Expr, Expr], Expr], x: Any, y: Any) -> Expr:
    """`times`, which is linear in each real operand, of complex ones."""
    (a, b), (c, d) = ((part_of(z, 0, site.dtype), part_of(z, 1, site.dtype)) for z in (x, y))
    if not _is_complex(x):
        return paired(site, times(a, c), times(a, d))
    if not _is_complex(y):
        return paired(site, times(a, c), times(b, c))
    return paired(site, times(a, c) - times(b, d), times(a, d) + times(b, c))


@converts_complex("mul", "multiply")
def multiply(site: Site, x: Any, y: Any) -> Expr:
    aligned = for_a_part(site).operand
    return _product(site, lambda a, b: aligned(a) * aligned(b), x, y)


@converts_complex("square")
def square(site: Site, x: Complex) -> Expr:
    return multiply(site, x, x)


@converts_complex("div.Tensor", "div.Scalar", "true_divide")
def divide(site: Site, x: Any, y: Any) -> Expr:
    top, (c, d) = parts(site, x), parts(site, y)
    if _is_complex(y):
        scale = op.stop_gradient(op.maximum(op.abs(c), op.abs(d)))  # or the squares may overflow
        top, c = _times(top, (c / scale, -d / scale)), c / scale * c + d / scale * d
    return paired(site, top[0] / c, top[1] / c)


@converts_complex("reciprocal")
def reciprocal(site: Site, x: Complex) -> Expr:
    return divide(site, 1, x)


@converts_complex("matmul", "mm.default", "bmm.default", "mv", "dot")
def matmul(site: Site, x: Any, y: Any) -> Expr:
    return _product(site, op.matmul, x, y)


@converts_complex("einsum")
def einsum(site: Site, equation: str, operands: Sequence[Any], **_: Any) -> Expr:
    refuse(len(operands) != 2, "of other than two complex operands")
    return _product(site, lambda a, b: op.einsum([a, b], equation), *operands)
