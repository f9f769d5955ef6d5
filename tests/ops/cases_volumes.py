"""Rows for convolution and pooling on three axes."""

import torch.nn.functional as F

from tests.ops.cases_nn import in_torch, nn
from tests.ops.table import Case

VOLUME = "f32[2, 2, m + 1, 3, n + 2]"

CASES = [
    Case(
        nn.conv3d,
        [VOLUME, "f32[4, 1, 2, 3, 2]"],
        {"strides": (1, 2, 2), "padding": (0, 1, 0), "groups": 2},
        expect=in_torch(F.conv3d, None, (1, 2, 2), (0, 1, 0), 1, 2),
    ),
    Case(
        nn.conv3d_transpose,
        [VOLUME, "f32[2, 3, 2, 3, 2]"],
        {"strides": (2, 1, 2), "output_padding": (1, 0, 0)},
        expect=in_torch(F.conv_transpose3d, None, (2, 1, 2), 0, (1, 0, 0)),
    ),
    *(
        Case(getattr(nn, name), [VOLUME], attrs, expect=in_torch(getattr(F, name), (2, 1, 3), 2))
        for name in ("max_pool3d", "avg_pool3d")
        for attrs in [{"pool_size": (2, 1, 3), "strides": 2}]
    ),
    *(
        Case(getattr(nn, name), [VOLUME], attrs, expect=in_torch(getattr(F, name), (1, 3, 2)))
        for name in ("adaptive_max_pool3d", "adaptive_avg_pool3d")
        for attrs in [{"output_size": (1, 3, 2)}]
    ),
]
