"""Reading a tensor that is stored in a few bits for each element."""

from typing import Any

import numpy as np

from gradsmith.errors import ShapeError
from gradsmith.ir import Array, Shape, TensorType
from gradsmith.ir.dims import ceil_divide
from gradsmith.ir.dtypes import BYTES
from gradsmith.ir.types import same_shape
from gradsmith.loops.scalars import Index, Scalar, apply, cast, index_value
from gradsmith.ops.attributes import Int, Operand
from gradsmith.ops.definition import Kind
from gradsmith.ops.primitive import Pointwise, Primitive, Reader, common_dtype

GROUP = 32  # neighbours in a row that share a scale
# A byte holds two elements this far apart, so that a vector of elements is a vector of bytes.
HALF_GROUP = GROUP // 2
ZERO_CODE = 8  # of the sixteen
# Four-bit levels crowd towards zero as weights do, like NF4's (Dettmers et al., 2023), but follow
# a formula and need no table. This much crowding suits both normal and heavier tails.
LEVEL_SPACING = 10


def level(step: Any, size: Any) -> Any:
    """The value of the four-bit code that is `step` from `ZERO_CODE`, where `size = abs(step)`."""
    return step * (size + LEVEL_SPACING)


def stored_shapes(shape: Shape, dtype: str) -> tuple[Shape, Shape]:
    """Of the codes, which have `dtype`, and the scales. Rows are padded to whole groups."""
    groups = ceil_divide(shape[-1], GROUP)
    group_bytes = GROUP if dtype == "int8" else HALF_GROUP
    return (*shape[:-1], groups * group_bytes), (*shape[:-1], groups)


def decoded(codes: Array, scales: Array, columns: int) -> Array:
    """What `dequantize` gives. Every product is exact in float32."""
    steps = codes.reshape(*scales.shape, GROUP if codes.dtype == np.int8 else HALF_GROUP)
    if codes.dtype == np.uint8:
        steps = np.concatenate([steps & 15, steps >> 4], -1).astype(np.int16) - ZERO_CODE
        steps = level(steps, abs(steps))
    values: Array = steps * scales.astype(np.float32)[..., None]
    return values.reshape(*scales.shape[:-1], scales.shape[-1] * GROUP)[..., :columns]


class Dequantize(Pointwise):
    """A quantized tensor in float32: rows of `columns`, with a bfloat16 scale for every 32.

    An int8 code is a multiple of its scale. Byte `i` of a group's 16 uint8 codes holds element `i`
    in its low half and `i + 16` in its high one, and a half `t + 8` stands for `t * (|t| + 10)`.
    """

    kind = Kind.DECODE
    cost = 6
    codes: Operand
    scales: Operand
    columns: Int

    def infer(self) -> TensorType:
        dtype = common_dtype([self.codes], BYTES)
        common_dtype([self.scales], ("bfloat16",))
        shape = (*self.codes.shape[:-1], self.columns)
        given, wanted = (self.codes.shape, self.scales.shape), stored_shapes(shape, dtype)
        if self.columns < 0 or not all(map(same_shape, given, wanted)):
            raise ShapeError(
                f"{self.columns} columns take codes and scales of the shapes {wanted}, not {given}"
            )
        return TensorType(shape, "float32")

    def reference(self, codes: Array, scales: Array) -> Array:
        return decoded(codes, scales, self.columns)

    def lower(self, at: Index, codes: Reader, scales: Reader) -> Scalar:
        *row, column = at
        scale = scales((*row, column // GROUP))
        if self.codes.dtype == "int8":
            return cast(codes(at), "float32") * scale
        byte = codes((*row, column // GROUP * HALF_GROUP + column % HALF_GROUP))
        shift = cast(index_value(column // HALF_GROUP % 2 * 4), "int32")
        step = cast(((cast(byte, "int32") >> shift) & 15) - ZERO_CODE, "float32")
        value: Scalar = level(step, apply("abs", step)) * scale
        return value


dequantize = Primitive("dequantize", Dequantize)
