import numpy as np
import pytest
import torch.nn.functional as F

import gradsmith as gs
from tests.ops.nn.against_torch import assert_matches_torch, normal, run


@pytest.mark.parametrize("padding_idx", [0, -2])
def test_the_padding_row_is_read_but_gets_no_gradient(padding_idx):
    assert_matches_torch(
        lambda weight, indices: gs.op.nn.embedding(weight, indices, padding_idx),
        lambda weight, indices: F.embedding(indices, weight, padding_idx),
        normal(5, 4),
        np.array([[0, 3, 3], [1, 1, 0]]),
        symbolic=True,
    )


@pytest.mark.parametrize("index", [-1, 5, 2**40])
def test_indices_do_not_wrap(index):
    with pytest.raises(IndexError, match=f"{index} is out of range for size 5"):
        run(gs.op.nn.embedding, normal(5, 4), np.array([0, index]))
