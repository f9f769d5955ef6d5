"""Symbolic sizes: naming a model's dynamic axes, and what its ops assume about them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from onnx import ValueInfoProto

from gradsmith.errors import ShapeError, UnsupportedError
from gradsmith.frontends.onnx.protos import dtype_of
from gradsmith.ir import Dim, Expr, Poly, Requirement, Shape, TensorType, symbol
from gradsmith.ir.dims import (
    Atom,
    Symbol,
    key_of,
    provably_equal,
    provably_nonnegative,
    split_linear,
    symbols_of,
)
from gradsmith.ir.identifiers import Identifiers
from gradsmith.ir.origin import current_origin
from gradsmith.ir.types import replaced
from gradsmith.ops import op

# What exporters write for an axis that has no name. Two of these need not be equal.
_PLACEHOLDERS = ("", "?", "*", "-1", "None")


class OnnxSizes:
    """The dimensions of one model.

    ONNX compares sizes as it runs, and we must choose one graph for all of them. Where a model
    relies on something that cannot be proved, it is assumed here and checked at every call.
    """

    def __init__(self, chosen: Iterable[str] = ()) -> None:
        """`chosen` are the names that the user gives to axes."""
        self.exported: dict[Atom, Dim] = {}  # the file's fixed sizes that are now symbols
        self._symbols: dict[object, Poly] = {name: symbol(name) for name in chosen}
        self._names = Identifiers(map(str, self._symbols))
        self._assumptions: dict[Dim, Requirement] = {}

    def input_type(self, value: ValueInfoProto, named: Mapping[int, str]) -> TensorType:
        """The type of an input, with the user's names for some of its axes."""
        kind = value.type.WhichOneof("value")
        if kind != "tensor_type":
            raise UnsupportedError(
                f"of {kind or 'no type'}, not a tensor".replace("_type", " type")
            )
        declared = value.type.tensor_type
        dtype = dtype_of(declared.elem_type)
        if not declared.HasField("shape"):
            raise UnsupportedError("of unknown rank")
        shape: list[Dim] = []
        for axis, dim in enumerate(declared.shape.dim):
            is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
            if axis in named:
                shape.append(self._symbols[named[axis]])
                if is_fixed:
                    self._note_exported(named[axis], dim.dim_value, value.name)
            elif is_fixed:
                shape.append(dim.dim_value)
            elif dim.dim_param in _PLACEHOLDERS:
                shape.append(self._symbol((value.name, axis), f"{value.name}_dim{axis}"))
            else:
                shape.append(self._symbol(dim.dim_param, dim.dim_param))
        return TensorType(shape, dtype)

    def _note_exported(self, name: str, size: int, source: str) -> None:
        if (first := self.exported.setdefault(Symbol(name), size)) != size:
            raise ShapeError(
                f"{name} is {size} in {source}, but {first} in an axis before",
                hint="give the two axes different names in dynamic",
            )

    def unused(self, text: str) -> Poly:
        """A new symbol, which no axis of the file has."""
        return self._symbol(object(), text)

    def _symbol(self, identity: object, text: str) -> Poly:
        """One symbol for each `identity`, spelled as much like `text` as a script allows."""
        if identity not in self._symbols:
            self._symbols[identity] = symbol(self._names.fresh(str(text)))
        return self._symbols[identity]

    def assume(self, margin: Dim, message: str, values: Sequence[Dim] = ()) -> None:
        """Require `margin >= 0`. `message` has a `{}` for each of `values`."""
        if provably_nonnegative(-margin - 1):
            raise ShapeError(Requirement(margin, message).explain(values))
        if not provably_nonnegative(margin):
            place = str(current_origin()).replace("{}", "{ }")
            located = f"{place}: {message}" if place else message
            self._assumptions.setdefault(margin, Requirement(margin, located, tuple(values)))

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """A block whose assumptions are dropped if it raises."""
        before = dict(self._assumptions)
        try:
            yield
        except Exception:
            self._assumptions = before
            raise

    def checked(self, x: Expr) -> Expr:
        """`x`, provided that everything assumed so far holds."""
        for requirement in self._assumptions.values():
            x = op.require(x, *requirement)
        return x

    def fit(self, x: Expr, shape: Sequence[Dim]) -> Expr:
        """`x`, whose sizes must equal `shape` although they may be spelled otherwise."""
        if x.ndim != len(shape):
            raise ShapeError(f"expected the shape {tuple(shape)}, but got {x.type}")
        if all(map(provably_equal, x.shape, shape)):
            return x
        for axis, (have, want) in enumerate(zip(x.shape, shape, strict=True)):
            message = f"axis {axis} of {x.type} must have the size {want}: {{}} against {{}}"
            self._require_free(have - want)
            self.assume(have - want, message, (have, want))
            self.assume(want - have, message, (have, want))
        return op.slice(x, [0] * x.ndim, shape, [1] * x.ndim)

    def _require_free(self, difference: Dim) -> None:
        """Refuse now to equate sizes if that ties an axis in `dynamic` to one size."""
        match symbols_of([difference]):
            case [only] if only in self.exported and split_linear(difference, only) is not None:
                raise ShapeError(
                    f"it works only where {only} is {self.exported[only]}, as when it was exported",
                    hint="export the model with that axis dynamic, or leave it out of dynamic",
                )

    def fit_axis(self, x: Expr, axis: int, size: Dim) -> Expr:
        return self.fit(x, replaced(x.shape, axis, size))

    def broadcastable(self, *tensors: Expr, skip: int = 0) -> list[Expr]:
        """`tensors`, with the sizes that meet in a broadcast made equal, but for `skip` axes."""
        common = broadcast_shape(*(x.shape[: max(x.ndim - skip, 0)] for x in tensors))
        fitted = []
        for x in tensors:
            shape = list(x.shape)
            for axis in range(-1, -1 - max(x.ndim - skip, 0), -1):
                if shape[axis - skip] != 1:
                    shape[axis - skip] = common[axis]
            fitted.append(self.fit(x, shape))
        return fitted


def simplest(dims: Sequence[Dim]) -> Dim:
    """The spelling to keep, of several for one size: a number, a name, or the shortest."""

    def weight(dim: Dim) -> int:
        return 0 if isinstance(dim, int) else 1 if str(dim).isidentifier() else 2 + len(key_of(dim))

    return min(dims, key=weight)


def broadcast_shape(*shapes: Shape) -> Shape:
    """The broadcast of `shapes`, if all the sizes of an axis that are not a literal 1 are equal."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    columns = zip(*padded, strict=True)
    return tuple(simplest([size for size in column if size != 1] or [1]) for column in columns)
