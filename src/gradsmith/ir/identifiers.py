"""Distinct Python identifiers for names that may be any string."""

import keyword
import re
import unicodedata
from collections.abc import Iterable

_LONGEST = 100


def is_identifier(name: str) -> bool:
    """Whether Python reads `name` as itself: it normalizes some letters, and mangles `__x`."""
    return (
        name.isidentifier()
        and not keyword.iskeyword(name)
        and not name.startswith("__")
        and unicodedata.is_normalized("NFKC", name)
    )


class Identifiers:
    """Hands out identifiers that resemble their hints, each once."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.taken = set(reserved)
        self._repeats: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        stem = hint
        if len(hint) > _LONGEST or not is_identifier(hint):
            stem = re.sub("[^A-Za-z0-9]+", "_", hint[:_LONGEST]).strip("_") or "v"
            stem = stem if is_identifier(stem) else f"v_{stem}"
        name = stem
        while name in self.taken:
            self._repeats[stem] = self._repeats.get(stem, 0) + 1
            name = f"{stem}_{self._repeats[stem]}"
        self.taken.add(name)
        return name

    def release(self, name: str) -> None:
        """Let `name` be handed out again, now that its scope has ended."""
        self.taken.discard(name)
