"""Fourier transforms. A complex number is a (real, imaginary) pair on a last axis of size 2."""

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Expr
from gradsmith.ir.dtypes import FLOATS
from gradsmith.ops.attributes import Axis, Flag, Int, Operand, Size
from gradsmith.ops.composite import composite
from gradsmith.ops.primitive import common_dtype
from gradsmith.ops.primitives.arithmetic import where
from gradsmith.ops.primitives.fourier import fourier, roots_of_unity
from gradsmith.ops.primitives.slices import windows
from gradsmith.ops.tensor.shapes import expand_dims, moved, positions, required, squeeze
from gradsmith.ops.tensor.slicing import Span, cut, padded


@composite(widen=True)
def fft(x: Operand, axis: Axis = -2, inverse: Flag = False) -> Expr:
    """The Fourier transform along `axis` of the (real, imaginary) pairs on the last axis. The
    `inverse` divides by the length. Any length works, and those with small factors are fast."""
    dtype, size = common_dtype([x], FLOATS), x.shape[axis]
    if x.shape[-1] != 2 or axis == x.ndim - 1:
        raise ShapeError(f"{x.type} needs (real, imaginary) pairs on a last axis after axis {axis}")
    x = required(x, size - 1, "cannot transform an empty axis")
    y = moved(fourier(moved(x, axis, -2), roots_of_unity(size, dtype), inverse), -2, axis)
    return y / size if inverse else y


@composite(widen=True)
def rfft(x: Operand, axis: Axis = -1) -> Expr:
    """The first `length // 2 + 1` frequencies of the `fft` of the real `x`."""
    pairs = padded(expand_dims(x, -1), [x.ndim], [0, 1])
    return cut(fft(pairs, axis), {axis: Span(0, x.shape[axis] // 2 + 1)})


@composite(widen=True)
def irfft(x: Operand, length: Size, axis: Axis = -2) -> Expr:
    """The real signal of `length` whose `rfft` is `x`, which is cut or padded to fit."""
    whole = padded(x, [axis], [0, length - x.shape[axis]])
    # A frequency that has a mirror image counts for both.
    frequency = positions(whole.shape, axis)
    weighted = where((frequency > 0) & (frequency * 2 < length), whole * 2, whole)
    pairs = fft(where(frequency * 2 <= length, weighted, 0), axis, inverse=True)
    return squeeze(cut(pairs, {x.ndim - 1: Span(0, 1)}), -1)


@composite(widen=True)
def stft(x: Operand, window: Operand, hop_length: Int) -> Expr:
    """The `rfft` of each frame of the last axis times `window`: (..., frames, frequencies, 2)."""
    if window.ndim != 1 or not x.ndim:
        raise ShapeError(f"cannot slide the window {window.type} along {x.type}")
    if hop_length < 1:
        raise InvalidValueError(f"hop_length must be at least 1, not {hop_length}")
    return rfft(windows(x, [-1], window.shape, [hop_length], [1]) * window)
