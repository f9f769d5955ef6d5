"""Small pieces of graph that several converters need."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from gradsmith.frontends.formulas import span
from gradsmith.frontends.onnx.sizes import OnnxSizes, simplest
from gradsmith.ir import Dim, Expr
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ir.types import replaced
from gradsmith.ops import op
from gradsmith.ops.primitives.arithmetic import as_dtype_of


def pieces(x: Expr, axis: int, counts: Sequence[Dim]) -> list[Expr]:
    """`x` cut along `axis` into pieces of `counts`, which add up to its size."""
    if len(counts) < 2:
        return [x] * len(counts)
    starts = list(itertools.accumulate(counts[:-1], initial=0))
    if all(isinstance(count, int) for count in counts):
        return list(op.split(x, starts[1:], axis))
    # `split` would clamp symbolic positions, and the pieces would not have these very sizes.
    return [span(x, axis, *bounds) for bounds in zip(starts, counts, strict=True)]


def unstacked(x: Expr, axis: int, count: int) -> list[Expr]:
    return [op.squeeze(piece, axis) for piece in pieces(x, axis, [1] * count)]


def joined(sizes: OnnxSizes, tensors: Sequence[Expr], axis: int) -> Expr:
    """`concat`, of tensors whose other sizes may be spelled in different ways."""
    axis %= tensors[0].ndim
    shape = [simplest(column) for column in zip(*(x.shape for x in tensors), strict=True)]
    fitted = [sizes.fit(x, replaced(shape, axis, x.shape[axis])) for x in tensors]
    return fitted[0] if len(fitted) == 1 else op.concat(fitted, axis)


def stacked(sizes: OnnxSizes, tensors: Sequence[Expr], axis: int) -> Expr:
    return joined(sizes, [op.expand_dims(x, axis) for x in tensors], axis)


def widened(function: Callable[[Expr], Any], x: Expr) -> Expr:
    """`function(x)`, rounded to half precision once and not after each of its ops."""
    return as_dtype_of(function(as_dtype_of(x, compute_dtype(x.dtype))), x.dtype)
