"""Scaled dot-product attention.

`nn.attention_forward` and `nn.attention_backward` define the two passes in plain ops. The back end
may replace them by tiled kernels, in which the matrix of scores never exists.
"""

import math
from typing import Annotated, Any

from gradsmith.errors import ShapeError
from gradsmith.ir import Call, Dim, Expr, const
from gradsmith.ir.dims import provably_equal
from gradsmith.ir.dims.text import as_dim
from gradsmith.ir.graph import field
from gradsmith.ir.types import same_shape
from gradsmith.ops.attributes import Operand, Real, one_of, optional, real
from gradsmith.ops.composite import composite
from gradsmith.ops.nn.common import Probability, along, floating, never_empty, widened
from gradsmith.ops.nn.dropout import dropped
from gradsmith.ops.nn.modes import Mode, mode_rule
from gradsmith.ops.nn.spatial import relaid
from gradsmith.ops.primitive import Gradients
from gradsmith.ops.primitives.arithmetic import as_dtype_of, equal, is_constant, where
from gradsmith.ops.primitives.contraction import contract
from gradsmith.ops.primitives.functions import exp, sqrt
from gradsmith.ops.primitives.reductions import reduce_max, reduce_sum
from gradsmith.ops.primitives.slices import concat, slice_
from gradsmith.ops.primitives.views import dim_value, iota, unstretched
from gradsmith.ops.tensor.shapes import reshaped

Diagonal = Annotated[Dim | None, optional(lambda value, _: as_dim(value))]
Floor = Annotated[float | None, optional(real)]

# In subscripts: batch, key head, query head in its group, query i, key j, feature d.


def _grouped(x: Expr, axis: int, key_heads: Dim) -> Expr:
    """`x` with its query heads, on `axis`, split by the key head that they share."""
    group = x.shape[axis] // key_heads
    return reshaped(x, (*x.shape[:axis], key_heads, group, *x.shape[axis + 1 :]))


def _products(q: Expr, k: Expr) -> Expr:
    """The dot product of each query and key: (batch, heads, queries, keys)."""
    batch, queries, heads, _ = q.shape
    products = contract(_grouped(q, 2, k.shape[2]), k, "bihgd,bjhd->bhgij")
    return reshaped(products, (batch, heads, queries, k.shape[1]))


def _over_keys(weights: Expr, v: Expr) -> Expr:
    """For each query, the weighted sum of `v`: (batch, queries, heads, features)."""
    batch, heads, queries, _ = weights.shape
    sums = contract(_grouped(weights, 1, v.shape[2]), v, "bhgij,bjhd->bihgd")
    return reshaped(sums, (batch, queries, heads, v.shape[3]))


def _over_queries(weights: Expr, q: Expr, key_heads: Dim) -> Expr:
    """For each key, the weighted sum of `q`: (batch, keys, key heads, features)."""
    return contract(_grouped(weights, 1, key_heads), _grouped(q, 2, key_heads), "bhgij,bihgd->bjhd")


def _check(q: Expr, k: Expr, v: Expr, bias: Expr | None) -> None:
    floating(q, k, v, bias)
    found = f"query {q.type}, key {k.type} and value {v.type}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ShapeError(f"each of {found} must be (batch, sequence, heads, features)")
    if not same_shape(q.shape[::3], k.shape[::3]) or not same_shape(k.shape[:3], v.shape[:3]):
        raise ShapeError(f"{found} do not fit together as (batch, sequence, heads, features)")
    heads, key_heads = q.shape[2], k.shape[2]
    if key_heads == 0 or (isinstance(rest := heads % key_heads, int) and rest):
        raise ShapeError(f"{heads} query heads cannot share {key_heads} key heads equally")
    scores = (q.shape[0], heads, q.shape[1], k.shape[1])
    if bias is not None and not (
        bias.ndim == 4
        and all(n == 1 or provably_equal(n, m) for n, m in zip(bias.shape, scores, strict=True))
    ):
        raise ShapeError(f"the bias {bias.type} must broadcast to (batch, heads, q, k): {scores}")


def _unless_replaced(x: Expr, bias: Expr | None, floor: float | None) -> Expr:
    """`x`, which goes with the products, or 0 where the bias stands in their place."""
    return x if bias is None or floor is None else where(bias <= floor, 0, x)


def _scores(
    q: Expr, k: Expr, bias: Expr | None, scale: float, diagonal: Dim | None, floor: float | None
) -> Expr:
    scores = _unless_replaced(_products(q, k) * scale, bias, floor)
    if bias is not None:
        scores = scores + bias
    if diagonal is None:
        return scores
    return where(iota(k.shape[1]) <= along(iota(q.shape[1]), 0, 2) + diagonal, scores, -math.inf)


def _columns(stats: Expr) -> tuple[Expr, Expr]:
    shape = (*stats.shape[:3], 1)
    return slice_(stats, (0, 0, 0, 0), shape, [1] * 4), slice_(stats, (0, 0, 0, 1), shape, [1] * 4)


def _probabilities(scores: Expr, stats: Expr) -> Expr:
    peak, inverse = _columns(stats)
    return exp(scores - peak) * inverse


def _score_gradient(
    probabilities: Expr, dout: Expr, v: Expr, out: Expr, key: Expr | None, rate: float
) -> Expr:
    # Softmax's rule needs each row's sum of probability times gradient, which is `dout . out`.
    expected = relaid(reduce_sum(dout * out, 3, True), "bihd", "bhid")
    return probabilities * (dropped(_products(dout, v), key, rate) - expected)


