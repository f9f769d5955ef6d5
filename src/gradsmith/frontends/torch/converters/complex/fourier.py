"""Fourier transforms. PyTorch decomposes those of `torch.fft` into the first three here."""

from collections.abc import Sequence
from typing import Any

from gradsmith.frontends.formulas import span
from gradsmith.frontends.torch.converters import views
from gradsmith.frontends.torch.converters.complex.pairs import Complex, converts_complex
from gradsmith.frontends.torch.converters.registry import Site, as_tensor, op, refuse
from gradsmith.ir import Dim, Expr
from gradsmith.ir.dims import product
from gradsmith.ops.primitives.domains import check_domain
from gradsmith.ops.tensor.ordering import after
from gradsmith.ops.tensor.shapes import moved
from gradsmith.ops.tensor.slicing import padded

_LEAST_OVERLAP = 1e-11  # PyTorch's bound on the summed squares of the windows over a sample


def _scaled(y: Expr, size: Dim, normalization: int, inverse: bool) -> Expr:
    """PyTorch's three normalizations divide by 1, by the root of `size`, and by `size`."""
    exponent = inverse - normalization / 2
    return y * as_tensor(as_tensor(size, "float64") ** exponent, y.dtype) if exponent else y


def _along(pairs: Expr, axes: Sequence[int], inverse: bool) -> Expr:
    for axis in axes:
        pairs = op.fft(pairs, axis, inverse)
    return pairs


@converts_complex("_fft_c2c")
def transform(site: Site, x: Complex, axes: Sequence[int], norm: int, forward: bool) -> Expr:
    size = product(site.shape[axis] for axis in axes)
    return _scaled(_along(x.pairs, axes, not forward), size, norm, not forward)


@converts_complex("_fft_r2c")
def from_real(site: Site, x: Expr, axes: Sequence[int], norm: int, onesided: bool) -> Expr:
    if not onesided:
        return transform(site, Complex(op.stack([x, op.zeros_like(x)], -1)), axes, norm, True)
    size = product(x.shape[axis] for axis in axes)
    return _scaled(_along(op.rfft(x, axes[-1]), axes[:-1], False), size, norm, False)


@converts_complex("_fft_c2r")
def to_real(site: Site, x: Complex, axes: Sequence[int], norm: int, length: Dim) -> Expr:
    y = op.irfft(_along(x.pairs, axes[:-1], True), length, axes[-1])
    return _scaled(y, product(site.shape[axis] for axis in axes), norm, True)


def _window(window: Expr | None, length: Dim | None, size: Dim, dtype: str) -> Expr:
    """The window in the middle of a frame of `size`."""
    refuse(isinstance(window, Complex), "with a complex window")
    window = op.ones((length or size,), dtype) if window is None else as_tensor(window, dtype)
    spare = size - window.shape[0]
    return padded(window, [0], [spare // 2, spare - spare // 2])


@converts_complex("stft.default")
def short_time(site: Site, x: Expr, size: Dim, hop: Any, *rest: Any) -> Expr:
    length, window, normalized, onesided, _, aligned = rest
    refuse(isinstance(x, Complex), "of a complex signal")
    refuse(aligned, "with align_to_window")
    frames = op.windows(x, [-1], [size], [hop or size // 4], [1])
    frames = frames * _window(window, length, size, x.dtype)
    is_half = onesided is None or onesided
    y = from_real(site.giving(*frames.shape, 2), frames, [x.ndim], int(normalized), is_half)
    return moved(y, -2, -3)


@converts_complex("stft.center")
def centred(site: Site, x: Expr, size: Dim, hop: Any, *rest: Any) -> Expr:
    length, window, center, mode, *others = rest
    refuse(isinstance(x, Complex), "of a complex signal")
    if center:
        longer = site.giving(*x.shape[:-1], x.shape[-1] + size // 2 * 2)
        x = views.pad(longer, x, [size // 2] * 2, mode, 0)
    return short_time(site, x, size, hop, length, window, *others)


@converts_complex("istft")
def overlap_add(site: Site, x: Complex, size: Dim, hop: Any, *rest: Any) -> Expr:
    length, window, center, normalized, *_ = rest
    refuse(site.is_complex, "to a complex signal")
    window, hop = _window(window, length, size, site.dtype), hop or size // 4
    frames = _scaled(op.irfft(moved(x.pairs, -3, -2), size), size, 2 - normalized, True) * window
    total, start = size + hop * (frames.shape[-2] - 1), size // 2 if center else 0

    def overlapped(terms: Expr, missing: float) -> Expr:
        axis = terms.ndim - 2
        sums = span(op.fold(terms, [axis], [total], [hop], [1]), axis, start, total - start)
        return padded(sums, [axis], [0, site.shape[-1] - total + start], missing)

    weights = overlapped(op.broadcast_to(window * window, frames.shape[-2:]), 1)
    gaps = op.sum((weights < _LEAST_OVERLAP).astype("int64"))
    checked = after(weights, check_domain(gaps, "istft needs windows that cover every sample"))
    return overlapped(frames, 0) / checked
