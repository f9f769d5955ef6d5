"""Convolution, pooling and resizing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gradsmith.frontends.formulas import convolved
from gradsmith.frontends.interpolation import Kernel, cubic, sampled, triangle
from gradsmith.frontends.torch.converters.registry import Site, as_tensor, converts, nn, op, refuse
from gradsmith.ir import Dim, Expr, Shape, const
from gradsmith.ir.dims import ceil_divide, dim_max, product
from gradsmith.ir.dtypes import is_float
from gradsmith.ops.nn.common import along, flat_positions, widened
from gradsmith.ops.nn.resize import resize2d
from gradsmith.ops.tensor.indexing import gather_along
from gradsmith.ops.tensor.shapes import moved, reshaped
from gradsmith.ops.tensor.slicing import padded


def _batched(x: Expr, rank: int) -> Expr:
    """`x`, which has `rank` spatial axes, with a batch axis if it came without."""
    return reshaped(x, (1, *x.shape)) if x.ndim == rank + 1 else x


def _each(values: Sequence[Any], rank: int) -> list[Any]:
    return list(values) * (rank // len(values))


def _with_bias(site: Site, y: Expr, bias: Expr | None) -> Expr:
    if bias is not None:
        y = y + op.reshape(bias, (-1, *[1] * (y.ndim - 2)))
    return reshaped(y, site.shape)


@converts("conv1d", "conv2d", "conv3d")
def convolve(
    site: Site, x: Expr, kernel: Expr, bias: Any, strides: Any, padding: Any, gaps: Any, groups: int
) -> Expr:
    rank = kernel.ndim - 2
    x, strides, gaps = _batched(x, rank), _each(strides, rank), _each(gaps, rank)
    if padding == "same":
        spans = [(taps - 1) * gap for taps, gap in zip(kernel.shape[2:], gaps, strict=True)]
        padding = [span // 2 for span in spans] + [span - span // 2 for span in spans]
    else:
        padding = _each([0] if padding == "valid" else padding, rank) * 2
    return _with_bias(site, convolved(x, kernel, strides, padding, gaps, groups), bias)


@converts("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def convolve_transposed(site: Site, x: Expr, kernel: Expr, bias: Any, *rest: Any) -> Expr:
    strides, padding, extra, groups, gaps = rest
    rank = kernel.ndim - 2
    transposed = getattr(nn, f"conv{rank}d_transpose")
    y = transposed(_batched(x, rank), kernel, strides, padding, extra, gaps, groups)
    return _with_bias(site, y, bias)


@converts("convolution")
def convolution(site: Site, x: Expr, kernel: Expr, bias: Any, *rest: Any) -> Expr:
    strides, padding, gaps, transposed, extra, groups = rest
    if transposed:
        return convolve_transposed(site, x, kernel, bias, strides, padding, extra, groups, gaps)
    return convolve(site, x, kernel, bias, strides, padding, gaps, groups)


def _windows(x: Expr, counts: Shape, *geometry: Any) -> Expr:
    """`counts` windows along the last axes of `x`, padded with zeros as far as they reach."""
    axes = range(x.ndim - len(counts), x.ndim)
    sizes, strides, before, gaps = (_each(each, len(counts)) for each in geometry)
    after = [
        (counts[n] - 1) * strides[n] + (sizes[n] - 1) * gaps[n] + 1 - before[n] - x.shape[axis]
        for n, axis in enumerate(axes)
    ]
    return op.windows(padded(x, axes, before + after), axes, sizes, strides, gaps)


def _places_in_bins(x: Expr, maxima: Expr, rank: int) -> Expr:
    """Where each bin of an adaptive pool has its maximum first, as an offset in its channel."""
    places: Expr = const(0, "int64")
    rows, lengths, counts = x.shape[:-rank], x.shape[-rank:], maxima.shape[-rank:]
    for axis, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        bins = along(op.iota(count), axis, 2 * rank)
        offsets = along(op.iota(ceil_divide(length, count) + 1), rank + axis, 2 * rank)
        last = (bins * length + (length - 1)) // count
        places = places * length + op.minimum(bins * length // count + offsets, last)
    values = gather_along(reshaped(x, (*rows, product(lengths))), places, len(rows))
    hits = op.equal(values, along(maxima, 0, values.ndim)) | op.not_equal(values, values)
    return op.min(op.where(hits, places, product(lengths)), range(-rank, 0))


def _register_pools(rank: int) -> None:
    def pooled(kind: str, site: Site, x: Expr, *args: Any) -> Expr:
        return reshaped(getattr(nn, f"{kind}_pool{rank}d")(_batched(x, rank), *args), site.shape)

    @converts(f"max_pool{rank}d")
    def largest(site: Site, x: Expr, size: Any, strides: Any, *rest: Any) -> Expr:
        return pooled("max", site, x, size, strides or size, *rest)

    @converts(f"max_pool{rank}d_with_indices")
    def largest_and_place(site: Site, x: Expr, size: Any, strides: Any, *rest: Any) -> list[Expr]:
        y, geometry = largest(site, x, size, strides, *rest), (size, strides or size, *rest[:2])
        never, axes = x.tensor_type.size, range(-rank, 0)
        values = _windows(x, site.shape[-rank:], *geometry)
        hits = op.equal(values, along(y, 0, values.ndim)) | op.not_equal(values, values)
        # Counted from the end, so that the zeros of the padding never come first.
        places = _windows(flat_positions(x.shape[-rank:]) - never, site.shape[-rank:], *geometry)
        return [y, op.min(op.where(hits, places, 0), axes) + never]

    @converts(f"avg_pool{rank}d")
    def mean(site: Site, x: Expr, size: Any, strides: Any, padding: Any, *rest: Any) -> Expr:
        ceil_mode, count_padding, *divisor = rest
        if any(divisor):
            values = _windows(widened(x), site.shape[-rank:], size, strides or size, padding, [1])
            return op.divide(op.sum(values, range(-rank, 0)), divisor[0])
        return pooled("avg", site, x, size, strides or size, padding, 1, ceil_mode, count_padding)

    @converts(f"adaptive_avg_pool{rank}d", f"_adaptive_avg_pool{rank}d")
    def binned_mean(site: Site, x: Expr, size: Any) -> Expr:
        return pooled("adaptive_avg", site, x, size)

    @converts(f"adaptive_max_pool{rank}d")
    def binned_largest(site: Site, x: Expr, size: Any) -> list[Expr | None]:
        y = pooled("adaptive_max", site, x, size)
        return [y, _places_in_bins(x, y, rank)]


_register_pools(1)
_register_pools(2)
_register_pools(3)


def _unpooled(rank: int, site: Site, x: Expr, places: Expr, *_: Any) -> Expr:
    """Where windows overlap, a place may come several times, and each gets the gradient."""
    rows, area = x.shape[:-rank], product(site.shape[-rank:])
    x, places = (op.reshape(each, (*rows, product(x.shape[-rank:]))) for each in (x, places))
    places, zeros = op.check_index(places, area), op.zeros((*rows, area), x.dtype)
    drift = op.where(op.isfinite(x), x - op.stop_gradient(x), 0)
    y = op.scatter_elements(zeros, places, op.stop_gradient(x), -1)
    return op.reshape(op.scatter_elements(y, places, drift, -1, "add"), site.shape)


converts("max_unpool2d")(partial(_unpooled, 2))
converts("max_unpool3d")(partial(_unpooled, 3))


@converts("grid_sampler_3d")
def sample_volume(site: Site, x: Expr, grid: Expr, mode: int, padding: int, corners: bool) -> Expr:
    ways = ("linear", "nearest")[mode], ("zeros", "border", "reflection")[padding]
    return sampled(widened(x), grid, *ways, corners)


def _effective_scale(site: Site, scale: float, old: Dim, new: Dim, ratios: Sequence[int]) -> float:
    """PyTorch ignores `scale` where the sizes have one of the `ratios`."""
    for ratio in ratios:
        if new == old * ratio:
            return ratio
        if not isinstance(old, int) and ratio < scale < ratio + 0.5:
            site.sizes.require(f"{new} > {old * ratio}", dim_max(new - old * ratio - 1, 1 - old))
    return scale


def _resized(site: Site, x: Expr, scales: Sequence[Any], method: str, mode: str) -> Expr:
    """`x` at the result's size. The scales come as one list, or as one argument an axis."""
    scales = scales[0] if isinstance(scales[0], list) else scales
    size, factors = site.shape[2:], None if None in scales else list(scales)
    if factors and mode != "align_corners":
        nearest_image = mode == "asymmetric" and x.ndim == 4
        ratios = [1] if method == "linear" else [1, 2] if nearest_image else []
        axes = zip(factors, x.shape[2:], size, strict=True)
        factors = [_effective_scale(site, scale, old, new, ratios) for scale, old, new in axes]
    if x.ndim == 3:
        x = op.reshape(x, (*x.shape[:2], 1, x.shape[2]))
        size, factors = (1, *size), factors and [1.0, *factors]
    y = resize2d(x, size, None, "NCHW", method, mode, "floor", scales=factors)
    return reshaped(y, site.shape)


