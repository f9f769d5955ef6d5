import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith import op
from tests.ops.running import both_runners, function_of, tensor


@both_runners
def test_every_length_sorts_as_pytorch_does(runner):
    x = tensor(2, "n")
    run = function_of(runner, [x], (op.argsort(x), op.argsort(x, descending=True)))
    choices = np.float32([-np.inf, -2, -0.0, 0, 1, 3, np.inf, np.nan])
    for size in [*range(10), 63, 64, 65, 100_003]:
        keys = np.random.default_rng(size).choice(choices, (2, size))
        for found, descending in zip(run(keys), (False, True), strict=True):
            expected = torch.from_numpy(keys).argsort(stable=True, descending=descending)
            np.testing.assert_array_equal(found, expected)


@both_runners
def test_a_row_shorter_than_k_is_an_error(runner):
    x = tensor("n")
    with pytest.raises(gs.Error, match="cannot take 3 of 2 elements"):
        function_of(runner, [x], op.topk(x, 3))(np.ones(2, np.float32))
