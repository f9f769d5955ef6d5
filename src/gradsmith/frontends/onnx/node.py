"""What a converter sees of a node, and the table of converters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from onnx import GraphProto

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.frontends.folding import Ratio, is_symbolic
from gradsmith.frontends.onnx.sizes import OnnxSizes
from gradsmith.frontends.onnx.weights import OnnxWeights
from gradsmith.ir import Array, Dim, Expr, Poly
from gradsmith.ops.attributes import wrap_axis


class Unavailable(NamedTuple):
    """A value that cannot be imported. It is an error only if the model uses it."""

    reason: str


@dataclass(frozen=True, eq=False)
class Growing:
    """A sequence in the loop that appends to it: as the step found it, or `start` and `item`."""

    start: "Growing | None" = None
    item: Expr | None = None


@dataclass(frozen=True, eq=False)
class Collected:
    """The sequence that a loop has made, as one tensor whose first axis counts the steps."""

    steps: Expr


# A tensor, a sequence of tensors, or None for an absent operand or an empty optional.
Value: TypeAlias = Expr | list[Expr] | Growing | Collected | Unavailable | None


class Runner(Protocol):
    def __call__(self, graph: GraphProto, args: Sequence[Value], closed: bool = False) -> list[Any]:
        """The outputs of a branch or a loop body. Nothing else may leave one that is `closed`."""


class UseFunctionBody(Exception):
    """Raised by a converter to leave a rare form of its op to ONNX's own definition."""


@dataclass(frozen=True)
class Node:
    """A node's attributes, defaults included, and the importer's services."""

    version: int  # of the op: the opset in which it last changed
    attributes: Mapping[str, Any]
    outputs: Sequence[str]  # an output that is not wanted has no name
    sizes: OnnxSizes
    weights: OnnxWeights
    run: Runner
    # The result of a conversion, or None if it fails. A failure leaves no trace.
    attempt: Callable[[Callable[[], Any]], Any]

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise InvalidValueError(f"the attribute {name} is missing")
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def choice(self, name: str, *choices: Any) -> Any:
        """An attribute that is supported only with certain values. Absent, it is the first."""
        if (value := self.get(name, choices[0])) not in choices:
            raise UnsupportedError(f"with {name}={value!r}")
        return value

    def axis(self, rank: int) -> int:
        return wrap_axis(self["axis"], rank)

    def wants(self, output: int) -> bool:
        return any(self.outputs[output : output + 1])

    def known(self, x: Expr, what: str) -> Array:
        """The value of an operand that decides a shape or a form. It may hold dimensions."""
        value = self.weights.resolve(x)
        if value is None:
            raise UnsupportedError(f"with {what} that only running the model can tell")
        return value

    def constant(self, x: Expr, what: str) -> Array:
        value = self.known(x, what)
        if is_symbolic(value):
            raise UnsupportedError(f"with {what} that symbolic sizes decide")
        return value

    def dims(self, x: Expr, what: str) -> list[Dim]:
        value = self.known(x, what)
        if any(isinstance(each, Ratio) for each in value.flat):
            raise UnsupportedError(f"with {what} in fractions of a symbolic size")
        return [each if isinstance(each, Poly) else int(each) for each in value.flat]

    def ints(self, x: Expr | None, name: str) -> list[int] | None:
        """The operand `x`, or else the attribute `name` that it was in earlier opsets."""
        if x is None:
            return list(self[name]) if name in self.attributes else None
        return [int(each) for each in np.ravel(self.constant(x, name))]


def fixed(size: Dim, what: str) -> int:
    """`size`, where it cannot be symbolic."""
    if not isinstance(size, int):
        raise UnsupportedError(f"with the symbolic {what} {size}")
    return size


# `converter(node, *inputs)` returns the node's output, or a tuple of them.
Converter = TypeVar("Converter", bound=Callable[..., Any])
CONVERTERS: dict[str, Callable[..., Any]] = {}


def add_converters(**converters: Callable[..., Any]) -> None:
    assert CONVERTERS.keys().isdisjoint(converters), list(converters)
    CONVERTERS.update(converters)


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        add_converters(**dict.fromkeys(op_types, converter))
        return converter

    return register


def converts_each(family: Mapping[str, Any]) -> Callable[[Converter], Converter]:
    """One converter for the op types in `family`. It takes an op's entry there before the node."""

    def register(converter: Converter) -> Converter:
        add_converters(**{name: partial(converter, entry) for name, entry in family.items()})
        return converter

    return register