@composite("nn.attention_forward")
def attention_forward(
    q: Operand,
    k: Operand,
    v: Operand,
    bias: Operand | None,
    key: Operand | None,
    scale: Real,
    diagonal: Diagonal,
    rate: Probability,
    floor: Floor = None,
) -> tuple[Expr, Expr]:
    """`(out, stats)`: attention with the scores `q . k * scale + bias`.

    Query `i` sees key `j` if `diagonal` is None or `j <= i + diagonal`. With a random `key`,
    probabilities are dropped at `rate`. `stats` is (batch, heads, queries, 2): each row's greatest
    score and the reciprocal of its sum of `exp(score - greatest)`, or zeros if it is wholly masked.
    A bias at or below `floor` is the whole score, so it hides even a key that is NaN.
    """
    _check(q, k, v, bias)
    scores = _scores(q, k, bias, scale, diagonal, floor)
    peak = reduce_max(never_empty(scores), 3, True)
    peak = where(equal(peak, -math.inf), 0, peak)
    powers = exp(scores - peak)
    total = reduce_sum(powers, 3, True)
    inverse = where(equal(total, 0), 0, 1 / total)
    return _over_keys(dropped(powers * inverse, key, rate), v), concat([peak, inverse], 3)


@composite("nn.attention_backward")
def attention_backward(
    dout: Operand,
    q: Operand,
    k: Operand,
    v: Operand,
    bias: Operand | None,
    key: Operand | None,
    out: Operand,
    stats: Operand,
    scale: Real,
    diagonal: Diagonal,
    rate: Probability,
    floor: Floor = None,
) -> tuple[Expr, Expr, Expr]:
    """`(dq, dk, dv)`, given the results of `nn.attention_forward` and the gradient of `out`."""
    _check(q, k, v, bias)
    probabilities = _probabilities(_scores(q, k, bias, scale, diagonal, floor), stats)
    dscores = _score_gradient(probabilities, dout, v, out, key, rate)
    dproducts = _unless_replaced(dscores * scale, bias, floor)
    return (
        _over_keys(dproducts, k),
        _over_queries(dproducts, q, k.shape[2]),
        _over_queries(dropped(probabilities, key, rate), dout, k.shape[2]),
    )


@attention_forward.gradient
def _attention_gradient(
    dy: Expr, y: Expr, q: Expr, k: Expr, v: Expr, bias: Expr | None, key: Expr | None, **attrs: Any
) -> Gradients:
    (out, stats), dout, dstats = y, field(dy, 0), field(dy, 1)
    dq, dk, dv = attention_backward(dout, q, k, v, bias, key, out, stats, **attrs)
    scale, diagonal, rate, floor = attrs.values()
    # The rest is dead code unless the bias is trained or this is a second derivative.
    scores = _scores(q, k, bias, scale, diagonal, floor)
    probabilities = _probabilities(scores, stats)
    dbias = _score_gradient(probabilities, dout, v, out, key, rate)
    if is_constant(unstretched(dstats), 0):
        return dq, dk, dv, dbias, None
    (peak, inverse), (dpeak, dinverse) = _columns(stats), _columns(dstats)
    hits = equal(scores, peak).astype(scores.dtype)
    ties = reduce_sum(hits, 3, True)
    dlog = dinverse * inverse
    extra = hits * ((dpeak + dlog) / where(equal(ties, 0), 1, ties)) - probabilities * dlog
    dproducts = _unless_replaced(extra * scale, bias, floor)
    dq, dk = dq + _over_keys(dproducts, k), dk + _over_queries(dproducts, q, k.shape[2])
    return dq, dk, dv, dbias + extra, None


def _attend(
    query: Expr,
    key: Expr,
    value: Expr,
    bias: Expr | None,
    scale: float | None,
    causal_mask: str | None,
    dropout: float,
    random_key: Expr | None = None,
) -> Expr:
    floating(query, key, value)
    q, k, v = map(widened, (query, key, value))
    floor = None
    if bias is not None:
        if bias.dtype == "bool":
            bias, floor = where(bias, const(0, q.dtype), -math.inf), -math.inf
        floating(bias)
        bias = reshaped(as_dtype_of(bias, q.dtype), (1,) * (4 - bias.ndim) + bias.shape)
    _check(q, k, v, bias)
    if scale is None:
        if isinstance(features := q.shape[3], int):
            scale = 1 / math.sqrt(max(features, 1))
        else:
            q, scale = q * (1 / sqrt(dim_value(features, q.dtype))), 1.0
    diagonal = {None: None, "TopLeft": 0, "BottomRight": k.shape[1] - q.shape[1]}[causal_mask]
    rate = 0.0 if random_key is None else dropout
    out, _ = attention_forward(q, k, v, bias, random_key, scale, diagonal, rate, floor)
    return as_dtype_of(out, query.dtype)


@composite("nn.attention")
def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    bias: Operand | None = None,
    scale: Annotated[Any, optional(real)] = None,
    causal_mask: Annotated[Any, optional(one_of("TopLeft", "BottomRight"))] = None,
    dropout: Probability = 0.0,
) -> Expr:
    """`softmax(query . key * scale + bias) @ value`, on (batch, sequence, heads, features).

    `scale` is by default `1 / sqrt(features)`. `bias` broadcasts to (batch, heads, queries, keys),
    and is added, or if bool says which keys are seen. `causal_mask` names the corner that its
    diagonal starts from. Neighbouring query heads share a key head if there are fewer of those.
    A query that sees no key gives zeros. `dropout` acts only in a trainer's `update`.
    """
    return _attend(query, key, value, bias, scale, causal_mask, dropout)


@mode_rule(attention)
def _attention_in(call: Call, mode: Mode) -> Expr | None:
    if call.attrs.dropout == 0:
        return None
    if mode.training:
        return _attend(**call.operands(), **call.attrs, random_key=mode.new_key())
    return attention(**call.operands(), **{**call.attrs, "dropout": 0.0})
