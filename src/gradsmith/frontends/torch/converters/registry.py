"""The table of converters, and what each is told about a call.

A converter takes a `Site` and then the arguments of the op's schema, defaults filled in and tensors
as expressions. Its result is converted to the dtype that PyTorch gives, and an in-place op shares
the converter of its plain twin. One that raises `UnsupportedError` leaves the op to decomposition.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch._ops import OpOverload

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.torch.sizes import TraceSizes
from gradsmith.ir import Dim, Expr, Poly, Shape, TensorType, const
from gradsmith.ir.dtypes import compute_dtype, is_float
from gradsmith.ir.types import same_shape
from gradsmith.ops import op as op
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.views import broadcast_to, dim_value
from gradsmith.ops.tensor.shapes import reshaped

nn = op.nn


@dataclass(frozen=True)
class Site:
    """One call of an op."""

    types: Any  # of the result or results, as PyTorch has them
    sizes: TraceSizes
    training: bool  # if false, dropout and batch norm are wanted as they run for inference
    write: Callable[[int, Expr], None]  # changes the argument at that position in place
    in_eval_mode: bool = False  # if the model was, dropout that is on stays on for inference
    is_complex: bool = False  # the result is, and `types` has its (real, imaginary) pairs

    @property
    def type(self) -> TensorType:
        """The type of the first result."""
        first: TensorType = self.types if isinstance(self.types, TensorType) else self.types[0]
        return first

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    def giving(self, *shape: Dim) -> "Site":
        """The site of a step on the way, whose result has `shape`."""
        return replace(self, types=TensorType(shape, self.dtype))

    def operand(self, value: Any, dtype: str | None = None) -> Expr:
        """A tensor or a number, ready to broadcast to the result, in its dtype or in `dtype`."""
        return aligned(as_tensor(value, dtype or self.dtype), self.shape)

    def widened(self, value: Any) -> Expr:
        """An operand of arithmetic. PyTorch does not round a number to half precision first."""
        return self.operand(value, compute_dtype(self.dtype))

    def filled(self, value: Any) -> Expr:
        """The result, if `value` is broadcast all over it."""
        return stretched(self.operand(value), self.shape)


def as_tensor(value: Any, dtype: str) -> Expr:
    if isinstance(value, Expr):
        return as_dtype_of(value, dtype)
    if isinstance(value, Poly):
        return dim_value(value, dtype)
    if not isinstance(value, bool | int | float):
        raise UnsupportedError(f"it takes a {type(value).__name__} for a number")
    if is_float(dtype):
        return const(float(value), dtype)
    return const(bool(value) if dtype == "bool" else int(value), dtype)


def aligned(x: Expr, shape: Shape) -> Expr:
    """`x` with its sizes spelled as in `shape`, to which PyTorch has found that it broadcasts."""
    ends = zip(x.shape, shape[len(shape) - x.ndim :], strict=True)
    return reshaped(x, tuple(1 if size == 1 else wanted for size, wanted in ends))


def stretched(x: Expr, shape: Shape) -> Expr:
    return x if same_shape(x.shape, shape) else broadcast_to(aligned(x, shape), shape)


def refuse(condition: Any, reason: str) -> None:
    if condition:
        raise UnsupportedError(reason)


Converter = TypeVar("Converter", bound=Callable[..., Any])
Table = dict[str, Callable[..., Any]]
CONVERTERS: Table = {}


def converts(*names: str, table: Table = CONVERTERS) -> Callable[[Converter], Converter]:
    """Register a converter for ops such as "add", in every overload, or such as "max.dim"."""

    def register(converter: Converter) -> Converter:
        assert table.keys().isdisjoint(names), names
        table.update(dict.fromkeys(names, converter))
        return converter

    return register


def converter_for(target: Any, table: Table = CONVERTERS) -> Callable[..., Any] | None:
    if getattr(target, "namespace", None) != "aten":  # a library's own op goes by its full name
        return table.get(target._name) if isinstance(target, OpOverload) else None
    name, _, overload = target.__name__.partition(".")
    name = name if name.startswith("__") else name.removesuffix("_")
    return table.get(f"{name}.{overload}", table.get(name))
