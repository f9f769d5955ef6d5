import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradsmith as gs
from gradsmith.passes.autodiff.reverse import gradients
from tests.ops.nn.against_torch import assert_matches_torch, run

nn = gs.op.nn


def slopes(activation):
    return lambda x: gradients(gs.op.sum(activation(x)), [x])


def test_relu_at_zero():
    x = np.array([-1, 0, 2], "float32")
    np.testing.assert_array_equal(*run(slopes(nn.relu), x), [0, 1, 1])
    np.testing.assert_array_equal(*run(slopes(lambda x: nn.relu(x, 0)), x), [0, 0, 1])


def test_relu_keeps_nan():
    assert np.isnan(run(nn.relu, np.float32("nan"))).all()


@pytest.mark.parametrize("name", ["relu6", "leaky_relu", "elu", "hardswish", "softplus"])
def test_corners_follow_pytorch(name):
    corners = np.array([-3.0, 0, 3, 6, 20, 21])
    assert_matches_torch(getattr(nn, name), getattr(F, name), corners)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu", "softplus", "hardswish"])
def test_huge_inputs_act_like_relu(name):
    x = np.array([-1e30, -1e4, -200, 200, 1e4, 1e30], "float32")
    activation = getattr(nn, name)
    y, dx = run(lambda x: (activation(x), *slopes(activation)(x)), x)
    np.testing.assert_array_equal(y, np.maximum(x, 0))
    np.testing.assert_array_equal(dx, x > 0)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_extreme_logits(name):
    x = np.array([[1e4, 1e4 - 1, -np.inf], [0, -200, -1e4]])
    assert_matches_torch(
        lambda x: gs.op.take(getattr(nn, name)(x), np.array([1, 0]), axis=1),
        lambda x: getattr(torch, name)(x, -1)[:, [1, 0]],
        x,
    )


def test_half_precision_is_computed_in_float32():
    (y,) = run(nn.softmax, np.zeros(70_000, "float16"))  # the sum is beyond float16
    np.testing.assert_array_equal(y, np.full(70_000, 1 / 70_000, "float16"), strict=True)
