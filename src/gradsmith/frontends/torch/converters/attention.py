"""Scaled dot-product attention, kept as one op."""

from typing import Any

from gradsmith.frontends.torch.converters.registry import (
    Site,
    aligned,
    as_tensor,
    converts,
    nn,
    op,
    stretched,
)
from gradsmith.ir import Call, Constant, Expr
from gradsmith.ir.dims import product
from gradsmith.ops.tensor.shapes import reshaped


def _is_causal(mask: Expr) -> bool:
    """Whether `mask` is `key position <= query position`, as Hugging Face spells it in a trace.

    The kernel can skip the hidden tiles of a causal mask that it knows to be one.
    """
    shape = mask.shape
    while isinstance(mask, Call) and mask.op is op.broadcast_to:
        mask = mask.args[0]
    if not isinstance(mask, Call) or mask.op is not op.less_equal or mask.shape[-2:] != shape[-2:]:
        return False
    return _counts_along(mask.args[0], -1) and _counts_along(mask.args[1], -2)


def _counts_along(x: Expr, axis: int) -> bool:
    if x.ndim < -axis or x.shape[axis] == 1 or x.tensor_type.size != x.shape[axis]:
        return False
    while isinstance(x, Call) and (x.op is op.reshape or (x.op is op.add and _is_zero(x.args[1]))):
        x = x.args[0]
    return isinstance(x, Call) and x.op is op.iota


def _is_zero(x: Expr) -> bool:
    return isinstance(x, Constant) and x.ndim == 0 and not x.data.any()


@converts("scaled_dot_product_attention")
def attention(
    site: Site,
    query: Expr,
    key: Expr,
    value: Expr,
    mask: Expr | None,
    rate: float,
    causal: bool,
    *,
    scale: Any,
    enable_gqa: bool,
) -> Expr:
    if not isinstance(scale, int | float | None):
        query, scale = query * as_tensor(scale, query.dtype), 1.0
    batch = site.shape[:-3]

    def in_four_axes(x: Expr) -> Expr:
        inner = (1, 1, 1, *x.shape)[-3:]
        return reshaped(stretched(x, (*batch, *inner)), (product(batch), *inner))

    if mask is not None and _is_causal(mask):
        mask, causal = None, True
    if mask is not None:
        mask = aligned(mask, (*site.shape[:-1], key.shape[-2]))
        mask = in_four_axes(mask) if len(batch) > 1 else mask
        mask = mask if mask.dtype == "bool" else as_tensor(mask, query.dtype)
    query = stretched(query, (*site.shape[:-1], query.shape[-1]))
    q, k, v = (op.permute_dims(in_four_axes(x), (0, 2, 1, 3)) for x in (query, key, value))
    corner = "TopLeft" if causal else None
    mixed = nn.attention(q, k, v, mask, scale, corner, rate if site.training else 0.0)
    return reshaped(op.permute_dims(mixed, (0, 2, 1, 3)), site.shape)
