"""Tensors made from sizes and numbers. They stay formulas, and fuse into whatever reads them."""

import math
from typing import Any

from gradsmith.frontends.torch.converters.registry import Site, as_tensor, converts, nn, op, refuse
from gradsmith.ir import Expr
from gradsmith.ir.dtypes import is_float


@converts(
    "zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty", "empty_strided",
    "empty_permuted",
)  # fmt: skip
def zeros(site: Site, *_: Any, **__: Any) -> Expr:
    return site.filled(0)


@converts("ones", "ones_like", "new_ones")
def ones(site: Site, *_: Any, **__: Any) -> Expr:
    return site.filled(1)


@converts("full", "full_like", "new_full", "fill", "scalar_tensor")
def full(site: Site, *args: Any, **_: Any) -> Expr:
    return site.filled(args[-1])


@converts("copy")
def copy(site: Site, destination: Expr, source: Expr, non_blocking: bool) -> Expr:
    return site.filled(source)


@converts("arange")
def arange(site: Site, *bounds: Any, **_: Any) -> Expr:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    exact = not any(isinstance(bound, float | Expr) for bound in (start, step))
    dtype = "int64" if exact else "float64"
    values = as_tensor(op.iota(site.shape[0]), dtype)
    values = values if step == 1 else values * as_tensor(step, dtype)
    return values if start == 0 else values + as_tensor(start, dtype)


@converts("eye")
def eye(site: Site, *_: Any, **__: Any) -> Expr:
    rows, columns = site.shape
    return op.equal(op.reshape(op.iota(rows), (rows, 1)), op.iota(columns))


@converts("tril")
def lower_triangle(site: Site, x: Expr, diagonal: Any) -> Expr:
    return op.tril(x, diagonal)


@converts("triu")
def upper_triangle(site: Site, x: Expr, diagonal: Any) -> Expr:
    return op.triu(x, diagonal)


@converts("one_hot")
def one_hot(site: Site, labels: Expr, classes: Any) -> Expr:
    return op.one_hot(labels, 1, 0, site.shape[-1], dtype="int64")


def _draw(site: Site, options: dict[str, Any]) -> Expr:
    refuse(options.get("generator") is not None, "with its own generator")
    return nn.uniform(site.shape)


@converts("rand", "rand_like")
def rand(site: Site, *_: Any, **options: Any) -> Expr:
    return _draw(site, options)


@converts("uniform")
def uniform(site: Site, x: Expr, low: float, high: float, **options: Any) -> Expr:
    return _draw(site, options) * float(high - low) + float(low)


@converts("bernoulli")
def bernoulli(site: Site, x: Expr, chance: Any = None, **options: Any) -> Expr:
    return _draw(site, options) < site.operand(x if chance is None else chance, "float32")


@converts("randn", "randn_like")
def randn(site: Site, *_: Any, **options: Any) -> Expr:
    """The Box-Muller transform. A draw is below 1, so the logarithm is finite."""
    refuse(not is_float(site.dtype), "of integers")
    radius = op.sqrt(-2 * op.log1p(-_draw(site, options)))
    return radius * op.cos(_draw(site, options) * (2 * math.pi))


@converts("normal.default")
def normal(site: Site, x: Expr, mean: float, deviation: float, **options: Any) -> Expr:
    return randn(site, **options) * float(deviation) + float(mean)
