"""Choosing weights by name or glob pattern, and naming them in messages."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from gradsmith.errors import InvalidTypeError


def matching(pattern: Any, aliases: Mapping[str, Sequence[str]]) -> list[str]:
    """The keys of `aliases` that `pattern` spells out or matches, under any of their names."""
    if not isinstance(pattern, str):
        raise InvalidTypeError(f"a weight is chosen by a name or a pattern, not {pattern!r:.80}")
    return [
        name
        for name, others in aliases.items()
        if any(each == pattern or fnmatchcase(each, pattern) for each in (name, *others))
    ]


def listed(names: Iterable[Any], most: int = 6) -> str:
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return (", ".join(texts[:most]) or "none") + rest


def suggestion(name: Any, known: Collection[str]) -> str:
    """A hint for a name that is not among the `known`."""
    close = difflib.get_close_matches(str(name), known, n=1)
    return f"did you mean {close[0]}?" if close else f"the names are {listed(known)}"
