"""Matching what a caller gives (an array, a sequence or a dict) to a list of parameters."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

from gradsmith.errors import InvalidTypeError
from gradsmith.ir import TensorType, Type, Var
from gradsmith.names import listed


def in_order(given: Any, params: Sequence[Var], what: str) -> Sequence[Any]:
    """One value for each of `params`, which are the `what` ("input" or "target") of a call."""
    if isinstance(given, Mapping):
        names = [param.name_hint for param in params]
        if given.keys() != set(names):
            raise InvalidTypeError(
                f"the {what}s are named {listed(names)}, but got {listed(given.keys())}"
            )
        return [given[name] for name in names]
    if given is None:
        values: Sequence[Any] = ()
    elif isinstance(given, list | tuple) and not _spells_one_array(given, params):
        values = given
    else:
        values = (given,)
    return counted(values, params, what)


def counted(values: Sequence[Any], params: Sequence[Var], what: str) -> Sequence[Any]:
    if len(values) != len(params):
        plural = "" if len(params) == 1 else "s"
        raise InvalidTypeError(
            f"expected {len(params)} {what}{plural} ({listed(params)}), but got {len(values)}"
        )
    return values


def _spells_one_array(given: Sequence[Any], params: Sequence[Var]) -> bool:
    """Whether `given` is the numbers of the only parameter, and not a list that holds it."""
    if len(params) != 1 or (given and _is_array(given[0])):
        return False
    depth, leaf = 0, given
    while isinstance(leaf, list | tuple) and leaf:
        depth, leaf = depth + 1, leaf[0]
    return len(given) != 1 or depth + getattr(leaf, "ndim", 0) <= params[0].ndim


def _is_array(value: Any) -> bool:
    is_plain = isinstance(value, list | tuple | Number)
    return not is_plain and getattr(value, "ndim", None) != 0


def tensors_in(name: str, type_: Type, value: Any) -> Iterator[tuple[str, TensorType, Any]]:
    """The name, type and value of each tensor in an argument that may be nested tuples."""
    if isinstance(type_, TensorType):
        yield name, type_, value
    elif not isinstance(value, tuple | list) or len(value) != len(type_.fields):
        raise InvalidTypeError(f"{name} must be a tuple of {len(type_.fields)}, as in {type_}")
    else:
        for index, pair in enumerate(zip(type_.fields, value, strict=True)):
            yield from tensors_in(f"{name}[{index}]", *pair)
