"""The names that each line of a function uses, read from its bytecode."""

import dis
import sys
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from types import CodeType, FrameType

_KEPT_FUNCTIONS = 4096
_NONE = frozenset[str]()  # shared, since most lines have no names of most kinds
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM", "LOAD_DEREF")
_ATTRIBUTE_STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_DEREF", "DELETE_DEREF")
_NUMERIC_LIBRARIES = ("numpy", "sympy", "mpmath", "ml_dtypes", "typing_extensions", "builtins")


class Author(Enum):
    """Whose code something is. Only the program's own globals and classes are guarded."""

    PROGRAM = auto()  # the user's, or any library's but those below
    TORCH = auto()
    PYTHON = auto()  # the standard library, NumPy and the like


@lru_cache(_KEPT_FUNCTIONS)
def author_of(module: str | None) -> Author:
    """The author of the module of that name."""
    package = str(module).partition(".")[0]
    if package in ("torch", "gradsmith"):
        return Author.TORCH
    if package in _NUMERIC_LIBRARIES or package.startswith("namedtuple_"):
        return Author.PYTHON
    # A user's own module may have the name of one in the standard library.
    file = getattr(sys.modules.get(package), "__file__", None) or sys.base_prefix
    is_standard = package in sys.stdlib_module_names and file.startswith(sys.base_prefix)
    return Author.PYTHON if is_standard else Author.PROGRAM


def is_program(frame: FrameType | None, past: str = "") -> bool:
    """Whether the nearest frame outside the standard library and `past` is the program's."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if (author := author_of(module)) is not Author.PYTHON and module.partition(".")[0] != past:
            return author is Author.PROGRAM
        frame = frame.f_back
    return False


@dataclass(slots=True)
class Line:
    loaded: frozenset[str] = _NONE  # attributes, closure cells and text constants
    attributes: frozenset[str] = _NONE  # the first of those alone
    stored: frozenset[str] = _NONE
    loaded_globals: frozenset[str] = _NONE
    stored_globals: frozenset[str] = _NONE
    called_globals: frozenset[str] = _NONE  # those that it does nothing else with
    imported: frozenset[str] = _NONE


@lru_cache(_KEPT_FUNCTIONS)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    lines: dict[int | None, Line] = {}
    mentioned: set[tuple[int | None, str]] = set()
    for each in dis.get_instructions(code):
        number = each.positions.lineno if each.positions else None
        line = lines.setdefault(number, Line())
        if each.opname in _ATTRIBUTE_LOADS:
            line.loaded |= {each.argval}
            if each.opname != "LOAD_DEREF":
                line.attributes |= {each.argval}
        elif each.opname in _ATTRIBUTE_STORES:
            line.stored |= {each.argval}
            if each.opname.endswith("DEREF"):  # a cell is watched only once it has been visited
                line.loaded |= {each.argval}
        elif each.opname == "LOAD_CONST":  # for getattr and __dict__, and for match statements
            texts = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            if names := {t for t in texts if isinstance(t, str) and t.isidentifier()}:
                line.loaded |= names
        elif each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            line.loaded_globals |= {each.argval}
            if each.opname == "LOAD_GLOBAL" and (each.arg or 0) & 1:  # the mark of a call
                line.called_globals |= {each.argval}
            else:
                mentioned.add((number, each.argval))
        elif each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            line.stored_globals |= {each.argval}
        elif each.opname == "IMPORT_NAME":
            line.imported |= {each.argval}
    for number, name in mentioned:
        lines[number].called_globals -= {name}
    return lines
