"""Adding up the gradients that reach one value, in the form that is cheapest to compute."""

import operator
from collections.abc import Sequence
from functools import cmp_to_key, reduce

from gradsmith.ir import Call, Dim, Expr, TensorType, const
from gradsmith.ir.dims import provably_at_most
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ops.composite import body_of
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.slices import concat, unslice
from gradsmith.ops.primitives.views import broadcast_to


def add_up(parts: Sequence[Expr], type_: TensorType) -> Expr:
    """The sum of `parts`, which have the shape of `type_` and any floating dtype, as a `type_`.

    Scatters come last, each a direct operand of an add, so that the back end can scatter into the
    rest of the sum and never fill a tensor with zeros.
    """
    if not parts:
        return broadcast_to(const(0, type_.dtype), type_.shape)
    if len(parts) > 1:
        parts = sorted(_join_bands(parts, type_), key=_is_scatter)
    rounds_once = len(parts) == 1 or [part.dtype for part in parts] == [type_.dtype] * 2
    dtype = type_.dtype if rounds_once else compute_dtype(type_.dtype)
    total: Expr = reduce(operator.add, (as_dtype_of(part, dtype) for part in parts))
    return as_dtype_of(total, type_.dtype)


def _is_scatter(part: Expr) -> bool:
    while isinstance(part, Call) and kind_of(part) is Kind.COMPOSITE:
        part = body_of(part)
    return kind_of(part) is Kind.SCATTER


def _band_axis(part: Call) -> int | None:
    """The axis along which `part` pads its operand with zeros, if that is all that it does."""
    if part.op is not unslice or part.attrs.value != 0 or set(part.attrs.steps) != {1}:
        return None
    spans = zip(part.attrs.starts, part.args[0].shape, part.shape, strict=True)
    axes = [axis for axis, (start, count, size) in enumerate(spans) if (start, count) != (0, size)]
    return axes[0] if len(axes) == 1 else None


def _join_bands(parts: Sequence[Expr], type_: TensorType) -> list[Expr]:
    """Replace padded slices that lie side by side with one concat.

    Otherwise the gradient of a tensor that is cut into n steps would cost n times its size.
    """
    others: list[Expr] = []
    bands: dict[int, list[Call]] = {}
    for part in parts:
        if isinstance(part, Call) and (axis := _band_axis(part)) is not None:
            bands.setdefault(axis, []).append(part)
        else:
            others.append(part)
    for axis, group in bands.items():
        others += _side_by_side(group, axis, type_) if len(group) > 1 else group
    return others


def _side_by_side(bands: Sequence[Call], axis: int, type_: TensorType) -> list[Expr]:
    """A concat of the bands that provably do not overlap, and the bands that are left over."""
    places: dict[tuple[Dim, Dim], list[Call]] = {}
    for band in bands:
        places.setdefault((band.attrs.starts[axis], band.args[0].shape[axis]), []).append(band)

    def piece(parts: Sequence[Expr], count: Dim) -> Expr:
        shape = (*type_.shape[:axis], count, *type_.shape[axis + 1 :])
        return add_up(parts, TensorType(shape, type_.dtype))

    def compare(a: tuple[Dim, Dim], b: tuple[Dim, Dim]) -> int:
        return provably_at_most(b[0], a[0]) - provably_at_most(a[0], b[0])

    size, pieces = type_.shape[axis], []
    left_over: list[Expr] = []
    reached: Dim = 0
    for start, count in sorted(places, key=cmp_to_key(compare)):
        if provably_at_most(reached, start) and provably_at_most(start + count, size):
            pieces += [piece([], start - reached)] if start != reached else []
            pieces.append(piece([band.args[0] for band in places[start, count]], count))
            reached = start + count
        else:
            left_over += places[start, count]
    if pieces and reached != size:
        pieces.append(piece([], size - reached))
    return [concat(pieces, axis), *left_over] if pieces else left_over
