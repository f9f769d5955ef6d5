"""Finding the values of named dimensions from the shapes of arguments."""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import NamedTuple

from gradsmith.errors import InvalidTypeError, ShapeError
from gradsmith.ir.dims import (
    Atom,
    Dim,
    Symbol,
    provably_equal,
    split_linear,
    substitute,
    symbols_of,
)
from gradsmith.ir.types import Shape, TensorType, TupleType, Type


class Match(NamedTuple):
    """A declared shape, the one given for it, and the user's name for the argument."""

    name: str
    declared: Shape
    given: Shape


class Solution(NamedTuple):
    """`symbol` is `(size - rest) // factor`, where `size` is that of `axis` in shape `position`."""

    symbol: Symbol
    position: int
    axis: int
    factor: Dim
    rest: Dim


def solve_order(shapes: Sequence[Shape]) -> list[Solution]:
    """How to find the symbols of `shapes`, each from one axis and the symbols found before it."""
    found: dict[Symbol, Solution] = {}
    axes = [(p, a, dim) for p, shape in enumerate(shapes) for a, dim in enumerate(shape)]
    pending = [entry for entry in axes if not isinstance(entry[2], int)]
    # Bare names go first, so that an error is laid at the door of the derived size.
    for bare_only in chain([True], repeat(False)):
        known = len(found)
        for position, axis, dim in pending:
            unknown = [name for name in symbols_of([dim]) if name not in found]
            parts = split_linear(dim, unknown[0]) if len(unknown) == 1 else None
            if parts is not None and (parts == (1, 0) or not bare_only):
                found[unknown[0]] = Solution(unknown[0], position, axis, *parts)
        if len(found) == known and not bare_only:
            break
        pending = [entry for entry in pending if not found.keys() >= set(symbols_of([entry[2]]))]
    return list(found.values())


def solve_dims(matches: Sequence[Match]) -> dict[Atom, Dim]:
    """The values of the declared symbols that make every shape the one given."""
    for name, declared, given in matches:
        if len(declared) != len(given):
            raise ShapeError(f"{name} must have the shape {declared}, but has {given}")
    sizes: dict[Atom, Dim] = {}
    sources: dict[Atom, str] = {}
    for name_, position, axis, factor, rest in solve_order([match.declared for match in matches]):
        scale = substitute(factor, sizes)
        value = (matches[position].given[axis] - substitute(rest, sizes)) // (scale or 1)
        sizes[name_] = max(value, 0) if isinstance(value, int) else value
        sources[name_] = matches[position].name
    for name, declared, given in matches:
        for dim, size in zip(declared, given, strict=True):
            names = symbols_of([dim])
            if unknown := [str(each) for each in names if each not in sizes]:
                raise ShapeError(
                    f"cannot work out {', '.join(unknown)} from the shape {declared} of {name}",
                    hint="let some parameter have the dimension by itself",
                )
            if not provably_equal(substitute(dim, sizes), size):
                known = ", ".join(f"{n} = {sizes[n]} (from {sources[n]})" for n in names)
                wanted = f"{declared} with {known}" if known else str(declared)
                raise ShapeError(f"{name} must have the shape {wanted}, but has {given}")
    return sizes


def unify(names: Sequence[str], declared: Sequence[Type], given: Sequence[Type]) -> dict[Atom, Dim]:
    """The values of the symbols in `declared` that make those types the `given` ones."""
    pairs = zip(names, declared, given, strict=True)
    return solve_dims([match for pair in pairs for match in _matches(*pair)])


def _matches(name: str, declared: Type, given: Type) -> Iterator[Match]:
    match declared, given:
        case TensorType(), TensorType() if declared.dtype == given.dtype:
            yield Match(name, declared.shape, given.shape)
        case TupleType(wanted), TupleType(fields) if len(wanted) == len(fields):
            for index, pair in enumerate(zip(wanted, fields, strict=True)):
                yield from _matches(f"{name}[{index}]", *pair)
        case _:
            raise InvalidTypeError(f"{name} must have the type {declared}, but has {given}")
