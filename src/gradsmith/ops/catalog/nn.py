"""`op.nn`."""

# ruff: noqa: I001
# fmt: off
from gradsmith.ops.nn.activations import (
    elu, gelu, gelu_tanh, hardsigmoid, hardswish, leaky_relu, leakyrelu, log_sigmoid, log_softmax,
    prelu, relu, relu6, selu, silu, softmax, softplus,
)
from gradsmith.ops.nn.attention import attention, attention_backward, attention_forward
from gradsmith.ops.nn.convolution import (
    conv1d, conv1d_transpose, conv2d, conv2d_transpose, conv3d, conv3d_transpose, convolve,
)
from gradsmith.ops.nn.ctc import ctc_loss
from gradsmith.ops.nn.dropout import by_mode, dropout, keyed_dropout, uniform
from gradsmith.ops.nn.embedding import embedding
from gradsmith.ops.nn.fake_quantize import fake_quantize
from gradsmith.ops.nn.likelihood import (
    cross_entropy, cross_entropy_with_logits, floored_log_prob, nll_loss, pick,
)
from gradsmith.ops.nn.linear_logsumexp import linear_logsumexp, linear_logsumexp_backward
from gradsmith.ops.nn.normalization import batch_norm, group_norm, layer_norm, normalize, rms_norm
from gradsmith.ops.nn.pooling import (
    adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, adaptive_max_pool1d,
    adaptive_max_pool2d, adaptive_max_pool3d, avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d,
    max_pool2d, max_pool3d, window_max,
)
from gradsmith.ops.tensor.slicing import nn_pad as pad

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "attention", "attention_backward",
    "attention_forward", "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm", "by_mode",
    "conv1d", "conv1d_transpose", "conv2d", "conv2d_transpose", "conv3d", "conv3d_transpose",
    "convolve", "cross_entropy", "cross_entropy_with_logits", "ctc_loss", "dropout", "elu",
    "embedding", "fake_quantize", "floored_log_prob", "gelu", "gelu_tanh", "group_norm",
    "hardsigmoid", "hardswish", "keyed_dropout", "layer_norm", "leaky_relu", "leakyrelu",
    "linear_logsumexp", "linear_logsumexp_backward", "log_sigmoid", "log_softmax", "max_pool1d",
    "max_pool2d", "max_pool3d", "nll_loss", "normalize", "pad", "pick", "prelu", "relu", "relu6",
    "rms_norm", "selu", "silu", "softmax", "softplus", "uniform", "window_max",
]
