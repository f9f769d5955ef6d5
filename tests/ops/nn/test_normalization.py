import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradsmith as gs
from gradsmith.ir import Call, Tuple, postorder
from gradsmith.ops.composite import expand
from gradsmith.passes.autodiff.reverse import gradients
from tests.ops.nn.against_torch import assert_matches_torch, normal, run, variables

nn = gs.op.nn


def batch(shape, dtype="float64"):
    """Data, gamma, beta, moving mean and moving variance."""
    gamma, beta, mean, root = (normal(shape[1], seed=seed, dtype=dtype) for seed in range(4))
    return normal(*shape, dtype=dtype), gamma, beta, mean, root * root


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_and_its_gradients(training):
    assert_matches_torch(
        lambda *args: nn.batch_norm(*args, axis=1, training=training)[0],
        lambda x, gamma, beta, mean, var: F.batch_norm(x, mean, var, gamma, beta, training),
        *batch((5, 3, 4)),
        symbolic=True,
        wrt=3,
    )


@pytest.mark.parametrize("training", [True, False])
def test_moving_statistics_follow_pytorch(training):
    arrays = batch((5, 3, 4))
    x, gamma, beta, mean, var = map(torch.tensor, arrays)
    F.batch_norm(x, mean, var, gamma, beta, training, momentum=0.3)
    _, *found = run(lambda *a: nn.batch_norm(*a, 1, momentum=0.3, training=training), *arrays)
    np.testing.assert_allclose(found, [mean.numpy(), var.numpy()], rtol=1e-12)


def test_training_on_one_value_per_channel_is_an_error():
    def norm(x, *rest):
        return nn.batch_norm(x, *rest, axis=1)

    with pytest.raises(gs.Error, match="more than one value per channel"):
        norm(*variables(batch((1, 3))))
    x, *rest = variables(batch((2, 3)))
    x = gs.Var("x", gs.TensorType(("n", 3), "float64"))
    module = gs.IRModule.from_expr(gs.Function([x, *rest], norm(x, *rest)))
    with pytest.raises(gs.Error, match="more than one value per channel to train, but got 1"):
        gs.VirtualMachine(gs.compile(module), gs.cpu())["main"](*batch((1, 3)))


def test_half_precision_data_keeps_float32_statistics():
    x, *rest = batch((4, 3), "float32")
    found = nn.batch_norm(*variables([x.astype("float16"), *rest]), axis=1)
    assert [each.dtype for each in found] == ["float16", "float32", "float32"]


def test_batch_norm_sums_its_gradient_only_twice():
    *params, dy = variables([*batch((5, 3, 4)), normal(5, 3, 4)])
    found = gradients(gs.op.sum(nn.batch_norm(*params, axis=1)[0] * dy), params[:3])
    nodes = postorder([expand(Tuple(found))])
    sums = [n for n in nodes if isinstance(n, Call) and n.op is gs.op.sum and dy in postorder([n])]
    assert len([n for n in sums if n.args[0].shape == dy.shape]) == 2


def test_a_large_mean_costs_no_digits():
    x = np.array([[-1, 1, -1, 1]], "float32")
    (y,) = run(lambda x: nn.layer_norm(x, None, None, -1, epsilon=0), x + 10_000)
    np.testing.assert_allclose(y, x, rtol=1e-6)


def test_center_and_scale_switch_beta_and_gamma_off():
    assert_matches_torch(
        lambda x, gamma, beta: nn.layer_norm(x, gamma, beta, -1, center=False, scale=False),
        lambda x, gamma, beta: F.layer_norm(x, [3]),
        *batch((5, 3))[:3],
    )


def test_group_norm_with_channels_last():
    assert_matches_torch(
        lambda x, gamma, beta: nn.group_norm(x, gamma, beta, 2, -1, [1]),
        lambda x, gamma, beta: F.group_norm(x.mT, 2, gamma, beta).mT,
        normal(3, 5, 6),
        normal(6),
        normal(6, seed=1),
        symbolic=True,
    )


def test_bad_arguments():
    x, gamma = variables([normal(2, 6, 4), normal(6)])
    with pytest.raises(gs.Error, match=r"gamma must have the shape \(4,\)"):
        nn.layer_norm(x, gamma, None, -1)
    with pytest.raises(gs.Error, match="6 channels into 4 groups"):
        nn.group_norm(x, gamma, gamma, 4, 1, [2])
    with pytest.raises(gs.Error, match="must be constant along"):
        nn.normalize(x, 1, gamma=x)
