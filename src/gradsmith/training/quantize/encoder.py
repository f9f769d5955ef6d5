"""Finding the codes and the scales of a weight, with a compiled program.

Checkpoints know quantized weights by their hashes, so every machine must find the same ones: each
step here is correctly rounded, and the only sum is of whole numbers.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gradsmith.errors import InvalidValueError
from gradsmith.ir import Array, Expr, Graph, TensorType, Tuple, Var, const
from gradsmith.ir.dims import symbol
from gradsmith.ir.dtypes import numpy_dtype
from gradsmith.ir.routine import Routine
from gradsmith.ops import op
from gradsmith.ops.primitives.quantized import (
    GROUP,
    HALF_GROUP,
    LEVEL_SPACING,
    ZERO_CODE,
    level,
    stored_shapes,
)
from gradsmith.runtime.mapped import release
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program

_CHUNK = 1 << 19  # elements that are encoded in one call
_RELEASED_CHUNKS = 32  # after so many, the pages that have been read are given back
_ERROR_UNITS = 1024  # in a group's peak: fine enough to rank by, and their squares add up exactly


class Encoding(NamedTuple):
    """A group's scale puts its peak, the element farthest from zero, on the best of `peaks`."""

    dtype: str
    peaks: tuple[float, ...]


FORMATS = {
    "int8": Encoding("int8", (127,)),
    # Around the two ends of the levels, -144 and 119. A scale may be negative, so both can serve.
    "int4": Encoding("uint8", (-132.5, -138, -144, -150, -157, 114, 121.5, 128.5)),
}


def format_named(name: Any) -> Encoding:
    if not isinstance(name, str) or name not in FORMATS:
        raise InvalidValueError(f'weights are quantized to "int8" or "int4", not {name!r:.80}')
    return FORMATS[name]


def empty_parts(shape: tuple[int, ...], format_: Encoding) -> tuple[Array, Array]:
    """Room for the codes and the scales of a weight, which takes no memory until it is written."""
    codes, scales = (tuple(map(int, each)) for each in stored_shapes(shape, format_.dtype))
    return np.empty(codes, format_.dtype), np.empty(scales, numpy_dtype("bfloat16"))


def encode(name: str, weight: Array, format_: Encoding) -> tuple[Array, Array]:
    """The codes and the scales of `weight`."""
    codes, scales = empty_parts(weight.shape, format_)
    program, memory, done = _program(weight.dtype.name, format_), Memory(), 0
    for groups in _chunks(weight):
        new_codes, new_scales = program(memory, groups)
        if not np.isfinite(new_scales).all():
            raise InvalidValueError(
                f"{name} cannot be quantized, because it holds NaN or infinity",
                hint="name the weights to quantize with patterns",
            )
        codes.reshape(scales.size, -1)[done : done + len(groups)] = new_codes
        scales.reshape(-1)[done : done + len(groups)] = new_scales
        done += len(groups)
    return codes, scales


def _chunks(weight: Array) -> Iterator[Array]:
    """The groups of `weight`, a few rows at a time, so that a mapped one is never all resident."""
    rows = weight.reshape(-1, weight.shape[-1])
    step, padding = max(_CHUNK // rows.shape[1], 1), -rows.shape[1] % GROUP
    for count, start in enumerate(range(0, len(rows), step), 1):
        part = rows[start : start + step]
        yield (np.pad(part, ((0, 0), (0, padding))) if padding else part).reshape(-1, GROUP)
        if count % _RELEASED_CHUNKS == 0:
            release(weight)
    release(weight)


@cache
def _program(dtype: str, format_: Encoding) -> Program:
    groups = Var("groups", TensorType((symbol("count"), GROUP), dtype))
    x = groups.astype("float32")
    high, low = op.max(x, 1, keepdims=True), op.min(x, 1, keepdims=True)
    peak = op.where(high >= -low, high, low)
    ratios = const(1 / np.array(format_.peaks, np.float32))
    scales = (peak * ratios).astype("bfloat16")
    if format_.dtype == "int8":
        codes = op.clip(op.round(_scaled(x, scales)), -127, 127)
    else:
        tried = _scaled(op.expand_dims(x, 1), op.expand_dims(scales, 2))
        steps = _nearest_step(tried)
        errors = (tried - level(steps, op.abs(steps))) * op.expand_dims(ratios * _ERROR_UNITS, 1)
        best = op.argmin(op.sum(op.round(errors * errors), 2), 1, keepdims=True)
        scales = op.gather_elements(scales, best, 1)
        halves = op.split(_nearest_step(_scaled(x, scales)) + ZERO_CODE, [HALF_GROUP], 1)
        codes = halves[0] + halves[1] * 16
    results = Tuple([codes.astype("int32").astype(format_.dtype), op.reshape(scales, (-1,))])
    return Program(Routine(Graph((groups,), results)))


def _scaled(x: Expr, scales: Expr) -> Expr:
    wide = scales.astype("float32")
    return x / op.where(op.equal(wide, 0), 1, wide)


def _nearest_step(x: Expr) -> Expr:
    """The inverse of `level`. Two levels meet a quarter above `level` of the half between them."""
    half = LEVEL_SPACING / 2
    size = op.floor(op.sqrt(op.abs(x) + (half * half - 0.25)) - (half - 0.5))
    return op.where(x < 0, -op.minimum(size, ZERO_CODE), op.minimum(size, 15 - ZERO_CODE))
