"""The types of values: tensors with symbolic shapes, and tuples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from gradsmith.errors import InvalidTypeError, ShapeError
from gradsmith.ir.dims import Atom, Dim, product, provably_equal, substitute
from gradsmith.ir.dims.text import as_dim
from gradsmith.ir.dtypes import as_dtype, itemsize

Shape: TypeAlias = tuple[Dim, ...]


def as_shape(value: Any) -> Shape:
    """`value`, a sequence of dimensions or one alone, as a tuple. Entries may be negative."""
    if type(value) is tuple or (isinstance(value, Iterable) and not isinstance(value, str)):
        return tuple([entry if type(entry) is int else as_dim(entry) for entry in value])
    return (as_dim(value),)


@dataclass(frozen=True, init=False, repr=False, slots=True)
class TensorType:
    """A dense array's shape and dtype. A dimension is an integer, a name or arithmetic on them."""

    shape: Shape
    dtype: str

    def __init__(self, shape: Any, dtype: Any = "float32") -> None:
        dims = as_shape(shape)
        for dim in dims:
            if isinstance(dim, int) and not 0 <= dim < 1 << 63:
                raise ShapeError(f"the shape {dims} has a size that is negative or beyond 64 bits")
        object.__setattr__(self, "shape", dims)
        object.__setattr__(self, "dtype", as_dtype(dtype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * itemsize(self.dtype)

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True, init=False, repr=False, slots=True)
class ShapeType(TensorType):
    """An int64 vector known to hold `dims`, so that it can stand wherever a shape is expected."""

    dims: Shape

    def __init__(self, dims: Any) -> None:
        object.__setattr__(self, "dims", as_shape(dims))
        TensorType.__init__(self, (len(self.dims),), "int64")


@dataclass(frozen=True, init=False, repr=False, slots=True)
class TupleType:
    fields: tuple[Type, ...]

    def __init__(self, fields: Iterable[Type]) -> None:
        object.__setattr__(self, "fields", tuple(as_type(field) for field in fields))

    def __repr__(self) -> str:
        return f"({', '.join(map(repr, self.fields))})"


Type: TypeAlias = TensorType | TupleType


class Requirement(NamedTuple):
    """`margin >= 0` must hold. `message` has a `{}` for each of `values`."""

    margin: Dim
    message: str
    values: tuple[Dim, ...] = ()

    def explain(self, values: Sequence[Dim]) -> str:
        pieces = self.message.split("{}", len(values))
        return "".join(f"{a}{b}" for a, b in zip(pieces, [*values, ""], strict=False))


def as_type(value: Any) -> Type:
    if isinstance(value, TensorType | TupleType):
        return value
    if isinstance(value, tuple | list):
        return TupleType(value)
    raise InvalidTypeError(f"expected a TensorType or a tuple of them, not {value!r}")


def tensor_types(type_: Type) -> Iterator[TensorType]:
    """The tensors in `type_`, depth first."""
    if isinstance(type_, TensorType):
        yield type_
    else:
        for field in type_.fields:
            yield from tensor_types(field)


def substitute_type(type_: Type, sizes: Mapping[Atom, Dim]) -> Type:
    if isinstance(type_, TupleType):
        return TupleType(substitute_type(field, sizes) for field in type_.fields)
    if isinstance(type_, ShapeType):
        return ShapeType([substitute(dim, sizes) for dim in type_.dims])
    return TensorType([substitute(dim, sizes) for dim in type_.shape], type_.dtype)


def replaced(values: Iterable[Dim], axis: int, value: Dim) -> Shape:
    entries = list(values)
    entries[axis] = value
    return tuple(entries)


def same_shape(a: Shape, b: Shape) -> bool:
    return a == b or (len(a) == len(b) and all(map(provably_equal, a, b)))


def same_type(a: Type, b: Type) -> bool:
    if isinstance(a, TensorType) and isinstance(b, TensorType):
        return a.dtype == b.dtype and same_shape(a.shape, b.shape)
    if isinstance(a, TupleType) and isinstance(b, TupleType):
        return len(a.fields) == len(b.fields) and all(map(same_type, a.fields, b.fields))
    return False


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's broadcast of `shapes`, except that only a literal 1 stretches."""
    if len(distinct := {*shapes} - {()}) == 1:
        return distinct.pop()
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = dim
            elif dim != 1 and not provably_equal(dim, result[axis]):
                listed = " and ".join(map(str, shapes))
                raise ShapeError(f"cannot broadcast {listed}: {result[axis]} against {dim}")
    return tuple(result)
