"""`R`: the words for functions, and every op under its own name."""

import typing as _typing

from gradsmith.ops import op as _ops
from gradsmith.ops.call_tir import call_tir
from gradsmith.script.constants import array, const
from gradsmith.script.decorators import function
from gradsmith.script.forms import dataflow, func_attr, op, output, shape
from gradsmith.script.types import Shape, Tensor, Tuple

__all__ = [
    "Shape", "Tensor", "Tuple", "array", "call_tir", "const", "dataflow", "func_attr",
    "function", "op", "output", "shape",
]  # fmt: skip


def __getattr__(name: str) -> _typing.Any:
    return getattr(_ops, name)


def __dir__() -> list[str]:
    return sorted({*__all__, *dir(_ops)})
