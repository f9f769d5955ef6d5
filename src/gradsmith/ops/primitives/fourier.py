"""The discrete Fourier transform of rows of (real, imaginary) pairs."""

import math

import numpy as np

from gradsmith.errors import ShapeError
from gradsmith.ir import Array, Dim, Expr, TensorType
from gradsmith.loops.scalars import apply, index_value, number, select
from gradsmith.loops.writer import Elements, LoopWriter
from gradsmith.ops.attributes import Flag, Operand
from gradsmith.ops.primitive import Gradients, Primitive, common_dtype
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.functions import cos, sin
from gradsmith.ops.primitives.views import iota
from gradsmith.ops.serial import Serial, bits_of
from gradsmith.ops.tensor.shapes import stack

_CYCLES = 60  # for each element, over the passes of a row of middling length


def roots_of_unity(size: Dim, dtype: str) -> Expr:
    angles = iota(size).astype("float64") * (2 * math.pi) / size
    return as_dtype_of(stack([cos(angles), sin(angles)], -1), dtype)


def _radix(code: LoopWriter, size: Dim) -> Dim:
    """4 if that divides `size`, and otherwise its least prime factor."""
    radix = code.counter("radix", 0)
    code.set(radix, select(index_value(size % 4).eq(0), 4, radix))
    with (
        code.when(radix.eq(0)),
        code.loop("trial", size + 1, 2) as trial,
        code.when(radix.eq(0)),
    ):
        code.set(radix, select(index_value(size % trial).eq(0), index_value(trial), radix))
    return code.index("factor", radix)


class Fourier(Serial):
    """The transform of `x`, or its adjoint, unscaled. `roots` are the `roots_of_unity`."""

    core_ranks = (2, 2)
    in_step = True
    x: Operand
    roots: Operand
    adjoint: Flag = False

    def infer(self) -> TensorType:
        if self.x.shape[-2:] != self.roots.shape or self.x.shape[-1] != 2:
            raise ShapeError(f"the last axis of {self.x.type} must hold (real, imaginary) pairs")
        return TensorType(self.x.shape, common_dtype(self.args, ("float32", "float64")))

    def reference(self, x: Array, roots: Array) -> Array:
        if not x.size:
            return x
        z = np.ascontiguousarray(x, np.float64).view(np.complex128)[..., 0]
        y = np.fft.ifft(z, norm="forward") if self.adjoint else np.fft.fft(z)
        return np.stack([y.real, y.imag], -1)

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return fourier(dy, self.roots, not self.adjoint), None

    def cycles(self) -> Dim:
        return _CYCLES * self.x.shape[-2]

    def write(self, code: LoopWriter, out: Elements, x: Elements, roots: Elements) -> None:
        """Stockham's mixed-radix FFT, as in Van Loan, 1992. The length is factored as it runs, and
        a row costs its length times the sum of those factors."""
        size = x.shape[0]
        data = code.array("data", x.dtype, (2, size, 2))
        with code.loop("i", size) as i:
            for part in (0, 1):
                code.set(data(0, i, part), x(i, part))
        left, side = code.counter("left", size), code.counter("side", 0)
        with code.loop("level", bits_of(size)), code.when(left > 1):
            # Element k * count + j is frequency k of the samples j, j + count, j + 2 count, ...
            count, old = code.index("count", left), code.index("old", side)
            radix = _radix(code, count)
            fewer = code.index("fewer", index_value(count // radix))
            with code.loop("high", radix) as high, code.loop("low", size // count) as low:
                target = (high * (size // count) + low) * fewer
                with code.loop("j", fewer) as j:
                    source = low * count + j
                    real = code.variable("real", data(old, source, 0))
                    imag = code.variable("imag", data(old, source, 1))
                    turn = code.counter("turn", 0)
                    with code.loop("r", radix, 1) as r:
                        code.set(turn, turn + index_value(target))
                        zero, whole = number(0, "int64"), index_value(size)
                        code.set(turn, turn - select(turn < whole, zero, whole))
                        at = code.index("at", turn)
                        c, s = roots(at, 0), roots(at, 1) if self.adjoint else -roots(at, 1)
                        a, b = (data(old, source + r * fewer, part) for part in (0, 1))
                        code.set(real, apply("fma", a, c, apply("fma", b, -s, real)))
                        code.set(imag, apply("fma", a, s, apply("fma", b, c, imag)))
                    for part, total in enumerate((real, imag)):
                        code.set(data(1 - old, target + j, part), total)
            code.set(left, index_value(fewer))
            code.set(side, 1 - side)
        last = code.index("last", side)
        with code.loop("k", size) as k:
            for part in (0, 1):
                code.set(out(k, part), data(last, k, part))


fourier = Primitive("internal.fourier", Fourier)
