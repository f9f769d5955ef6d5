"""The op table's rows for quantized storage."""

import numpy as np

from gradsmith.ops import op
from tests.ops.table import Case, between


def from_nibbles(codes, scales):
    values = np.empty((*codes.shape[:-1], 2 * codes.shape[-1]))
    for column in range(values.shape[-1]):
        group, place = divmod(column, 32)
        byte = codes[..., group * 16 + place % 16].astype(int)
        step = (byte % 16 if place < 16 else byte // 16) - 8
        values[..., column] = step * (abs(step) + 10) * scales[..., group]
    return values


CASES = [
    Case(
        op.dequantize,
        [between("u8[n, 2, 48]", 0, 256), "bf16[n, 2, 3]"],
        {"columns": 83},
        expect=lambda codes, scales: from_nibbles(codes, scales)[..., :83],
        wrt=(),
        tolerance=1e-12,
    ),
    Case(
        op.dequantize,
        [between("i8[n, 64]", -128, 128), "bf16[n, 2]"],
        {"columns": 64},
        expect=lambda codes, scales: codes * np.repeat(scales, 32, -1),
        wrt=(),
        tolerance=1e-12,
    ),
]
