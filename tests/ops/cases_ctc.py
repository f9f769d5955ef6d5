"""The row for connectionist temporal classification."""

import torch
import torch.nn.functional as F

from gradsmith import op
from tests.ops.table import Case, among, indices


def expected(*arrays):
    return F.ctc_loss(*map(torch.tensor, arrays), 2, "none", zero_infinity=True).numpy()


CASES = [
    Case(
        op.nn.ctc_loss,
        [
            "f32[n, m, 3]",
            among("i32[m, k]", 0, 1),
            indices("i64[m]", "n + 1"),
            indices("i64[m]", "k + 1"),
        ],
        {"blank": 2, "zero_infinity": True},
        expect=expected,
    ),
]
