"""Matrix products, kept whole so that a bias or a loss can fuse with them."""

from collections.abc import Sequence
from typing import Any

from gradsmith.frontends.torch.converters.registry import Site, converts, op
from gradsmith.ir import Expr


@converts("linear")
def linear(site: Site, x: Expr, weight: Expr, bias: Expr | None) -> Expr:
    return op.linear(x, weight, bias)


@converts("matmul", "mm.default", "bmm.default", "mv", "dot")
def matmul(site: Site, a: Expr, b: Expr) -> Expr:
    return op.matmul(a, b)


@converts("addmm.default", "baddbmm.default", "addmv")
def matmul_plus(site: Site, bias: Expr, a: Expr, b: Expr, *, beta: Any, alpha: Any) -> Expr:
    return _plus(site, bias, op.matmul(a, b), beta, alpha)


@converts("addbmm")
def summed_matmuls_plus(site: Site, bias: Expr, a: Expr, b: Expr, *, beta: Any, alpha: Any) -> Expr:
    return _plus(site, bias, op.einsum([a, b], "bij,bjk->ik"), beta, alpha)


def _plus(site: Site, bias: Expr, product: Expr, beta: Any, alpha: Any) -> Expr:
    product = product if alpha == 1 else product * site.operand(alpha)
    if beta == 0:  # the bias is then not read, and may hold NaN
        return product
    return product + site.operand(bias if beta == 1 else bias * site.operand(beta))


@converts("bilinear")
def bilinear(site: Site, a: Expr, b: Expr, weight: Expr, bias: Expr | None) -> Expr:
    y = op.einsum([a, weight, b], "...i,oij,...j->...o")
    return y if bias is None else y + bias


@converts("einsum")
def einsum(site: Site, equation: str, operands: Sequence[Expr], **_: Any) -> Expr:
    return op.einsum(operands, equation)
