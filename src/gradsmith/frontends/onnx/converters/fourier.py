"""Fourier transforms."""

from typing import Any

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.frontends.formulas import span
from gradsmith.frontends.onnx.node import Node, converts
from gradsmith.ir import Dim, Expr
from gradsmith.ops import op
from gradsmith.ops.attributes import wrap_axis
from gradsmith.ops.tensor.shapes import moved
from gradsmith.ops.tensor.slicing import padded


def _transformed(x: Expr, length: Dim, inverse: bool, onesided: bool) -> Any:
    """The transform of `x`, which is (..., samples, 1 or 2), cut or padded to `length`.

    The inverse takes one side of a real signal's spectrum.
    """
    if x.shape[-1] not in (1, 2):
        raise InvalidValueError(f"the last axis of {x.type} must hold 1 or 2 parts of a number")
    pairs = padded(x.astype("float64"), [x.ndim - 1], [0, 2 - x.shape[-1]])
    if inverse:
        return op.expand_dims(op.irfft(pairs, length), -1).astype(x.dtype)
    y = op.fft(padded(pairs, [x.ndim - 2], [0, length - x.shape[-2]]))
    return span(y, -2, 0, length // 2 + 1 if onesided else length).astype(x.dtype)


@converts("DFT")
def dft(node: Node, x: Expr, length: Expr | None = None, axis_operand: Expr | None = None) -> Any:
    given = node.get("axis", -2) if axis_operand is None else node.constant(axis_operand, "an axis")
    axis = wrap_axis(given, x.ndim)
    if axis == x.ndim - 1:
        raise InvalidValueError("the last axis holds the parts of a number, not a signal")
    inverse, onesided = bool(node["inverse"]), bool(node["onesided"])
    if inverse and not onesided:  # ONNX's cases for this expect the very rounding of one FFT
        raise UnsupportedError("with a complex result of the inverse transform")
    usual = 2 * (x.shape[axis] - 1) if inverse else x.shape[axis]
    (count,) = [usual] if length is None else node.dims(length, "a length")
    return moved(_transformed(moved(x, axis, -2), count, inverse, onesided), -2, axis)


@converts("STFT")
def stft(
    node: Node, x: Expr, step: Expr, window: Expr | None = None, length: Expr | None = None
) -> Any:
    usual = x.shape[1] if window is None else window.shape[0]
    (count,) = [usual] if length is None else node.dims(length, "a frame length")
    stride = int(node.constant(step, "a frame step").item())
    frames = op.windows(x, [1], [count], [stride], [1])
    frames = frames if window is None else frames * node.sizes.fit(window, [count])
    return _transformed(moved(frames, -1, -2), count, False, bool(node["onesided"]))
