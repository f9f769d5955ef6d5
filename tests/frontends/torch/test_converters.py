"""Each row is a function of a (batch, 4, 6) tensor, checked against PyTorch with its gradient."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.frontends.torch.agreement import Lambda, check


def places(x, bound=6):
    return (x.detach().abs() * 100).long() % bound


def image(x):
    return x.view(-1, 2, 3, 4).repeat(1, 2, 2, 2) * torch.arange(8).cos()


def weights(*shape):
    return torch.arange(torch.Size(shape).numel()).view(shape).cos()


def zeros(x):
    """Zeros that have the gradient of `x`."""
    return x - x.detach()


def heads(x):
    return x.view(-1, 4, 3, 2)


def causal(rows, columns):
    return torch.ones(rows, columns, dtype=torch.bool).tril()


FUNCTIONS = {
    "unary": lambda x: [
        f(x) for f in (torch.neg, torch.abs, torch.sign, torch.square, torch.exp, torch.exp2,
        torch.expm1, torch.sin, torch.cos, torch.sinh, torch.cosh, torch.tanh, torch.erf,
        torch.sigmoid, torch.floor, torch.ceil, torch.round, torch.trunc, torch.frac)
    ],
    "unary in a domain": lambda x: [
        f(x.sigmoid() / 2 + 0.25) for f in (torch.sqrt, torch.rsqrt, torch.log, torch.log2,
        torch.log10, torch.log1p, torch.reciprocal, torch.tan, torch.atanh, torch.logit,
        torch.asin, torch.acos, torch.atan, torch.asinh, lambda z: (z + 1).acosh())
    ],
    "activations": lambda x: [
        f(x * 3) for f in (F.relu, F.relu6, F.gelu, F.silu, F.selu, F.elu, F.celu, F.mish, F.glu,
        F.hardswish, F.hardsigmoid, F.hardtanh, F.leaky_relu, F.softplus, F.logsigmoid, F.softsign)
    ],
    "activation options": lambda x: (
        F.gelu(x, approximate="tanh"), F.softplus(x, 2, 1), F.elu(x, 0.3), F.threshold(x, 0.1, 2.0),
        F.prelu(x, x[0, :, 0]), F.leaky_relu(x, 0.3),
    ),
    "slopes at corners": lambda x: [
        f(zeros(x)) for f in (F.relu, F.relu6, F.leaky_relu, torch.abs,
        lambda z: z.clamp(0, 1), lambda z: z.clamp(max=0), lambda z: F.hardtanh(z, 0, 1),
        lambda z: z.norm(dim=1), lambda z: z.max(1)[0], lambda z: z.amax(1))
    ],
    "slopes where a formula is singular": lambda x: (
        torch.sinc(zeros(x)), torch.sinc(x), F.celu(x * 200, 2) / 200, x.relu().norm(0.5, 1) / 9,
        torch.xlogy(zeros(x), x * x + 2), torch.special.xlog1py(zeros(x), x * x),
        torch.xlogy(x.relu(), x.detach().relu()),
    ),
    "not a number": lambda x: [
        f(x.detach().log()) for f in (torch.sign, lambda z: x.detach().clamp(min=z),
        lambda z: z.topk(2)[0], lambda z: z.topk(2, largest=False)[0])
    ],
    "arithmetic": lambda x: (
        torch.add(x, x[0], alpha=2), 1 - x, torch.sub(x, 3, alpha=2), 2 / (x * x + 1), x**3, 2**x,
        (x * x + 1) ** -0.3, x % 0.7, torch.fmod(x, -0.7), torch.maximum(x, x.flip(1)),
        torch.min(x, -x), torch.lerp(x, x * x, 0.3), torch.addcmul(x, x, x, value=2),
        x.clamp(x[:, :1], x[:, 1:2]), torch.div(x, 0.3, rounding_mode="trunc"),
    ),
    "promotion": lambda x: (
        places(x) / 2, places(x) * 0.5, (x > 0) + (x > 1), (x > 0) * x, x.double() + x,
        places(x) < 2.5, places(x).int() + torch.tensor(1), (places(x) - 3) // 2,
        torch.div(places(x) - 3, 2, rounding_mode="trunc"), (places(x) - 3) % -2,
        places(x).sqrt(), (x > 0).sum(1), places(x) ** 2, torch.where(x > 0, 1, x),
        (places(x).half() / 8 * 1e5).float() / 1e5,
    ),
    "logic": lambda x: (
        (x > 0) & (x < 1), (x >= 0) | (x <= -1), ~(x == 0) ^ (x != 1), x.logical_not(),
        x.log().isnan(), (x / 0).isinf(), x.isfinite(), x.masked_fill(x[:, :1] > 0, -2),
        (x.detach() / 0).nan_to_num(0, 1, -1),
    ),
    "reductions": lambda x: (
        x.sum(), x.sum((0, 2), keepdim=True), x.mean(), x.mean(-1), x.prod(1), x.amin((1, 2)),
        x.max(), *x.min(1), *x.max(-1, keepdim=True), x.argmax(), x.argmin(1), x.logsumexp(1),
        (x > 1).any(1), (x > -1).all(), x.cumsum(1), (x > 0).cumsum(0), x.sum(dtype=torch.float64),
    ),
    "statistics": lambda x: (
        x.var(), x.var(1, unbiased=False), x.std(2, keepdim=True), *torch.var_mean(x, 1),
        *torch.std_mean(x, 1, correction=0), x.norm(), x.norm(1, 1), x.norm(3, 2),
        torch.linalg.vector_norm(x, torch.inf, 1), F.normalize(x), F.cosine_similarity(x, x + 1),
    ),
    "views": lambda x: (
        x.flatten(), x.view(-1, 8), x.permute(2, 0, 1), x.mT, x[0].T, x[0].t(), x.movedim(0, 2),
        x[:, None].expand(-1, 2, -1, -1), x[:, :1].squeeze(1), x.unflatten(2, (2, 3)),
        x.unfold(2, 3, 2), x.diagonal(1, 1, 2), F.pixel_shuffle(image(x), 2), x.flip(0, 2),
    ),
    "slices": lambda x: (
        x[:, 1:], x[..., -4:-1:2], x[-1], x[1:], x[:2], x[-2:], x[:, 9:], x.narrow(2, -3, 2),
        *x.split(4, 2), *x.split([1, 3], 1), *x.chunk(2, 1), *x.unbind(1), *x.tensor_split(3, 1),
    ),
    "joins": lambda x: (
        torch.cat([x, x[:1]]), torch.cat([torch.tensor([]), x, places(x)], -1), x.diff(),
        torch.stack([x, -x], -1), x.repeat(2, 1, 2, 1), x.tile(2), x.repeat_interleave(2, 1),
        x.roll(2, 2), x.slice_scatter(x[:, :2], 1, 1, 4, 2), x.select_scatter(x[:, 0], 1, -1),
    ),
    "padding": lambda x: (
        F.pad(x, (1, -2, 0, 1), value=3), F.pad(places(x), (0, 1), value=-100),
        *(F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")),
    ),
    "creation": lambda x: (
        torch.zeros_like(x), x.new_ones(x.shape[0], 2), torch.full((2,), x.shape[0]), x.tril(1),
        torch.arange(x.shape[0]), torch.arange(1, 2, 0.25), torch.arange(x.shape[0], -1, -1),
        torch.eye(x.shape[0], 2), x.triu(-1), F.one_hot(places(x), 6), torch.linspace(0, 1, 5),
    ),
    "sizes as numbers": lambda x: (x / x.shape[0], x * x.shape[0] ** -0.5, x + x.numel() // 5),
    "sizes toward zero": lambda x: [x + torch.sym_int(x.shape[0] / n) for n in (2, -2)],
    "reading by index": lambda x: (
        x.gather(2, places(x)), x.index_select(2, places(x)[0, 0]), x[:, [0, -1]],
        x[:, places(x, 4)[0], places(x)[0]], x[torch.arange(x.shape[0]), :, places(x)[:, 0, 0]],
        F.embedding(places(x, 4), x[0], padding_idx=1),
    ),
    "writing by index": lambda x: (
        x.scatter(2, places(x)[..., :1], x[..., :1] * 2), x.scatter(2, places(x), 1.5),
        x.scatter_add(2, places(x), x), x.scatter_reduce(2, places(x), x * 2, "amax"),
        x.index_add(1, torch.tensor([0, 0]), x[:, 2:]), x.index_fill(2, torch.tensor([1]), 2),
        x.index_put((torch.tensor([0, 0]), torch.tensor([1, 1])), x[0, :2], accumulate=True),
    ),
    "products": lambda x: (
        x @ x.mT, x @ x[0, 0], torch.bmm(x.mT, x), torch.addmm(x[0, 0], x[0].T, x[0], alpha=2),
        torch.baddbmm(x[..., :4], x, x.mT, beta=0.5), torch.einsum("b i j, b k j -> b i k", x, x),
        torch.outer(x[0, 0], x[0, 1]), F.linear(x, x[0], x[0, :, 0]), x[0, 0].dot(x[0, 1]),
    ),
    "normalizations": lambda x: (
        x.softmax(1), x.log_softmax(-1), F.layer_norm(x, (4, 6)), F.rms_norm(x, (6,), x[0, 0]),
        F.layer_norm(x, (6,), x[0, 0], x[0, 1]), F.group_norm(x, 2, x[0, :, 0], x[0, :, 1]),
        F.instance_norm(x, weight=x[0, :, 0]), F.batch_norm(x, None, None, training=True),
    ),
    "attention": lambda x: [
        F.scaled_dot_product_attention(*operands, **options)
        for operands, options in [
            ((x, x[:, 1:], x[:, 1:, :2]), {"is_causal": True}),
            ((x[0], x[0], x[0]), {"scale": 0.3}),
            ((x, x, x, x[..., :4]), {}),
            ((heads(x), heads(x), heads(x), causal(3, 3).tril(-1)), {}),
            ((heads(x), heads(x)[:, :2], heads(x)[:, 2:]), {"enable_gqa": True}),
            ((x.view(-1, 2, 2, 3, 2),) * 3 + (causal(3, 3),), {}),
        ]
    ],
    "convolutions": lambda x: (
        F.conv1d(x, x[0].view(4, 2, 3), x[0, :, 0], 2, 1, groups=2),
        F.conv1d(x[0], x[0].view(3, 4, 2), padding="same"),
        F.conv2d(image(x), x[0].view(4, 1, 2, 3), None, (1, 2), (2, 1), (2, 1), 4),
        F.conv3d(image(x)[:, None], x[0].view(2, 1, 2, 2, 3), padding=1),
        F.conv_transpose1d(x, x[0].view(4, 2, 3), x[0, 0, :2], 2, 1, 1),
        F.conv_transpose2d(image(x), x[0].view(4, 1, 3, 2), None, 2, (1, 0), (0, 1), 2),
    ),
    "pooling": lambda x: (
        F.max_pool1d(x, 2), F.max_pool2d(image(x), 3, 2, 1, ceil_mode=True),
        F.avg_pool1d(x, 3, 2, 1), F.avg_pool2d(image(x), 3, 2, 1, True, False), F.avg_pool2d(x, 2),
        F.adaptive_avg_pool1d(x, 4), F.adaptive_avg_pool2d(image(x), (1, 3)),
        F.adaptive_max_pool2d(image(x), 4), F.unfold(image(x), 2),
    ),
    "resizing": lambda x: (
        F.interpolate(x, 9), F.interpolate(x, scale_factor=1.5, mode="linear"),
        F.interpolate(image(x), scale_factor=2),
        F.interpolate(image(x), (7, 5), mode="nearest-exact"),
        F.interpolate(image(x), scale_factor=1.3, mode="bilinear"),
        F.interpolate(image(x), (4, 9), mode="bilinear", align_corners=True),
        F.interpolate(image(x), (9, 5), mode="bicubic"),
    ),
    "resizing by a scale that PyTorch ignores": lambda x: (
        F.interpolate(x, scale_factor=1.1, mode="linear"),
        F.interpolate(image(x), scale_factor=(1.1, 2.1)),
        F.interpolate(image(x), scale_factor=(1.1, 2.1), mode="bilinear"),
    ),
    "picks": lambda x: (
        places(x).topk(4)[0],
        *x.topk(3), *x.topk(2, 1, largest=False), x.masked_fill(x < 1, -torch.inf).topk(6)[0].exp(),
        torch.isin(places(x), torch.tensor([1, 4])), torch.fmax(x, -x), torch.fmin(x, x / 2),
    ),
    "pairs": lambda x: (
        torch.cdist(x, x[:, 1:] + 1), F.bilinear(x, x[..., :2], weights(3, 6, 2), weights(3)),
        F.local_response_norm(image(x), 3, 0.5),
        F.grid_sample(image(x), x.view(-1, 3, 4, 2).tanh(), align_corners=False),
    ),
    "class losses": lambda x: [
        F.cross_entropy(x, targets, weights(4) + 2, reduction=reduction, **options)
        for reduction in ("mean", "sum", "none")
        for targets, options in [
            (places(x, 4)[:, 0], {"ignore_index": 1}),
            (places(x, 4)[:, 0], {"ignore_index": 1, "label_smoothing": 0.2}),
            (x.flip(1).softmax(1), {"label_smoothing": 0.1}),
        ]
    ],
    "other losses": lambda x: (
        F.nll_loss(x[:, 0], places(x)[:, 0, 0]), F.mse_loss(x, x.flip(1)), F.l1_loss(x, x.flip(1)),
        F.smooth_l1_loss(x, -x), F.huber_loss(x, -x), F.kl_div(x, x.softmax(1), reduction="sum"),
        F.binary_cross_entropy_with_logits(x, x.sigmoid(), weights(6), pos_weight=weights(6) + 2),
        F.binary_cross_entropy(x.sigmoid(), (x > 0.5).float()),
    ),
    "saturated probabilities": lambda x: (
        F.binary_cross_entropy(torch.where(x > 0, x.sigmoid(), (x * 1e6).sigmoid()), places(x) / 5),
        F.binary_cross_entropy(zeros(x), x.detach().sigmoid(), weights(6), reduction="none") / 1e12,
        F.binary_cross_entropy(zeros(x) + 1, x.detach().sigmoid(), reduction="sum") / 1e12,
    ),
    "losses of mixed dtypes": lambda x: (
        F.mse_loss(x.detach().half(), x * 1000) / 1e6, F.mse_loss(x, x.double().flip(1)),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    model = Lambda(lambda x, w: FUNCTIONS[name](x * w), torch.rand(4, 6) + 0.5).eval()
    check(model, lambda n: (torch.randn(n, 4, 6),))


LAYERS = {
    "lstm": lambda: nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True),
    "projected lstm": lambda: nn.LSTM(6, 5, bias=False, batch_first=True, proj_size=2),
    "gru": lambda: nn.GRU(6, 5, 2, batch_first=True),
    "rnn": lambda: nn.RNN(6, 5, nonlinearity="relu", batch_first=True),
    "cells": lambda: Lambda(
        lambda x, a, b: b(x[:, 1], a(x[:, 0])[0]), nn.LSTMCell(6, 3), nn.GRUCell(6, 3)
    ),
    "batch norm": lambda: nn.BatchNorm1d(4, momentum=0.3),
    "tracked instance norm": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)),
    "attention with its weights": lambda: Lambda(
        lambda x, layer: layer(x, x[:, 1:], x[:, 1:]), nn.MultiheadAttention(6, 2, batch_first=True)
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    check(LAYERS[name](), lambda n: (torch.randn(n, 4, 6),))
