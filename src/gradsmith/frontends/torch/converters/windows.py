"""Convolution, pooling and resizing."""

from collections.abc import Callable, Sequence
from typing import Any

from gradsmith.frontends.formulas import convolved
from gradsmith.frontends.torch.converters.registry import (
    Site,
    converts,
    nn,
    op,
    refuse,
)
from gradsmith.ir import Dim, Expr
from gradsmith.ir.dims import dim_max
from gradsmith.ops.nn.resize import resize2d
from gradsmith.ops.tensor.shapes import reshaped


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


@converts("conv_transpose1d", "conv_transpose2d")
def convolve_transposed(site: Site, x: Expr, kernel: Expr, bias: Any, *rest: Any) -> Expr:
    strides, padding, extra, groups, gaps = rest
    rank = kernel.ndim - 2
    refuse(rank > 2, "transposed, in 3 dimensions")
    transposed = getattr(nn, f"conv{rank}d_transpose")
    y = transposed(_batched(x, rank), kernel, strides, padding, extra, gaps, groups)
    return _with_bias(site, y, bias)


@converts("convolution")
def convolution(site: Site, x: Expr, kernel: Expr, bias: Any, *rest: Any) -> Expr:
    strides, padding, gaps, transposed, extra, groups = rest
    if transposed:
        return convolve_transposed(site, x, kernel, bias, strides, padding, extra, groups, gaps)
    return convolve(site, x, kernel, bias, strides, padding, gaps, groups)


def _register_pools(rank: int) -> None:
    def pooled(kind: str, site: Site, x: Expr, *args: Any) -> Expr:
        return reshaped(getattr(nn, f"{kind}_pool{rank}d")(_batched(x, rank), *args), site.shape)

    @converts(f"max_pool{rank}d")
    def largest(site: Site, x: Expr, size: Any, strides: Any, *rest: Any) -> Expr:
        return pooled("max", site, x, size, strides or size, *rest)

    @converts(f"max_pool{rank}d_with_indices")
    def largest_and_place(site: Site, x: Expr, *rest: Any) -> list[Expr | None]:
        return [largest(site, x, *rest), None]

    @converts(f"avg_pool{rank}d")
    def mean(site: Site, x: Expr, size: Any, strides: Any, padding: Any, *rest: Any) -> Expr:
        ceil_mode, count_padding, *divisor = rest
        refuse(any(divisor), "with divisor_override")
        return pooled("avg", site, x, size, strides or size, padding, 1, ceil_mode, count_padding)

    @converts(f"adaptive_avg_pool{rank}d", f"_adaptive_avg_pool{rank}d")
    def binned_mean(site: Site, x: Expr, size: Any) -> Expr:
        return pooled("adaptive_avg", site, x, size)

    @converts(f"adaptive_max_pool{rank}d")
    def binned_largest(site: Site, x: Expr, size: Any) -> list[Expr | None]:
        return [pooled("adaptive_max", site, x, size), None]


_register_pools(1)
_register_pools(2)


@converts("avg_pool3d")
def mean_of_boxes(site: Site, x: Expr, size: Any, strides: Any, padding: Any, *rest: Any) -> Expr:
    """Local response normalization is made of this."""
    ceil_mode, _, divisor = rest
    refuse(any(padding) or ceil_mode or divisor, "with padding, ceil_mode or divisor_override")
    axes = (-3, -2, -1)
    return op.mean(op.windows(x, axes, _each(size, 3), _each(strides or size, 3), [1] * 3), axes)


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
