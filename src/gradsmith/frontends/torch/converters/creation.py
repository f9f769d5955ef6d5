"""Tensors made from sizes and numbers. They stay formulas, and fuse into whatever reads them."""

from functools import partial
from typing import Any

import numpy as np

from gradsmith.frontends.torch.converters.registry import Site, as_tensor, converts, op, refuse
from gradsmith.ir import Expr, const


@converts(
    "zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty", "empty_strided",
    "empty_permuted", "new_empty_strided",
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


def _triangle_places(
    places: Any, site: Site, rows: Any, columns: Any, offset: int, **_: Any
) -> Expr:
    refuse(not isinstance(rows, int) or not isinstance(columns, int), "of a symbolic size")
    return const(np.stack(places(rows, offset, columns)), "int64")


converts("tril_indices")(partial(_triangle_places, np.tril_indices))
converts("triu_indices")(partial(_triangle_places, np.triu_indices))


@converts("one_hot")
def one_hot(site: Site, labels: Expr, classes: Any) -> Expr:
    return op.one_hot(labels, 1, 0, site.shape[-1], dtype="int64")
