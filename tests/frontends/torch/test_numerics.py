"""Sorting, scatters, special functions, matrices and volumes, at sizes other than the example's.

`make test-opinfo` has many more forms of each op, at fixed sizes.
"""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional as F

import gradsmith as gs
from tests.frontends.torch.agreement import Lambda, assert_agrees, check, run
from tests.frontends.torch.test_converters import places, weights


def covariance(x):
    return x @ x.mT + torch.eye(4)


def volume(x):
    return x.view(-1, 2, 2, 2, 3).repeat(1, 1, 2, 2, 1) * weights(4, 4, 3)


def reductions(x):
    rows = torch.tensor([0, 2, 0, 0])
    for name in ("prod", "mean", "amax"):
        for own in (True, False):
            yield x.scatter_reduce(2, places(x, 3), x.cos(), name, include_self=own)
            yield x.index_reduce(1, rows, x.cos(), name, include_self=own)


def learned_grid(x, w):
    scale, zero = w[0, :1] / 4, w[1, :1]
    return torch._fake_quantize_learnable_per_tensor_affine(x * w, scale, zero, -4, 3, 0.5)


FUNCTIONS = {
    "order": lambda x: (
        *x.flatten().sort(descending=True), x.argsort(dim=0, stable=True), *x.median(0),
        *x.flatten().topk(x.shape[0] + 1), *x.kthvalue(2), x.median(), *x.cummax(0),
        torch.searchsorted(x.flatten().sort()[0], weights(5)), torch.bucketize(x, torch.arange(3)),
    ),
    "running products": lambda x: (x.relu().cumprod(0), x.logcumsumexp(0)),
    "scatters": lambda x: tuple(reductions(x)),
    "special": lambda x: (
        x.exp().lgamma(), (x.abs() + 1).digamma(), torch.atan2(x, x.flip(1)), x.erfc(),
        (x.tanh() * 0.9).erfinv(), torch.special.log_ndtr(x * 2), torch.special.i0e(x * 20),
    ),
    "bits": lambda x: (places(x) & 5 | places(x, 9) << 2, ~places(x) >> 1 ^ places(x, 9)),
    "matrices": lambda x: (
        torch.linalg.solve(covariance(x), x), torch.linalg.cholesky(covariance(x)),
        covariance(x).inverse(), covariance(x).logdet(), torch.matrix_exp(x[..., :4] / 4),
        torch.distributions.MultivariateNormal(x[..., 0], covariance(x)).log_prob(x[..., 1]),
    ),
    "volumes": lambda x: (
        F.conv_transpose3d(volume(x), weights(2, 3, 2, 2, 2), stride=2),
        *F.max_pool3d(volume(x), 2, 2, 1, ceil_mode=True, return_indices=True),
        F.avg_pool3d(volume(x), 3, 2, 1, divisor_override=5), F.adaptive_avg_pool3d(volume(x), 2),
    ),
    "images": lambda x: (
        F.max_unpool2d(*F.max_pool2d(x[:, None], 3, 1, return_indices=True), 3, 1),
        F.interpolate(x[:, None], (3, 2), mode="bicubic", antialias=True),
    ),
    "fake quantization": lambda x: (
        torch.fake_quantize_per_tensor_affine(x, 0.3, 1, -4, 3),
        torch.fake_quantize_per_tensor_affine(x, x.detach().std(), torch.tensor(1).int(), -4, 3),
        torch.fake_quantize_per_channel_affine(x, weights(4) + 1.1, torch.arange(4).int(), 1, 0, 7),
    ),
}  # fmt: skip


def rows(count):
    return (torch.randn(count, 4, 6),)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    model = Lambda(lambda x, w: FUNCTIONS[name](x * w), torch.rand(4, 6) + 0.5).eval()
    check(model, rows, tolerance=1e-4)


def test_a_quantization_grid_that_trains():
    check(Lambda(learned_grid, torch.rand(4, 6) + 0.5).eval(), rows)


def used(layer):
    """`layer`, with statistics that are not those of a new one."""
    for _ in range(2):
        layer(*rows(4))
    return layer


def observer(**options):
    return used(quantization.FusedMovingAvgObsFakeQuantize(averaging_constant=0.3, **options))


LAYERS = {
    "cumulative batch norm": lambda: used(nn.BatchNorm1d(4, momentum=None)),
    "new observer": quantization.FusedMovingAvgObsFakeQuantize,
    "observer": observer,
    "observer of channels": lambda: observer(
        observer=quantization.MovingAveragePerChannelMinMaxObserver,
        ch_axis=0,
        quant_min=-128,
        quant_max=127,
        dtype=torch.qint8,
        qscheme=torch.per_channel_symmetric,
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LAYERS)
def test_layers_with_statistics(name):
    model = Lambda(lambda x, w, layer: layer(x * w), torch.rand(6), LAYERS[name]())
    batch = rows(4)
    assert_agrees(gs.from_torch(model, batch, {"x": {0: None}}), model, batch)


def test_a_cumulative_batch_norm_under_jit():
    jitted = copy.deepcopy(layer := nn.BatchNorm1d(4, momentum=None))
    step = gs.jit(lambda x: jitted(x))
    for _ in range(3):
        torch.testing.assert_close(step(*(batch := rows(3))), layer(*batch))
    torch.testing.assert_close(jitted.state_dict(), layer.state_dict())


EDGES = [-math.inf, -40.5, -3, -2.5, -1e-3, -0.0, 0, 1e-30, 0.5, 1, 2, 9.99, 31, 1e30, math.inf]


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (torch.lgamma, EDGES),
        (torch.digamma, EDGES),
        (torch.erfc, EDGES),
        (torch.special.log_ndtr, EDGES),
        (torch.special.i1e, EDGES),
        (torch.erfinv, [-2, -1, -1 + 1e-15, -0.3, 0, 1e-200, 0.999, 1]),
        (torch.special.ndtri, [-1, 0, 1e-300, 0.01, 0.5, 0.9, 1]),
        (lambda x: torch.atan2(x[..., None], x[0]), EDGES),
    ],
)
def test_special_functions_keep_their_digits_at_the_edges(function, values):
    x = torch.tensor([[*values, math.nan]], dtype=torch.float64)
    (found,) = run(gs.from_torch(Lambda(function).eval(), x), x)
    np.testing.assert_allclose(found, function(x), rtol=1e-10)


@pytest.mark.parametrize(
    ("function", "message"),
    [(torch.linalg.cholesky, "positive definite"), (torch.linalg.inv, "singular")],
)
def test_a_matrix_without_a_factor_is_an_error_that_changes_nothing(function, message):
    x = torch.eye(2).repeat(3, 1, 1)
    backbone = gs.from_torch(Lambda(lambda x, w: function(x * w), torch.ones(1)), x)
    trainer = gs.Trainer.create(backbone, gs.loss.MSELoss(), gs.optimizer.SGD(0.1))
    x[1] = 1
    with pytest.raises(ValueError, match=message):
        trainer.update(x, x)
    assert trainer.export_params()["w0"] == 1
