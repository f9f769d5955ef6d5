import numpy as np
import pytest

import gradsmith as gs
from tests.training.models import assert_close, backbone, noisy_net, var


def test_the_seed_decides_missing_weights():
    loss = gs.loss.MSELoss()
    first, again, other = (
        gs.Trainer.create(noisy_net(), loss, gs.optimizer.SGD(0), seed=seed).export_params()
        for seed in (1, 1, 2)
    )
    assert_close(first, again)
    assert not np.array_equal(first["w1"], other["w1"])


def test_a_kernel_is_seeded_by_its_fans():
    x, kernel, bias = var("x", ("n", 8, 5, 5)), var("k", (16, 8, 3, 3)), var("b", (16,))
    y = gs.op.nn.conv2d(x, kernel) + gs.op.reshape(bias, (16, 1, 1))
    module = backbone([x], [kernel, bias], y)
    params = gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.SGD(0)).export_params()
    assert np.abs(params["k"]).max() == pytest.approx(np.sqrt(6 / (9 * 24)), rel=0.02)
    assert not params["b"].any()
