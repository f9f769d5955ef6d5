"""The types of ops' parameters. An attribute's type checks its value and makes it canonical.

`X | Any` is an `X` inside the op, and lets callers pass whatever is converted to one.
"""

import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np

from gradsmith.errors import InvalidTypeError, InvalidValueError, ShapeError
from gradsmith.ir import Dim, Expr, Poly, Shape
from gradsmith.ir.dims.text import as_dim
from gradsmith.ir.dtypes import as_dtype
from gradsmith.ir.types import ShapeType, as_shape

# Takes the user's value and the call's first operand, if it has one. It must accept its results.
Converter: TypeAlias = Callable[[Any, Any], Any]


def hashable(value: Any) -> Any:
    """`value` as plain data that a script can spell."""
    if isinstance(value, list | tuple):
        return tuple(map(hashable, value))
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str | Poly):
        return value
    raise InvalidTypeError(f"an attribute holds numbers, text or lists of them, not {value!r:.80}")


def integer(value: Any, _: Any = None) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidTypeError(f"expected an integer, not {value!r:.80}") from None


def integers(value: Any, _: Any = None) -> tuple[int, ...]:
    is_list = isinstance(value, Iterable) and not isinstance(value, Expr)
    return tuple(map(integer, value if is_list else [value]))


def real(value: Any, _: Any = None) -> float:
    if not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"expected a number, not {value!r:.80}")
    return float(value)


def flag(value: Any, _: Any = None) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise InvalidTypeError(f"expected True or False, not {value!r:.80}")
    return bool(value)


def text(value: Any, _: Any = None) -> str:
    if not isinstance(value, str):
        raise InvalidTypeError(f"expected text, not {value!r:.80}")
    return value


def one_of(*choices: str) -> Converter:
    def convert(value: Any, _: Any) -> Any:
        if not isinstance(value, str) or value not in choices:
            raise InvalidValueError(f"{value!r:.80} is not one of {', '.join(choices)}")
        return value

    return convert


def optional(convert: Converter) -> Converter:
    return lambda value, first: None if value is None else convert(value, first)


def wrap_axis(value: Any, rank: int) -> int:
    axis = integer(value)
    if not -rank <= axis < rank:
        raise ShapeError(f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def one_axis(value: Any, x: Expr | None, added: int = 0) -> int:
    """An axis of `x`, once it has `added` more."""
    if x is None:
        raise InvalidValueError("there must be at least one tensor")
    return wrap_axis(value, x.ndim + added)


def axis_list(value: Any, x: Expr) -> tuple[int, ...]:
    """Distinct axes of `x`, in the order given."""
    axes = tuple(wrap_axis(axis, x.ndim) for axis in integers(value))
    if len(set(axes)) != len(axes):
        raise ShapeError(f"{value} names an axis twice")
    return axes


def axis_set(value: Any, x: Expr) -> tuple[int, ...]:
    """Distinct axes of `x` in rising order; None is all of them."""
    return tuple(range(x.ndim)) if value is None else tuple(sorted(axis_list(value, x)))


def dims(value: Any, _: Any = None) -> Shape:
    """A list of dimensions, or the result of `shape_of`."""
    if isinstance(value, Expr):
        if not isinstance(value.type, ShapeType):
            raise InvalidTypeError(f"expected a list of dimensions, not the tensor {value!r}")
        return value.type.dims
    return as_shape(value)


Operand: TypeAlias = Expr | Any  # or a number, a dimension or an array
Operands: TypeAlias = Sequence[Expr] | Any  # or a tuple-valued `Expr`
Axis = Annotated[int, one_axis]
OptionalAxis = Annotated[int | None, optional(one_axis)]
Axes = Annotated[tuple[int, ...] | Any, axis_set]
AxisList = Annotated[tuple[int, ...] | Any, axis_list]
Size = Annotated[Dim | Any, lambda value, _: as_dim(value)]
Sizes = Annotated[Shape | Any, dims]
DType = Annotated[str | Any, lambda value, _: as_dtype(value)]
OutDType = Annotated[Any, lambda v, _: None if v in (None, "", "void") else as_dtype(v)]
Int = Annotated[int, integer]
Ints = Annotated[tuple[int, ...] | Any, integers]
Real = Annotated[float, real]
Flag = Annotated[bool, flag]
Text = Annotated[str, text]
