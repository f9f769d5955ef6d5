"""Products, normalizations, softmax, dropout and losses, each kept as one of our ops."""

from collections.abc import Callable
from typing import Any

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.formulas import norm
from gradsmith.frontends.onnx.converters.axes import widened
from gradsmith.frontends.onnx.idioms import log_softmax
from gradsmith.frontends.onnx.node import (
    Node,
    Unavailable,
    UseFunctionBody,
    converts,
    converts_each,
)
from gradsmith.frontends.onnx.protos import dtype_of
from gradsmith.frontends.onnx.sizes import simplest
from gradsmith.ir import Dim, Expr, Var, const
from gradsmith.ir.dims import ceil_divide, product
from gradsmith.ir.dtypes import compute_dtype, is_float
from gradsmith.ops import op
from gradsmith.ops.nn.common import along
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.tensor.shapes import moved, positions
from gradsmith.ops.tensor.slicing import padded


@converts("MatMul")
def matmul(node: Node, a: Expr, b: Expr) -> Any:
    inner = -2 if b.ndim > 1 else -1
    size = simplest([b.shape[inner], a.shape[-1]])
    a, b = node.sizes.fit_axis(a, -1, size), node.sizes.fit_axis(b, inner, size)
    return op.matmul(*node.sizes.broadcastable(a, b, skip=2))


@converts("Gemm")
def gemm(node: Node, a: Expr, b: Expr, c: Expr | None = None) -> Any:
    def flipped(x: Expr, flag: str) -> Any:
        return moved(x, -1, -2) if node[flag] and x.ndim > 1 else x

    def scaled(x: Expr, factor: float) -> Any:
        if not is_float(x.dtype) and not factor.is_integer():
            raise UnsupportedError(f"scaling integers by {factor}")
        return x if factor == 1 else x * const(factor, x.dtype)

    if node["transB"] and a.ndim == b.ndim == 2:
        y = op.linear(node.sizes.fit_axis(flipped(a, "transA"), -1, b.shape[1]), b)
    else:
        y = matmul(node, flipped(a, "transA"), flipped(b, "transB"))
    y = scaled(y, node["alpha"])
    if c is None or node["beta"] == 0:
        return y
    return op.add(*node.sizes.broadcastable(y, scaled(c, node["beta"])))


@converts("Einsum")
def einsum(node: Node, *inputs: Expr) -> Any:
    equation = node["equation"].replace(" ", "")
    # Each axis by its letter, or by its place within the ellipsis, counted from the end.
    labels = []
    for term, x in zip(equation.partition("->")[0].split(","), inputs, strict=True):
        head, _, tail = term.partition("...")
        labels.append([*head, *range(len(head) + len(tail) - x.ndim, 0), *tail])
    sizes: dict[Any, list[Dim]] = {}
    for term, x in zip(labels, inputs, strict=True):
        for label, size in zip(term, x.shape, strict=True):
            sizes.setdefault(label, []).extend([size] if size != 1 else [])
    fitted = [
        node.sizes.fit(
            x, [n if n == 1 else simplest(sizes[i]) for i, n in zip(term, x.shape, strict=True)]
        )
        for term, x in zip(labels, inputs, strict=True)
    ]
    return op.einsum(fitted, equation)


@converts("QuantizeLinear")
def quantize(node: Node, *inputs: Expr | None) -> Any:
    raise UnsupportedError("which no gradient can pass; import the unquantized model")


