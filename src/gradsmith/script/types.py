"""The types that scripts write, and whether a value has the one that it is annotated with."""

from dataclasses import dataclass
from typing import Any

from gradsmith.errors import InvalidTypeError, ShapeError
from gradsmith.ir import TensorType, TupleType, Type
from gradsmith.ir.dtypes import as_dtype
from gradsmith.ir.types import ShapeType, same_shape, same_type


@dataclass(frozen=True)
class AnyShape:
    """An annotation that leaves a tensor's shape to be inferred."""

    dtype: str | None
    ndim: int | None

    def __repr__(self) -> str:
        rank = "" if self.ndim is None else f" of rank {self.ndim}"
        return f"a {self.dtype + ' ' if self.dtype else ''}tensor{rank}"


def Tensor(shape: Any = None, dtype: Any = None, ndim: int | None = None) -> Any:
    """A tensor's type; float32 by default. Without `shape`, it can annotate only a result."""
    ndim = None if ndim == -1 else ndim
    if shape is None:
        return AnyShape(None if dtype is None else as_dtype(dtype), ndim)
    type_ = TensorType(shape, "float32" if dtype is None else dtype)
    if ndim not in (None, type_.ndim):
        raise ShapeError(f"ndim={ndim!r:.80} contradicts the shape {type_.shape}")
    return type_


def Tuple(*fields: Any) -> Any:
    """A tuple's type: `R.Tuple(a, b)` or `R.Tuple([a, b])`."""
    if len(fields) == 1 and isinstance(fields[0], list | tuple):
        fields = tuple(fields[0])
    read = tuple(map(as_annotation, fields))
    return TupleType(read) if all(isinstance(each, Type) for each in read) else read


def Shape(values: Any) -> ShapeType:
    """The type of `shape_of`: an int64 vector known to hold `values`."""
    return ShapeType(values)


def as_annotation(value: Any) -> Any:
    """A type, an `AnyShape`, or a tuple that has one of those somewhere in it."""
    if value is Tensor or value is Tuple:
        return value()
    if isinstance(value, tuple | list):
        return Tuple(value)
    if not isinstance(value, Type | AnyShape):
        raise InvalidTypeError(f"expected a type such as R.Tensor(shape, dtype), not {value!r:.80}")
    return value


def fits(actual: Type, annotation: Any) -> bool:
    if isinstance(annotation, AnyShape):
        return (
            isinstance(actual, TensorType)
            and annotation.dtype in (None, actual.dtype)
            and annotation.ndim in (None, actual.ndim)
        )
    if isinstance(annotation, tuple):
        fields = actual.fields if isinstance(actual, TupleType) else ()
        return len(fields) == len(annotation) and all(map(fits, fields, annotation))
    if isinstance(annotation, ShapeType):
        return isinstance(actual, ShapeType) and same_shape(actual.dims, annotation.dims)
    return same_type(actual, annotation)
