"""ONNX's Attention as `nn.attention`, with its caches, masks and windows."""

import math
from typing import Any

from onnx import TensorProto

from gradsmith.frontends.onnx.converters.axes import joined
from gradsmith.frontends.onnx.node import Node, UseFunctionBody, converts
from gradsmith.ir import Expr, Shape, const
from gradsmith.ir.dims import provably_equal
from gradsmith.ir.types import replaced
from gradsmith.ops import op
from gradsmith.ops.nn.common import along
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.tensor.shapes import positions
from gradsmith.ops.tensor.slicing import padded

_SWAP = (0, 2, 1, 3)  # between ONNX's (batch, heads, sequence, features) and ours


def _in_heads(x: Expr, heads: int | None) -> Any:
    """`x` as (batch, sequence, heads, features)."""
    if x.ndim == 4:
        return op.permute_dims(x, _SWAP)
    return op.reshape(x, (*x.shape[:2], heads, x.shape[2] // (heads or 0)))


def _mask_for(node: Node, mask: Expr, scores: Shape, dtype: str) -> Expr:
    """`mask` as a bias of the scores. One that is too short hides the last keys."""
    if mask.dtype == "bool":
        mask = op.where(mask, const(0, dtype), -math.inf)
    if isinstance(mask.shape[-1], int) or provably_equal(mask.shape[-1], scores[-1]):
        missing = scores[-1] - mask.shape[-1]
        node.sizes.assume(missing, "the mask is longer than the {} keys", scores[-1:])
        mask = padded(mask, [mask.ndim - 1], [0, missing], -math.inf)
    sizes = zip(mask.shape, scores[4 - mask.ndim :], strict=True)
    return as_dtype_of(node.sizes.fit(mask, [1 if have == 1 else n for have, n in sizes]), dtype)


@converts("Attention")
def attention(
    node: Node,
    query: Expr,
    key: Expr,
    value: Expr,
    mask: Expr | None = None,
    past_key: Expr | None = None,
    past_value: Expr | None = None,
    lengths: Expr | None = None,
) -> Any:
    # These need the matrix of scores, which our op never holds.
    if node["softcap"] or node.wants(3) or node.get("softmax_precision") == TensorProto.DOUBLE:
        raise UseFunctionBody
    if value.dtype != query.dtype:
        raise UseFunctionBody
    q = _in_heads(query, node.get("q_num_heads"))
    k, v = (_in_heads(each, node.get("kv_num_heads")) for each in (key, value))
    batch, queries, heads, features = q.shape
    offset: Any = 0  # how many keys come before the first query
    if past_key is not None and past_value is not None:
        offset = past_key.shape[2]
        k = joined(node.sizes, [op.permute_dims(past_key, _SWAP), k], 1)
        v = joined(node.sizes, [op.permute_dims(past_value, _SWAP), v], 1)
    k = node.sizes.fit(k, (batch, *k.shape[1:3], features))
    v = node.sizes.fit(v, replaced(k.shape, 3, v.shape[3]))
    scores = (batch, heads, queries, k.shape[1])
    bias = None if mask is None else _mask_for(node, mask, scores, q.dtype)

    keys, conditions, corner = positions(scores, 3), [], None
    if lengths is not None:
        ends = along(node.sizes.fit(lengths, [batch]), 0, 4)
        conditions.append(keys < ends)
        offset = ends - queries if past_key is None else offset
    own = positions(scores, 2) + offset
    if node["is_causal"]:
        corners = {scores[3] - queries: "BottomRight", 0: "TopLeft"}
        if (corner := corners.get(offset)) is None:
            conditions.append(keys <= own)
    if (left := node.get("left_window_size", -1)) >= 0:
        conditions.append(own - keys <= left)
    if (right := node.get("right_window_size", -1)) >= 0:
        conditions.append(keys - own <= right)
    for seen in conditions:
        bias = op.where(seen, const(0, q.dtype) if bias is None else bias, -math.inf)

    y = op.nn.attention(q, k, v, bias, node.get("scale"), corner)
    merged = (batch, queries, heads * v.shape[3])
    y = op.permute_dims(y, _SWAP) if query.ndim == 4 else op.reshape(y, merged)
    return y, op.permute_dims(k, _SWAP), op.permute_dims(v, _SWAP)
