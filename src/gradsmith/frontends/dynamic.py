"""The `dynamic` option, by which users name the axes of inputs whose sizes vary."""

from collections.abc import Collection, Mapping
from typing import Any

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.ir.dims.text import as_dim

BATCH = "batch"
Dynamic = Mapping[str, Mapping[int, str | None]]


def checked_dynamic(dynamic: Any) -> Dynamic:
    dynamic = {} if dynamic is None else dynamic
    if not isinstance(dynamic, Mapping) or not all(
        isinstance(axes, Mapping) for axes in dynamic.values()
    ):
        raise InvalidTypeError(f'dynamic must look like {{"ids": {{1: "seq"}}}}, not {dynamic!r}')
    for name in (name for axes in dynamic.values() for name in axes.values()):
        if name is not None and not (isinstance(name, str) and name.isidentifier()):
            raise InvalidValueError(f"an axis is named by an identifier or None, not {name!r}")
        as_dim(name or 0)  # refuses Python's keywords
    return dynamic


def require_inputs(dynamic: Dynamic, inputs: Collection[str]) -> None:
    for name in (name for name in dynamic if name not in inputs):
        raise InvalidValueError(f"dynamic names {name!r}, but the inputs are {', '.join(inputs)}")
