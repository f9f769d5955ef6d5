"""`T`: the words for dimensions and for loop functions."""

import typing as _typing

from gradsmith.ir import TensorType as Buffer
from gradsmith.loops.opcodes import SCALAR_DTYPES
from gradsmith.script.decorators import prim_func
from gradsmith.script.forms import bounded, int64, only_in_scripts
from gradsmith.script.loops.scalars import FUNCTIONS

_STATEMENTS = ("alloc_buffer", "check", "index", "parallel", "require")
_WORDS = {
    name: only_in_scripts(f"T.{name}", "A word of loop functions.")
    for name in (*_STATEMENTS, "bitcast", "select", *FUNCTIONS, *SCALAR_DTYPES)
    if name != "int64"
}

__all__ = ["Buffer", "bounded", "int64", "prim_func"]


def __getattr__(name: str) -> _typing.Any:
    if name not in _WORDS:
        raise AttributeError(f"there is no T.{name}")
    return _WORDS[name]


def __dir__() -> list[str]:
    return sorted({*__all__, *_WORDS})