def _nearest(mode: str) -> Callable[..., Expr]:
    return lambda site, x, size, *scales: _resized(site, x, scales, "nearest_neighbor", mode)


def _blending(method: str) -> Callable[..., Expr]:
    return lambda site, x, size, corners, *scales: _resized(
        site, x, scales, method, "align_corners" if corners else "half_pixel"
    )


converts("upsample_nearest1d", "upsample_nearest2d")(_nearest("asymmetric"))
converts("_upsample_nearest_exact1d", "_upsample_nearest_exact2d")(_nearest("tf_half_pixel_for_nn"))
converts("upsample_linear1d", "upsample_bilinear2d")(_blending("linear"))
converts("upsample_bicubic2d")(_blending("cubic"))


def _antialiased(
    kernel: Kernel, site: Site, x: Expr, size: Any, corners: bool, *scales: Any
) -> Expr:
    """A product along each axis with `kernel`, which is widened to cover the pixels skipped."""
    refuse(not is_float(x.dtype), "of integers")
    factors = scales[0] if isinstance(scales[0], list) else (*scales, None)[:2]
    x = widened(x)
    for axis, scale in zip((2, 3), factors, strict=True):
        old, new = x.shape[axis], site.shape[axis]
        if old == new:
            continue
        step = as_tensor(old - corners, "float64") / as_tensor(dim_max(new - corners, 1), "float64")
        if corners:
            step = op.where(as_tensor(new, "int64") > 1, step, 0)
        elif scale:
            step = as_tensor(1 / scale, "float64")
        source, target = (op.iota(n).astype("float64") + 0.5 for n in (old, new))
        weights = kernel((along(source, 0, 2) - target * step) / op.maximum(step, 1))
        total = op.sum(weights, 0)
        weights = as_tensor(weights / op.where(op.equal(total, 0), 1, total), x.dtype)
        x = moved(moved(x, axis, -1) @ weights, -1, axis)
    return x


converts("_upsample_bilinear2d_aa")(partial(_antialiased, triangle))
converts("_upsample_bicubic2d_aa")(partial(_antialiased, cubic(-0.5)))
