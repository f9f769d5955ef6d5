"""What the network ops share: their dtypes, and moves along single axes."""

import math
from typing import Annotated, Any

from gradsmith.errors import InvalidValueError
from gradsmith.ir import Dim, Expr, Shape, const
from gradsmith.ir.dtypes import FLOATS, compute_dtype
from gradsmith.ops.attributes import real
from gradsmith.ops.primitive import common_dtype
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.slices import unslice
from gradsmith.ops.primitives.views import dim_value, iota
from gradsmith.ops.tensor.shapes import reshaped


def probability(value: Any, _: Any = None) -> float:
    if not 0 <= real(value) <= 1:
        raise InvalidValueError(f"{value} is not between 0 and 1")
    return float(value)


Probability = Annotated[float, probability]


def floating(*operands: Expr | None) -> str:
    """The one floating dtype of the operands that are present."""
    return common_dtype([each for each in operands if each is not None], FLOATS)


def widened(x: Expr) -> Expr:
    """`x` in the dtype that it is computed in."""
    return as_dtype_of(x, compute_dtype(x.dtype))


def reciprocal(size: Dim, dtype: str) -> Expr:
    """`1 / size` as a scalar, since multiplying each element is cheaper than dividing it."""
    if isinstance(size, int) and size:
        return const(1 / size, dtype)
    return 1 / dim_value(size, dtype)


def along(x: Expr, axis: int, rank: int) -> Expr:
    """`x` with its axes starting at `axis` of `rank` axes, ready to broadcast."""
    return reshaped(x, (*[1] * axis, *x.shape, *[1] * (rank - axis - x.ndim)))


def flat_positions(shape: Shape) -> Expr:
    """Each element's row-major position in `shape`."""
    position: Expr = const(0, "int64")
    for axis, size in enumerate(shape):
        position = position * size + along(iota(size), axis, len(shape))
    return position


def never_empty(scores: Expr) -> Expr:
    """`scores` with -inf at the end of each row, so that even an empty row has a maximum."""
    *rows, size = scores.shape
    return unslice(scores, [0] * scores.ndim, (*rows, size + 1), [1] * scores.ndim, -math.inf)
