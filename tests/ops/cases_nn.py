"""Rows for the composites of ops/nn. PyTorch, in float64, supplies most expected values."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy import special

from gradsmith import op
from gradsmith.ops.interpreter import evaluate
from gradsmith.passes.mode import set_mode
from tests.ops.table import Case, among, between, indices, positive

nn = op.nn
KEY = op.random.fold_in(1, 2)


def in_torch(function, *options, **named):
    def expect(*arrays):
        tensors = (None if each is None else torch.tensor(each) for each in arrays)
        return function(*tensors, *options, **named).numpy()

    return expect


def activation(ours, theirs, dtype="f32", **attrs):
    return Case(ours, [between(f"{dtype}[n]", -7, 7)], attrs, expect=in_torch(theirs))


def uniform_draws(key, shape):
    """What the primitive, which has a row of its own, draws at each row-major position."""
    return evaluate(op.random.uniform(key, np.arange(np.prod(shape)).reshape(shape)))


def dropped(x, key, rate):
    mask = uniform_draws(key, x.shape) >= rate
    return x * mask / (1 - rate), mask.astype(x.dtype)


def batch_norm(*arrays, training):
    x, gamma, beta, mean, variance = map(torch.tensor, arrays)
    y = F.batch_norm(x, mean, variance, gamma, beta, training)
    return y.numpy(), mean.numpy(), variance.numpy()


def attention(q, k, v, bias=None, key=None, scale=None, diagonal=None, rate=0.0):
    """The output and the statistics, from tensors that have at least one key in view."""
    k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], 2) for each in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (scale or q.shape[3] ** -0.5)
    scores = scores if bias is None else scores + bias
    if diagonal is not None:
        scores = scores.masked_fill(torch.ones(scores.shape[2:]).tril(diagonal) == 0, -np.inf)
    weights = scores.softmax(-1)
    stats = torch.stack([scores.amax(-1), weights.amax(-1)], -1)
    if key is not None:
        weights = weights * torch.tensor(dropped(np.ones(weights.shape), key, rate)[0])
    return torch.einsum("bhij,bjhd->bihd", weights, v), stats


TILED = {"scale": 0.6, "diagonal": 1, "rate": 0.25}


def attention_forward(*arrays):
    return [each.numpy() for each in attention(*map(torch.tensor, arrays), key=KEY, **TILED)]


def attention_backward(dout, *arrays):
    inputs = [torch.tensor(each, requires_grad=True) for each in arrays]
    out, _ = attention(*inputs, key=KEY, **TILED)
    return [each.numpy() for each in torch.autograd.grad(out, inputs, torch.tensor(dout))]


def both_attention_passes(dout, q, k, v):
    out, stats = nn.attention_forward(q, k, v, None, KEY, **TILED)
    return nn.attention_backward(dout, q, k, v, None, KEY, out, stats, **TILED)


def resized(method, coordinates, **theirs):
    attrs = {"size": ("m", 5), "method": method, "coordinate_transformation_mode": coordinates}
    return Case(
        op.image.resize2d,
        ["f32[2, 3, n, 4]"],
        attrs | {"rounding_method": "floor"},
        expect=lambda x, *, m: in_torch(F.interpolate, (m, 5), **theirs)(x),
    )


ACTIVATIONS = [
    activation(nn.relu, F.relu),
    activation(nn.relu, F.relu, "f64", slope_at_zero=0),
    activation(nn.relu6, F.relu6),
    activation(nn.leaky_relu, partial(F.leaky_relu, negative_slope=0.2), alpha=0.2),
    activation(nn.leakyrelu, F.leaky_relu),
    activation(nn.elu, partial(F.elu, alpha=0.5), alpha=0.5),
    activation(nn.selu, F.selu),
    activation(nn.gelu, F.gelu),
    activation(nn.gelu_tanh, partial(F.gelu, approximate="tanh")),
    activation(nn.silu, F.silu, "bf16"),
    activation(nn.silu, F.silu, "f64"),
    activation(nn.log_sigmoid, F.logsigmoid),
    activation(nn.softplus, partial(F.softplus, beta=2, threshold=5), beta=2, threshold=5),
    activation(nn.hardsigmoid, F.hardsigmoid),
    activation(nn.hardswish, F.hardswish),
    Case(nn.prelu, ["f32[n, m, 2]", "f32[m]"], expect=in_torch(F.prelu)),
    Case(nn.softmax, ["f32[n, m]"], {"axis": 0}, expect=partial(special.softmax, axis=0)),
    Case(nn.log_softmax, ["f32[m, n]"], expect=partial(special.log_softmax, axis=-1)),
]

NORMALIZATIONS = [
    Case(
        nn.normalize,
        ["f64[n + 2, m]"],
        {"axes": 0},
        expect=lambda x: (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5),
    ),
    Case(
        nn.layer_norm,
        ["f32[m, n + 3]", "f32[n + 3]", "f32[n + 3]"],
        {"axes": -1},
        expect=in_torch(lambda x, gamma, beta: F.layer_norm(x, gamma.shape, gamma, beta)),
    ),
    Case(
        nn.rms_norm,
        ["f32[m, 3, n]", "f32[3, n]"],
        {"axes": [1, 2]},
        expect=in_torch(lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-5)),
    ),
    Case(
        nn.group_norm,
        ["f32[m, 6, n + 1]", "f32[6]", "f32[6]"],
        {"num_groups": 2, "channel_axis": 1, "axes": [2]},
        expect=in_torch(lambda x, gamma, beta: F.group_norm(x, 2, gamma, beta)),
    ),
    *(
        Case(
            nn.batch_norm,
            ["f32[n + 3, m, k]", "f32[m]", "f32[m]", "f32[m]", positive("f32[m]")],
            {"axis": 1, "training": training},
            expect=lambda *arrays, training=training: batch_norm(*arrays, training=training),
        )
        for training in (True, False)
    ),
]

CONVOLUTIONS = [
    Case(
        nn.conv1d,
        ["f32[k, m, n + 4]", "f32[5, m, 3]"],
        {"dilation": 2, "padding": 1},
        expect=in_torch(F.conv1d, padding=1, dilation=2),
    ),
    Case(
        nn.conv2d,
        ["f32[k, m, 5, n]", "f32[n, m, 3, 3]"],
        {"padding": 1},
        expect=in_torch(F.conv2d, padding=1),
    ),
    Case(
        nn.conv2d,
        ["f32[k, 4, m + 2, n + 1]", "f32[6, 2, 3, 2]"],
        {"strides": (2, 3), "groups": 2},
        expect=in_torch(F.conv2d, stride=(2, 3), groups=2),
    ),
    Case(
        nn.conv2d,
        ["f32[k, 17, m, n]", "f32[17, 1, 3, 3]"],
        {"padding": 1, "groups": 17},
        expect=in_torch(F.conv2d, padding=1, groups=17),
    ),
    Case(
        nn.conv1d_transpose,
        ["f64[m, 4, n]", "f64[4, 3, 3]"],
        {"padding": 1, "groups": 2},
        expect=in_torch(F.conv_transpose1d, padding=1, groups=2),
    ),
    Case(
        nn.conv2d_transpose,
        ["f32[k, 3, m, n]", "f32[3, 5, 3, 3]"],
        {"strides": 2, "padding": 1, "output_padding": (1, 0)},
        expect=in_torch(F.conv_transpose2d, stride=2, padding=1, output_padding=(1, 0)),
    ),
    Case(
        nn.convolve,
        ["f32[2, n + 1, 3, 4, m]", "f32[2, 2, 3, m, 5]"],
        {"strides": (1, 1, 2), "padding": (0, 1, 0) * 2, "dilation": (1, 2, 1)},
        expect=in_torch(
            lambda x, w: F.conv3d(
                x.movedim(-1, 1), w.permute(4, 3, 0, 1, 2), None, (1, 1, 2), (0, 1, 0), (1, 2, 1)
            ).movedim(1, -1)
        ),
    ),
]

OVERLAPPING = {"pool_size": 3, "strides": 2, "padding": 1}
POOLS = [
    Case(
        nn.window_max,
        ["f32[m, n + 2]"],
        {"axes": [1], "sizes": [2], "strides": [1], "padding": [0, 0], "dilation": [2]},
        expect=lambda x: np.maximum(x[:, :-2], x[:, 2:]),
    ),
    Case(nn.max_pool1d, ["f32[2, m, n]"], OVERLAPPING, expect=in_torch(F.max_pool1d, 3, 2, 1)),
    Case(
        nn.max_pool2d,
        ["f32[2, k, m + 1, n + 1]"],
        {"pool_size": 2, "strides": 2, "ceil_mode": True},
        expect=in_torch(F.max_pool2d, 2, ceil_mode=True),
    ),
    Case(
        nn.avg_pool1d,
        ["f32[2, m, n]"],
        OVERLAPPING | {"count_include_pad": True},
        expect=in_torch(F.avg_pool1d, 3, 2, 1),
    ),
    Case(
        nn.avg_pool2d,
        ["f32[2, k, m, n]"],
        OVERLAPPING,
        expect=in_torch(F.avg_pool2d, 3, 2, 1, count_include_pad=False),
    ),
    *(
        Case(getattr(nn, name), [text], {"output_size": n}, expect=in_torch(getattr(F, name), n))
        for name, text, n in [
            ("adaptive_avg_pool1d", "f32[2, m, n]", 4),
            ("adaptive_avg_pool2d", "f32[2, k, m, n]", 1),
            ("adaptive_max_pool1d", "f32[m, n, 6]", 2),
            ("adaptive_max_pool2d", "f32[2, k, m, n]", (2, 3)),
        ]
    ),
    resized("nearest_neighbor", "asymmetric", mode="nearest"),
    resized("linear", "half_pixel", mode="bilinear"),
]

ATTENTIONS = [
    Case(
        nn.attention,
        ["f32[k, n, 2, m]"] * 3,
        {"causal_mask": "TopLeft"},
        expect=in_torch(lambda *args: attention(*args, diagonal=0)[0]),
    ),
    Case(
        nn.attention_forward,
        ["f32[2, n, 4, 5]", "f32[2, m, 2, 5]", "f32[2, m, 2, 3]", "f32[1, 4, n, m]"],
        call=lambda *args: nn.attention_forward(*args, KEY, **TILED),
        expect=attention_forward,
    ),
    Case(
        nn.attention_backward,
        # With one key dq is exactly 0, and a relative tolerance would leave no room for rounding.
        ["f32[2, n, 4, 3]", "f32[2, n, 4, 5]", "f32[2, m + 1, 2, 5]", "f32[2, m + 1, 2, 3]"],
        call=both_attention_passes,
        expect=attention_backward,
    ),
]

NOISE = [
    Case(nn.dropout, ["f32[n, 3]"], expect=lambda x: (x, np.ones_like(x))),
    Case(
        nn.keyed_dropout,
        ["f32[m, n]"],
        call=lambda x: set_mode(nn.dropout(x, 0.25), True, KEY),
        expect=lambda x: dropped(x, op.random.fold_in(KEY, 0), 0.25),
    ),
    Case(
        nn.uniform,
        [],
        {"shape": ("m", "n")},
        expect=lambda *, m, n: uniform_draws(op.random.fold_in(0, 0), (m, n)),
    ),
    Case(nn.by_mode, ["f32[n]", "f32[n]"], expect=lambda training, inference: inference),
]

LOOKUPS = [
    Case(nn.embedding, ["f32[m, n]", indices("i32[k, 3]", "m")], expect=lambda w, i: w[i]),
    Case(
        nn.pick,
        ["f32[m, n, 2]", indices("i64[m, 2]", "n")],
        {"axis": 1},
        expect=lambda x, labels: np.take_along_axis(x, labels[:, None], 1)[:, 0],
    ),
    Case(
        nn.nll_loss,
        ["f32[n, 4]", indices("i64[n]", 4), positive("f32[4]")],
        expect=in_torch(F.nll_loss),
    ),
    Case(
        nn.nll_loss,
        ["f32[m, 3, n]", among("i64[m, n]", -1, 0, 1, 2), None],
        {"reduction": "none", "ignore_index": -1},
        expect=in_torch(F.nll_loss, reduction="none", ignore_index=-1),
    ),
    Case(
        nn.floored_log_prob,
        [between("f32[n]", -9, 0)],
        {"floor": 0.01},
        expect=lambda x: np.log(np.exp(x) + 0.01),
        surrogate=lambda x: x,
    ),
    Case(
        nn.cross_entropy,
        [positive("f64[m, n]"), "f64[m, n]"],
        expect=lambda x, y: -np.sum(np.log(x) * y) / len(x),
    ),
    Case(
        nn.cross_entropy_with_logits,
        ["f64[m, n]", "f64[m, n]"],
        expect=lambda x, y: -np.sum(x * y) / len(x),
    ),
]

CASES = ACTIVATIONS + NORMALIZATIONS + CONVOLUTIONS + POOLS + ATTENTIONS + NOISE + LOOKUPS
