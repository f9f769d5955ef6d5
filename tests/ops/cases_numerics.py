"""Rows for bits, running products, special functions, Fourier transforms and matrices."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from gradsmith import op
from tests.ops.table import Case, Operand, among, between, indices


def numbers(pairs):
    return pairs[..., 0] + 1j * pairs[..., 1]


def pairs(z):
    return np.stack([z.real, z.imag], -1)


def off_the_poles(text):
    def draw(rng, shape, size):
        return rng.integers(-12, 30, shape) + rng.uniform(0.3, 0.7, shape)

    return Operand(text, draw)


def rotations(text):
    """Well conditioned, but not without pivoting."""
    return Operand(text, lambda rng, shape, size: np.linalg.qr(rng.standard_normal(shape)).Q * 1.1)


def dominant(text):
    def draw(rng, shape, size):
        return rng.uniform(-1, 1, shape) / shape[-1] + 2 * np.eye(shape[-1])

    return Operand(text, draw)


def symmetric(a):
    return (a + a.swapaxes(-1, -2)) / 2


def multiplied(x, places, updates):
    x = x.copy()
    np.multiply.at(x, places[:, 0], updates)
    return x


CASES = [
    *(
        Case(getattr(op, name), [f"{dtype}[n]"] * 2, expect=getattr(np, name))
        for name, dtype in [
            ("bitwise_and", "i32"),
            ("bitwise_or", "u8"),
            ("bitwise_xor", "i64"),
            ("left_shift", "i8"),
            ("right_shift", "u8"),
            ("right_shift", "i32"),
        ]
    ),
    Case(op.bitwise_not, ["i8[n]"], expect=np.invert),
    Case(op.cumprod, [among("i32[n]", -1, 1)], expect=np.cumprod),
    Case(
        op.cumprod,
        ["f64[2, n]"],
        {"axis": 1, "exclusive": True},
        expect=lambda x: np.cumprod(np.insert(x, 0, 1, 1), 1)[:, :-1],
    ),
    Case(
        op.cumprod,
        [among("f32[n, m]", 0, -1.1, 0.9, 1, 1.2, -0.7)],
        {"axis": 0},
        expect=lambda x: np.cumprod(x, 0),
    ),
    Case(
        op.logcumsumexp,
        [between("f64[n, 3]", -900, 900)],
        {"axis": 0},
        expect=np.logaddexp.accumulate,
        wrt=(),
    ),
    Case(op.logcumsumexp, ["f32[3, n]"], expect=lambda x: np.logaddexp.accumulate(x, 1)),
    Case(
        op.scatter_nd,
        ["f32[m, 2]", indices("i64[n, 1]", "m"), among("f32[n, 2]", 0, -1.1, 0.9, 1.2)],
        {"reduction": "mul"},
        expect=multiplied,
    ),
    Case(op.atan2, ["f64[n, m]", "f64[m]"], expect=np.arctan2),
    Case(op.atan2, ["f32[n]", "f32[n]"], expect=np.arctan2),
    Case(op.lgamma, [off_the_poles("f32[n]")], expect=special.gammaln),
    Case(op.digamma, [off_the_poles("f64[n]")], expect=special.digamma),
    Case(
        op.polygamma,
        [between("f32[n]", 1, 9)],
        {"order": 2},
        expect=lambda x: special.polygamma(2, x),
    ),
    Case(
        op.fft,
        ["f64[4 * n, n, 2]"],
        {"axis": 0, "inverse": True},
        expect=lambda x: pairs(np.fft.ifft(numbers(x), axis=0)),
    ),
    Case(op.fft, ["f32[n, m, 2]"], expect=lambda x: pairs(np.fft.fft(numbers(x)))),
    Case(op.rfft, ["f32[n + 1]"], expect=lambda x: pairs(np.fft.rfft(x))),
    Case(
        op.irfft,
        ["f32[3, m, 2]"],
        {"length": "n + 1"},
        expect=lambda x, *, n: np.fft.irfft(numbers(x), n + 1),
    ),
    Case(
        op.stft,
        ["f32[2, n + 11]", "f32[12]"],
        {"hop_length": 5},
        expect=lambda x, w: pairs(np.fft.rfft(sliding_window_view(x, 12, 1)[:, ::5] * w)),
    ),
    Case(op.solve, [rotations("f64[3, 3]"), "f64[n, 3, m]"], expect=np.linalg.solve),
    Case(op.solve, [rotations("f32[n, m, m]"), "f32[n, m, 2]"], expect=np.linalg.solve),
    Case(
        op.solve_triangular,
        [dominant("f32[n, m, m]"), "f32[m, 2]"],
        expect=lambda a, b: np.linalg.solve(np.tril(a), b),
    ),
    Case(
        op.cholesky,
        [dominant("f32[n, m, m]")],
        call=lambda a: op.cholesky((a + op.permute_dims(a, (0, 2, 1))) / 2),
        expect=lambda a: np.linalg.cholesky(symmetric(a)),
    ),
    Case(op.det, [rotations("f32[n, m, m]")], expect=np.linalg.det),
    Case(op.slogdet, [rotations("f64[n, 4, 4]")], expect=np.linalg.slogdet),
    Case(
        op.nn.fake_quantize,
        ["f32[n, m]", among("f32[m]", 0.25, 0.125), among("f32[]", 1, -2)],
        {"quant_min": -4, "quant_max": 3},
        expect=lambda x, s, z: (np.clip(np.rint(x / s) + z, -4, 3) - z) * s,
        surrogate=lambda x, s, z: np.clip(x / s + z, -4.5, 3.5) * s,
        wrt=(0,),
    ),
]
