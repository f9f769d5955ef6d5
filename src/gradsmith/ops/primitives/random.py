"""Counter-based random numbers: a pure function of a key and a position."""

from typing import Any

import numpy as np

from gradsmith.ir import Array
from gradsmith.loops.scalars import Scalar, apply, cast
from gradsmith.ops.attributes import Operand
from gradsmith.ops.primitive import Elementwise, Primitive, common_dtype

# Multipliers and shifts of the SplitMix64 and MurmurHash3 finalizers.
_MIX_64 = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_MIX_32 = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
_GOLDEN = 0x9E3779B97F4A7C15


def _signed(value: int, bits: int) -> int:
    return value - (value >> (bits - 1) << bits)


def _mix(x: Scalar, steps: tuple[tuple[int, int], ...], bits: int) -> Scalar:
    for shift, multiplier in steps:
        x = (x ^ apply("shr", x, shift)) * _signed(multiplier, bits)
    return x


def _mix_array(x: Array, steps: tuple[tuple[int, int], ...]) -> Array:
    for shift, multiplier in steps:
        x = (x ^ (x >> x.dtype.type(shift))) * x.dtype.type(multiplier)
    return x


def uniform(key: Scalar, counter: Scalar) -> Scalar:
    """The scalar rule of `random.uniform`. The work for each element is in 32 bits."""
    low, high = cast(key, "int32"), cast(key >> 32, "int32")
    first = _mix(cast(counter, "int32") ^ low, _MIX_32, 32)
    bits = _mix(first + (high ^ cast(counter >> 32, "int32")), _MIX_32, 32)
    return cast(apply("shr", bits, 8), "float32") * 2.0**-24


class FoldIn(Elementwise):
    """A new int64 key, unrelated to `key` and different for each `data`."""

    key: Operand
    data: Operand

    accepts = ("int64",)
    cost = 12

    def reference(self, key: Array, data: Array) -> Any:
        mixed = _mix_array(key.astype(np.uint64) + np.uint64(_GOLDEN), _MIX_64)
        return _mix_array(mixed + data.astype(np.uint64), _MIX_64)

    def compute(self, key: Scalar, data: Scalar) -> Scalar:
        return _mix(_mix(key + _signed(_GOLDEN, 64), _MIX_64, 64) + data, _MIX_64, 64)


fold_in = Primitive("random.fold_in", FoldIn)


class RandomUniform(Elementwise):
    """A float32 in [0, 1) for each int64 `counter`, from a `key` made by `random.fold_in`."""

    key: Operand
    counter: Operand

    cost = 12
    compute = staticmethod(uniform)

    def result_dtype(self) -> str:
        common_dtype(self.args, ("int64",))
        return "float32"

    def reference(self, key: Array, counter: Array) -> Any:
        low, high = key.astype(np.uint32), (key >> 32).astype(np.uint32)
        first = _mix_array(counter.astype(np.uint32) ^ low, _MIX_32)
        bits = _mix_array(first + (high ^ (counter >> 32).astype(np.uint32)), _MIX_32)
        return (bits >> 8) * 2.0**-24


random_uniform = Primitive("random.uniform", RandomUniform)
