"""The attributes of a call: what an op is given besides tensors."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, Mapping
from typing import Any

from gradsmith.ir.dims import Atom, Dim, Poly, substitute


class Sized:
    """An attribute that has dimensions inside it."""

    def dims(self) -> Iterator[Poly]:
        raise NotImplementedError

    def substitute(self, sizes: Mapping[Atom, Dim]) -> Sized:
        raise NotImplementedError


class Attrs(Mapping[str, Any]):
    """A call's canonical, hashable attributes: `attrs.axis` or `attrs["axis"]`."""

    __slots__ = ("_values", "key")

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)
        self.key = tuple((name, _exact(value)) for name, value in self._values.items())

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name, default)

    def items(self) -> ItemsView[str, Any]:
        return self._values.items()

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attrs) and self.key == other.key

    def __repr__(self) -> str:
        return repr(self._values)

    def dims(self) -> Iterator[Poly]:
        """The symbolic dimensions among the values."""
        pending = list(self._values.values())[::-1]
        while pending:
            value = pending.pop()
            if isinstance(value, Poly):
                yield value
            elif isinstance(value, tuple):
                pending += value[::-1]
            elif isinstance(value, Sized):
                yield from value.dims()

    def substitute(self, sizes: Mapping[Atom, Dim]) -> Attrs:
        def visit(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(visit, value))
            if isinstance(value, Sized):
                return value.substitute(sizes)
            return substitute(value, sizes) if isinstance(value, Poly) else value

        return Attrs({name: visit(value) for name, value in self._values.items()})


def _exact(value: Any) -> Any:
    """A stand-in under which NaN equals itself and -0.0 differs from 0.0."""
    if type(value) is tuple:
        return tuple(map(_exact, value))
    return (float, value.hex()) if isinstance(value, float) else value
