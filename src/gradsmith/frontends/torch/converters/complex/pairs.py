"""Complex operands, and the table of the converters that take or make them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from gradsmith.frontends.formulas import span
from gradsmith.frontends.torch.converters.registry import (
    Site,
    Table,
    as_tensor,
    converts,
    op,
    stretched,
)
from gradsmith.ir import Expr
from gradsmith.ops.tensor.shapes import reshaped

COMPLEX_CONVERTERS: Table = {}
converts_complex = partial(converts, table=COMPLEX_CONVERTERS)


@dataclass(frozen=True)
class Complex:
    pairs: Expr

    @property
    def ndim(self) -> int:
        return self.pairs.ndim - 1

    def part(self, which: int) -> Expr:
        """The real or the imaginary part, as a view."""
        return reshaped(span(self.pairs, -1, which, 1), self.pairs.shape[:-1])


def part_of(value: Any, which: int, dtype: str) -> Expr:
    """The real or the imaginary part of any tensor or number."""
    if isinstance(value, Complex):
        return as_tensor(value.part(which), dtype)
    if isinstance(value, complex):
        return as_tensor((value.real, value.imag)[which], dtype)
    real = as_tensor(value, dtype)
    return op.zeros_like(real) if which else real


def for_a_part(site: Site) -> Site:
    """The site at which a real op makes one part of the complex result."""
    return site.giving(*site.shape[:-1])


def parts(site: Site, value: Any) -> tuple[Expr, Expr]:
    """Both parts of an operand, ready to broadcast against those of the complex result."""
    real, imag = (for_a_part(site).operand(part_of(value, n, site.dtype)) for n in (0, 1))
    return real, imag


def paired(site: Site, real: Expr, imag: Expr) -> Expr:
    """The complex result."""
    return op.stack(
        [stretched(as_tensor(x, site.dtype), site.shape[:-1]) for x in (real, imag)], -1
    )
