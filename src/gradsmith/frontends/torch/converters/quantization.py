"""The fake quantization of `torch.ao`, with the observer that its default recipe fuses into it."""

from typing import Any

from gradsmith.frontends.torch.converters.registry import Site, as_tensor, converts, nn, op, refuse
from gradsmith.ir import Expr, const
from gradsmith.ir.dtypes import compute_dtype, is_float
from gradsmith.ops.nn.common import along
from gradsmith.ops.tensor.shapes import reshaped

_SMALLEST_SCALE = 6.1e-5  # the observer keeps a scale from becoming a denormal float16


def _spread(value: Any, x: Expr, axis: int | None) -> Expr:
    """A scale or a zero point, for the whole of `x` or for each channel on `axis`."""
    value = as_tensor(value, compute_dtype(x.dtype))
    return reshaped(value, ()) if axis is None else along(value, axis % x.ndim, x.ndim)


@converts("fake_quantize_per_channel_affine")
def per_channel(site: Site, x: Expr, scale: Any, zero: Any, axis: int | None, *ends: int) -> Expr:
    refuse(axis is not None and is_float(zero.dtype), "with zero points that are floats")
    scale, zero = (op.stop_gradient(_spread(each, x, axis)) for each in (scale, zero))
    return nn.fake_quantize(site.widened(x), scale, zero, *ends)


@converts("fake_quantize_per_tensor_affine")
def per_tensor(site: Site, x: Expr, scale: Any, zero: Any, *ends: int) -> Expr:
    return per_channel(site, x, scale, zero, None, *ends)


@converts("_fake_quantize_learnable_per_channel_affine")
def learned_per_channel(site: Site, x: Expr, scale: Expr, zero: Expr, *rest: Any) -> Expr:
    """The gradients of the scale and the zero point are multiplied by `factor`."""
    axis, low, high, factor = rest

    def moving_with(value: Expr, source: Expr) -> Expr:
        moved = op.stop_gradient(value) + (source - op.stop_gradient(source)) * factor
        return _spread(moved, x, axis)

    grid = moving_with(scale, scale), moving_with(op.clip(op.round(zero), low, high), zero)
    return nn.fake_quantize(site.widened(x), *grid, low, high)


@converts("_fake_quantize_learnable_per_tensor_affine")
def learned_per_tensor(site: Site, x: Expr, scale: Expr, zero: Expr, *rest: Any) -> Expr:
    return learned_per_channel(site, x, scale, zero, None, *rest)


def _grid(least: Expr, most: Expr, low: int, high: int, symmetric: bool) -> tuple[Expr, Expr]:
    """The scale and the zero point that map a range, stretched to hold 0, onto `low` to `high`."""
    least, most = op.minimum(least, 0).astype("float64"), op.maximum(most, 0).astype("float64")
    is_centred = (least < 0) & (most > 0) & const(symmetric)
    reach = op.maximum(least / -((high - low) // 2 + 1), most / ((high - low) // 2))
    scale = op.where(is_centred, reach, (most - least) / (high - low))
    scale = op.where(op.isinf(1 / scale.astype("float32")), 0.1, scale)
    zero = op.where(is_centred, (low + high) / 2, low - least / scale)
    return op.maximum(scale, _SMALLEST_SCALE), op.round(op.clip(zero, low, high))


@converts("fused_moving_avg_obs_fake_quant")
def observed(site: Site, x: Expr, observes: Expr, quantizes: Expr, *rest: Any) -> Expr:
    """Follow the range of `x` by a moving average, and quantize to it."""
    least, most, scale, zero, rate, low, high, axis, by_channel, symmetric = rest
    axis = axis % x.ndim if by_channel else None
    refuse(
        axis is not None and least.shape != (x.shape[axis],),
        "before the observer has its shape: run the model once first",
    )
    observes, quantizes = (op.not_equal(reshaped(on, ()), 0) for on in (observes, quantizes))
    others, ends = [each for each in range(x.ndim) if each != axis], []
    for old, extreme in ((least, op.min), (most, op.max)):
        seen = as_tensor(reshaped(extreme(op.stop_gradient(x), others), old.shape), old.dtype)
        moved = op.where(op.isinf(old), seen, old + (seen - old) * rate)
        ends.append(op.where(observes, moved, old))
    fitted = _grid(ends[0], ends[1], low, high, symmetric)
    scale, zero = (
        op.where(quantizes, reshaped(as_tensor(new, old.dtype), old.shape), old)
        for new, old in zip(fitted, (scale, zero), strict=True)
    )
    for position, value in enumerate([*ends, scale, zero], 3):
        site.write(position, value)
    return op.where(quantizes, per_channel(site, x, scale, zero, axis, low, high), site.widened(x))
