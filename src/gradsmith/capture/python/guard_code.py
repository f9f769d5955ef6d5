"""The text and the bytecode of the guards.

A small step gets straight lines over local variables, which run fastest. Python would take seconds
to compile those of a deep model, so there the lines of one form become one loop.
"""

import marshal
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

Bind: TypeAlias = Callable[[tuple[Any, ...]], Any]

_MANY_LINES = 2000
_NAME = re.compile(r"\b([kvw][0-9]+)\b")  # of a constant or a variable
_UNREACHABLE = (LookupError, AttributeError, TypeError, ValueError, RuntimeError)


class GuardLine(NamedTuple):
    """A statement that either checks or assigns, and the path of what it is about."""

    text: str
    path: str


class GuardCode(NamedTuple):
    bytecode: bytes
    constants: dict[str, Any]

    def function(self) -> Bind:
        scope: dict[str, Any] = self.constants | {"unreachable": _UNREACHABLE}
        exec(marshal.loads(self.bytecode), scope)
        bind: Bind = scope["bind"]
        return bind


def compiled(lines: Sequence[GuardLine], constants: dict[str, Any]) -> GuardCode:
    """`bind(arguments)`, which runs `lines`. If one raises, it gives that line's path."""
    body, failing, scope = (_straight if len(lines) < _MANY_LINES else _looped)(lines, constants)
    handler = [" except unreachable as error:", f"  return {failing}"]
    text = "\n".join(["def bind(arguments):", " try:", *(f"  {x}" for x in body), *handler])
    return GuardCode(marshal.dumps(compile(text, "<gradsmith guards>", "exec")), scope)


def _straight(lines: Sequence[GuardLine], constants: dict[str, Any]) -> tuple[list[str], str, Any]:
    paths = ["", "", "", *(line.path for line in lines)]  # by line number
    body = [line.text for line in lines]
    return body, "paths[error.__traceback__.tb_lineno]", constants | {"paths": paths}


def _looped(lines: Sequence[GuardLine], constants: dict[str, Any]) -> tuple[list[str], str, Any]:
    """The variables lie in one list. Each is checked before anything is fetched from it."""
    slots: dict[str, int] = {}
    depths: dict[str, int] = {}
    groups: defaultdict[tuple[Any, ...], list[tuple[Any, ...]]] = defaultdict(list)
    for line in lines:
        parts = _NAME.split(line.text)
        names = {name: number for number, name in enumerate(dict.fromkeys(parts[1::2]))}
        variables = [name for name in names if name not in constants]
        assigned = [name for name in variables if name not in slots]
        depth = max([depths.get(name, 0) for name in variables], default=0)
        for name in assigned:
            slots[name], depths[name] = len(slots), depth + 1
        parts[1::2] = [f"v[x{names[x]}]" if x in slots else f"x{names[x]}" for x in parts[1::2]]
        row = (line.path, *[slots[name] if name in slots else constants[name] for name in names])
        groups[line is lines[-1], depth, bool(assigned), "".join(parts)].append(row)
    body, scope = [f"v = [None] * {len(slots)}"], {}
    for number, form in enumerate(sorted(groups)):
        rows = scope[f"rows{number}"] = groups[form]
        operands = "".join(f"x{position}, " for position in range(len(rows[0]) - 1))
        body += f"for at, {operands}in rows{number}:", f" {form[-1]}"
    return body, "at", scope | {k: x for k, x in constants.items() if not _NAME.fullmatch(k)}
