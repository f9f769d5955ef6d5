"""Reading and writing at indices that are data."""

from collections.abc import Callable, Sequence
from typing import Any

from gradsmith.frontends.formulas import span, with_axis
from gradsmith.frontends.torch.converters.elementwise import promoted
from gradsmith.frontends.torch.converters.registry import (
    Site,
    as_tensor,
    converts,
    nn,
    op,
    refuse,
    stretched,
)
from gradsmith.frontends.torch.converters.selection import is_mask, put_by_mask, without_masks
from gradsmith.ir import Expr
from gradsmith.ir.dtypes import compute_dtype, is_float, limits
from gradsmith.ir.types import broadcast_shapes
from gradsmith.ops.primitives.views import inverse
from gradsmith.ops.tensor.shapes import moved, permuted, reshaped

_COMBINERS = {
    "update": "update", "sum": "add", "add": "add", "prod": "mul", "multiply": "mul",
    "mean": "mean", "amax": "max", "amin": "min",
}  # fmt: skip


def _from_start(indices: Expr, x: Expr, axis: int) -> Expr:
    """`indices`, for the ops in which a negative one is an error."""
    return op.check_index(indices, x.shape[axis])


@converts("embedding")
def embedding(
    site: Site, table: Expr, indices: Expr, padding: int, by_frequency: bool, sparse: bool
) -> Expr:
    refuse(by_frequency, "with scale_grad_by_freq")
    return nn.embedding(table, indices, None if padding == -1 else padding, sparse)


@converts("isin.Tensor_Tensor")
def is_in(site: Site, x: Expr, choices: Expr, *, assume_unique: bool, invert: bool) -> Expr:
    dtype = promoted(x, choices)
    pairs = op.expand_dims(as_tensor(x, dtype), -1), op.flatten(as_tensor(choices, dtype))
    return op.all(op.not_equal(*pairs), -1) if invert else op.any(op.equal(*pairs), -1)


@converts("index_select")
def index_select(site: Site, x: Expr, axis: int, indices: Expr) -> Expr:
    x = with_axis(x)
    return reshaped(op.take(x, _from_start(indices, x, axis), axis), site.shape)


@converts("gather")
def gather(site: Site, x: Expr, axis: int, indices: Expr, **_: Any) -> Expr:
    if indices.tensor_type.size == 0:  # it may then have any rank
        return site.filled(0)
    x, indices = with_axis(x), with_axis(indices)
    return reshaped(op.gather_elements(x, _from_start(indices, x, axis), axis), site.shape)


def _reduced_into(
    x: Expr, updates: Expr, put: Callable[[Expr, Expr, str], Expr], reduce: str, include_self: bool
) -> Expr:
    """`put(x, updates, reduction)`, for one of PyTorch's reductions."""
    reduction = _COMBINERS[reduce]
    counts = put(op.zeros(x.shape, "int64"), op.ones(updates.shape, "int64"), "add")
    if not include_self:
        low, high = limits(x.dtype)
        neutral = {"mul": 1, "max": low, "min": high}.get(reduction, 0)
        x = op.where(counts > 0, as_tensor(neutral, x.dtype), x)
    if reduction != "mean":
        return put(x, updates, reduction)
    dtype = compute_dtype(x.dtype) if is_float(x.dtype) else "int64"
    total = put(as_tensor(x, dtype), as_tensor(updates, dtype), "add")
    counts = as_tensor(op.maximum(counts + int(include_self), 1), dtype)
    return total / counts if is_float(dtype) else total // counts


@converts("scatter", "scatter_reduce")
def scatter(
    site: Site,
    x: Expr,
    axis: int,
    indices: Expr,
    values: Any,
    reduce: str = "update",
    include_self: bool = True,
) -> Expr:
    if indices.tensor_type.size == 0:
        return x
    x, indices, values = with_axis(x), with_axis(indices), as_tensor(values, x.dtype)
    for each in range(values.ndim):  # the source may be larger than the indices
        values = span(values, each, 0, indices.shape[each])
    places = _from_start(indices, x, axis)

    def put(base: Expr, updates: Expr, reduction: str) -> Expr:
        return op.scatter_elements(base, places, updates, axis, reduction)

    result = _reduced_into(x, stretched(values, indices.shape), put, reduce, include_self)
    return reshaped(result, site.shape)


@converts("scatter_add")
def scatter_add(site: Site, x: Expr, axis: int, indices: Expr, values: Expr) -> Expr:
    return scatter(site, x, axis, indices, values, "add")


@converts("index_reduce")
def index_reduce(
    site: Site, x: Expr, axis: int, indices: Expr, values: Expr, reduce: str, *, include_self: bool
) -> Expr:
    x, values = (moved(with_axis(each), axis, 0) for each in (x, values))
    places = reshaped(_from_start(indices, x, 0), (indices.tensor_type.size, 1))

    def put(base: Expr, updates: Expr, reduction: str) -> Expr:
        return op.scatter_nd(base, places, updates, reduction)

    updates = reshaped(values, (places.shape[0], *x.shape[1:]))
    return reshaped(
        moved(_reduced_into(x, updates, put, reduce, include_self), 0, axis), site.shape
    )


class _Selection:
    """NumPy's `x[indices]`, where None stands for a whole axis."""

    def __init__(self, x: Expr, indices: Sequence[Expr | None]) -> None:
        axes = [axis for axis, each in enumerate(indices) if each is not None]
        self.indices = [each for each in indices if each is not None]
        self.order = [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]
        # The indices' axes come first, unless the indexed axes are neighbours: then in their place.
        rank = len(broadcast_shapes(*(each.shape for each in self.indices)))
        before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        rest = range(rank + before, rank + x.ndim - len(axes))
        self.result_order = [*range(rank, rank + before), *range(rank), *rest]


@converts("index.Tensor", "_unsafe_index")
def index(site: Site, x: Expr, indices: Sequence[Expr | None]) -> Expr:
    x, indices = without_masks(site, x, indices)
    chosen = _Selection(x, indices)
    return permuted(op.index_tensor(permuted(x, chosen.order), chosen.indices), chosen.result_order)


@converts("index_put", "_unsafe_index_put")
def index_put(
    site: Site, x: Expr, indices: Sequence[Expr | None], values: Expr, accumulate: bool
) -> Expr:
    values, (*skipped, last) = as_tensor(values, x.dtype), indices
    if all(each is None for each in skipped) and last is not None and is_mask(last):
        return put_by_mask(x, len(skipped), last, values, accumulate)
    x, indices = without_masks(site, x, indices)
    chosen = _Selection(x, indices)
    rank = len(chosen.result_order)
    values = reshaped(values, ((1,) * rank + values.shape)[-rank:] if rank else ())
    updates = permuted(values, inverse(chosen.result_order))
    result = op.index_put(permuted(x, chosen.order), chosen.indices, updates, accumulate)
    return reshaped(permuted(result, inverse(chosen.order)), site.shape)
