"""Plain data as script text: numbers, strings, and tuples, lists and dicts of those."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradsmith.errors import UnsupportedError

_WIDTH = 96  # of a line, before it is indented


def quote(text: str) -> str:
    """A string literal on one line, in double quotes where that needs no more escapes."""
    literal = str.__repr__(text)
    return literal if '"' in text else f'"{literal[1:-1]}"'


def parenthesize(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def listed(opening: str, items: list[str], closing: str) -> list[str]:
    """One line if the items fit in it, and otherwise a line for each."""
    line = f"{opening}{', '.join(items)}{closing}"
    if len(line) <= _WIDTH:
        return [line]
    return [opening, *(f"    {item}," for item in items), closing]


def spell(value: Any, other: Callable[[Any], str] | None = None) -> str:
    """Text for plain data. `other` spells whatever else is in it."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, int):
        return int.__repr__(value)
    if isinstance(value, float):
        return repr(value) if math.isfinite(value) else f'float("{value}")'
    if isinstance(value, str):
        return quote(value)
    if isinstance(value, tuple | list):
        items = [spell(item, other) for item in value]
        return parenthesize(items) if isinstance(value, tuple) else f"[{', '.join(items)}]"
    if isinstance(value, Mapping):
        pairs = (f"{spell(key)}: {spell(item, other)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if other is None:
        raise UnsupportedError(
            f"a script cannot hold {value!r:.80}",
            hint="attributes are numbers, text, arrays, and tuples, lists and dicts of those",
        )
    return other(value)
