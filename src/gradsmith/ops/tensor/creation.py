"""Tensors made from shapes and numbers."""

import math
import numbers
from typing import Annotated, Any

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Dim, Expr, Poly, Type, const
from gradsmith.ir.attrs import Attrs
from gradsmith.ir.dims import ceil_divide, dim_max
from gradsmith.ir.dims.text import as_dim
from gradsmith.ir.dtypes import as_dtype, is_float
from gradsmith.ir.types import ShapeType
from gradsmith.ops.attributes import DType, Operand, Sizes, optional
from gradsmith.ops.composite import Composite, composite
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.slices import concat
from gradsmith.ops.primitives.views import broadcast_to, dim_value, iota, reshape


def _number(value: Any, _: Any = None) -> float | Dim:
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return as_dim(value)


Number = Annotated[Any, _number]  # an int, a float or a dimension
OptionalDType = Annotated[Any, optional(lambda value, _: as_dtype(value))]


def scalar(value: float | Dim, dtype: str) -> Expr:
    """A number or a dimension as a tensor of rank 0."""
    return dim_value(value, dtype) if isinstance(value, Poly) else const(value, dtype)


def dtype_for(*values: float | Dim) -> str:
    """The dtype of a tensor made from plain numbers, where none is asked for."""
    return "float32" if any(isinstance(value, float) for value in values) else "int64"


class _Fill(Composite):
    """Makes a plain `fill_value` in the result's dtype, so that it is not rounded on the way."""

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = super()._bind(args, kwargs)
        if given["dtype"] is not None and isinstance(given["fill_value"], int | float | Poly):
            given["fill_value"] = scalar(given["fill_value"], as_dtype(given["dtype"]))
        return given


@_Fill.named()
def full(shape: Sizes, fill_value: Operand, dtype: OptionalDType = None) -> Expr:
    """A tensor of `shape` filled with a scalar, by default in the scalar's dtype."""
    if fill_value.ndim:
        raise ShapeError(f"fill_value must be a scalar, not {fill_value.type}")
    return broadcast_to(as_dtype_of(fill_value, dtype or fill_value.dtype), shape)


@_Fill.named()
def full_like(x: Operand, fill_value: Operand, dtype: OptionalDType = None) -> Expr:
    """A tensor like `x` filled with a scalar."""
    return full(x.shape, fill_value, dtype or x.dtype)


@composite
def zeros(shape: Sizes, dtype: DType = "float32") -> Expr:
    """A tensor of zeros."""
    return broadcast_to(const(0, dtype), shape)


@composite
def ones(shape: Sizes, dtype: DType = "float32") -> Expr:
    """A tensor of ones."""
    return broadcast_to(const(1, dtype), shape)


@composite
def zeros_like(x: Operand, dtype: OptionalDType = None) -> Expr:
    """Zeros in the shape of `x`."""
    return zeros(x.shape, dtype or x.dtype)


@composite
def ones_like(x: Operand, dtype: OptionalDType = None) -> Expr:
    """Ones in the shape of `x`."""
    return ones(x.shape, dtype or x.dtype)


@composite
def arange(
    start: Number,
    end: Annotated[Any, optional(_number)] = None,
    step: Number = 1,
    dtype: OptionalDType = None,
) -> Expr:
    """`start, start + step, ...` short of `end`, or 0 up to a lone bound. It takes dimensions."""
    if end is None:
        start, end = 0, start
    if isinstance(step, Poly) or step == 0:
        raise InvalidValueError(f"the step must be a number other than zero, not {step}")
    dtype = dtype or dtype_for(start, end, step)
    given = [int(n) if isinstance(n, float) and n.is_integer() else n for n in (start, end, step)]
    start, end, step = given
    if not is_float(dtype_for(*given)):
        span = end - start if step > 0 else start - end
        values = iota(dim_max(ceil_divide(span, abs(step)), 0))
    elif all(not isinstance(n, Poly) and math.isfinite(n) for n in given):
        values = iota(max(math.ceil((end - start) / step), 0)).astype("float64")
    else:
        raise InvalidValueError(f"cannot count the steps of {step} from {start} to {end}")
    values = values if step == 1 else values * step
    return as_dtype_of(values if start == 0 else values + start, dtype)


class _ShapeOf(Composite):
    """The call's type remembers the dimensions, which the body's cannot."""

    def resolve(self, operands: dict[str, Any], attributes: dict[str, Any]) -> tuple[Attrs, Type]:
        return Attrs(attributes), ShapeType(operands["x"].shape)


@_ShapeOf.named()
def shape_of(x: Operand) -> Expr:
    """The shape of `x` as an int64 vector, which also serves wherever a shape is expected."""
    sizes = [reshape(scalar(size, "int64"), (1,)) for size in x.shape]
    return concat(sizes) if sizes else zeros((0,), "int64")