@converts("DequantizeLinear")
def dequantize(node: Node, x: Expr, scale: Expr, zero: Expr | None = None) -> Any:
    def spread(values: Expr) -> Any:
        values = values.astype("float32")
        if values.tensor_type.size == 1:
            return op.reshape(values, ())
        axis, block = node.axis(x.ndim), node.get("block_size", 0)
        if not block:
            return along(values, axis, x.ndim)
        values = node.sizes.fit_axis(values, axis, ceil_divide(x.shape[axis], block))
        return op.take(values, op.iota(x.shape[axis]) // block, axis)

    steps = x.astype("float32") if zero is None else x.astype("float32") - spread(zero)
    dtype = dtype_of(node["output_dtype"]) if node.get("output_dtype") else scale.dtype
    return as_dtype_of(steps * spread(scale), dtype)


def _hardmax(x: Expr, axis: int) -> Any:
    return op.equal(positions(x.shape, axis), op.argmax(x, axis, True)).astype(x.dtype)


@converts_each({"Softmax": op.nn.softmax, "LogSoftmax": log_softmax, "Hardmax": _hardmax})
def along_axis(function: Callable[[Expr, int], Any], node: Node, x: Expr) -> Any:
    axis = node.axis(x.ndim)
    if node.version >= 13 or axis == x.ndim - 1:
        return function(x, axis)
    # Before opset 13, every axis from `axis` on took part.
    rows = op.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    return op.reshape(function(rows, axis), x.shape)


@converts("BatchNormalization")
def batch_norm(node: Node, x: Expr, gamma: Expr, beta: Expr, mean: Expr, variance: Expr) -> Any:
    if x.ndim == 1:
        y, *rest = batch_norm(node, op.reshape(x, (x.shape[0], 1)), gamma, beta, mean, variance)
        return op.reshape(y, x.shape), *rest
    training = bool(node.get("training_mode", any(node.outputs[1:])))
    if training and any(isinstance(each, Var) for each in {gamma, beta} & {mean, variance}):
        raise UnsupportedError("whose scale or bias is also its running statistic")
    x, wide = node.sizes.fit_axis(x, 1, gamma.shape[0]), compute_dtype(x.dtype)
    scale, shift, mu, var = (as_dtype_of(each, wide) for each in (gamma, beta, mean, variance))
    y = op.nn.batch_norm(x, scale, shift, mu, var, 1, node["epsilon"], training=training)[0]
    updates: list[Expr | None] = [None, None]
    if training:  # ONNX tracks the biased variance, and our op the unbiased one
        axes, kept, data = [0, *range(2, x.ndim)], node["momentum"], as_dtype_of(x, wide)
        updates = [
            as_dtype_of(as_dtype_of(old, wide) * kept + new * (1 - kept), old.dtype)
            for old, new in ((mean, op.mean(data, axes)), (variance, op.variance(data, axes)))
        ]
    for statistic, update in zip((mean, variance), updates, strict=True):
        trained = None if update is None else op.nn.by_mode(update, statistic)
        node.weights.make_state(statistic, trained)
    saved = Unavailable("on batch norm's saved statistics")
    return (y, *updates, saved, saved) if training else (y,)


def _trailing(node: Node, x: Expr, *affine: Expr | None) -> tuple[Expr, list[int], list[Any]]:
    """The input, the axes to normalize over, and the scale and bias in the shape of those."""
    axis = node.axis(x.ndim)
    x, *given = node.sizes.broadcastable(x, *(each for each in affine if each is not None))
    if any(each.ndim > x.ndim - axis or each.dtype != x.dtype for each in given):
        raise UseFunctionBody
    shape = x.shape[axis:]
    full = [each if each.shape == shape else op.broadcast_to(each, shape) for each in given]
    return x, list(range(axis, x.ndim)), full + [None] * (len(affine) - len(full))


@converts("LayerNormalization")
def layer_norm(node: Node, x: Expr, gamma: Expr, beta: Expr | None = None) -> Any:
    x, axes, (scale, shift) = _trailing(node, x, gamma, beta)
    y = op.nn.layer_norm(x, scale, shift, axes, node["epsilon"])
    if not any(node.outputs[1:]):
        return y
    data = as_dtype_of(x, compute_dtype(x.dtype))
    statistics = (
        op.mean(data, axes, True),
        op.rsqrt(op.variance(data, axes, True) + node["epsilon"]),
    )
    return y, *(as_dtype_of(each, dtype_of(node["stash_type"])) for each in statistics)


@converts("RMSNormalization")
def rms_norm(node: Node, x: Expr, weight: Expr) -> Any:
    x, axes, (weight,) = _trailing(node, x, weight)
    return op.nn.rms_norm(x, weight, axes, node["epsilon"])


@converts("InstanceNormalization")
def instance_norm(node: Node, x: Expr, gamma: Expr, beta: Expr) -> Any:
    x = node.sizes.fit_axis(x, 1, gamma.shape[0])
    affine = (along(each, 1, x.ndim) for each in (gamma, beta))
    return op.nn.normalize(x, range(2, x.ndim), node["epsilon"], True, *affine)


@converts("GroupNormalization")
def group_norm(node: Node, x: Expr, gamma: Expr, beta: Expr) -> Any:
    groups, channels = node["num_groups"], x.shape[1]
    if node.version < 21:  # these were for each group, and not for each channel
        group_of = op.iota(channels) // (channels // groups)
        gamma, beta = (op.take(each, group_of) for each in (gamma, beta))
    x = node.sizes.fit_axis(x, 1, gamma.shape[0])
    return op.nn.group_norm(x, gamma, beta, groups, 1, range(2, x.ndim), node["epsilon"])


@converts("LpNormalization")
def lp_normalization(node: Node, x: Expr) -> Any:
    def normalized(x: Expr) -> Any:
        length = norm(x, node.choice("p", 1, 2), [node.axis(x.ndim)], True)
        return x / op.where(op.equal(length, 0), 1, length)

    return widened(normalized, x)


@converts("LRN")
def local_response_norm(node: Node, x: Expr) -> Any:
    size = node["size"]

    def normalized(x: Expr) -> Any:
        squares = padded(x * x, [1], [(size - 1) // 2, size // 2])
        sums = op.sum(op.windows(squares, [1], [size], [1], [1]), -1)
        return x * (sums * (node["alpha"] / size) + node["bias"]) ** -node["beta"]

    return widened(normalized, x)


@converts("Dropout")
def dropout(node: Node, x: Expr, ratio: Expr | None = None, training: Expr | None = None) -> Any:
    if node.version < 12:  # the mode was left to the runtime
        rate = node["ratio"]
    elif training is None or not node.constant(training, "a training mode").item():
        rate = 0.0
    else:
        rate = 0.5 if ratio is None else float(node.constant(ratio, "a ratio").item())
    if rate == 0:
        return x, op.broadcast_to(const(True), x.shape)
    if "seed" in node.attributes:
        raise UnsupportedError("with a seed of its own; the trainer's seed draws the masks")
    y, mask = op.nn.dropout(x, rate)
    return y, mask.astype("bool")


@converts("NegativeLogLikelihoodLoss")
def nll_loss(node: Node, x: Expr, labels: Expr, weights: Expr | None = None) -> Any:
    labels = node.sizes.fit(labels, (x.shape[0], *x.shape[2:]))
    weights = None if weights is None else node.sizes.fit(weights, x.shape[1:2])
    ignored = node.get("ignore_index", -(1 << 63))  # without one, no label is ignored
    return op.nn.nll_loss(x, labels, weights, node["reduction"], ignored)


@converts("SoftmaxCrossEntropyLoss")
def cross_entropy(node: Node, x: Expr, labels: Expr, weights: Expr | None = None) -> Any:
    log_probs = log_softmax(x, 1)
    return nll_loss(node, log_probs, labels, weights), log_probs
