"""Fit the polynomials of `gradsmith.codegen.math` and print its `coefficients.py`.

    python scripts/fit_polynomials.py > src/gradsmith/codegen/math/coefficients.py

Each is the minimax polynomial on a grid, by Remez exchange in 60 digits. Its weight turns the
error of the polynomial into the relative error of the function that it is a part of.
"""

import itertools
import sys
import textwrap
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from mpmath import mp, mpf

mp.dps = 60
GRID = 600


class Fit(NamedTuple):
    name: str
    meaning: str
    low: float
    high: float
    function: Callable[[mpf], mpf]
    weight: Callable[[mpf], mpf]
    degrees: dict[str, int]


def log_series(z: mpf) -> mpf:
    return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z


def erf_tail_argument(t: mpf) -> mpf:
    return 2 * (1 + t) / (1 - t)


# The intervals are a little wider than the reductions promise, since those round too.
FITS = [
    Fit(
        "EXP", "exp(r) = 1 + r P(r), for r from 0 to log 2", -0.009, 0.697,
        lambda r: mp.expm1(r) / r, lambda r: abs(r) / mp.exp(r), {"float32": 4},
    ),
    Fit(
        "EXPM1", "expm1(r) = r + r^2 P(r), for |r| up to log(2) / 2", -0.3467, 0.3467,
        lambda r: (mp.expm1(r) - r) / r**2, lambda r: abs(r**2 / mp.expm1(r)),
        {"float32": 4, "float64": 10},
    ),
    Fit(
        "LOG", "log((1 + s) / (1 - s)) = 2 s + s^3 P(s^2), for |s| up to 3 - sqrt 8", 0, 0.02944,
        log_series, lambda z: z / 2, {"float32": 2, "float64": 6},
    ),
    Fit(
        "LOG_TAIL", "The same logarithm as 2 s + 2/3 s^3 + s^5 P(s^2)", 0, 0.02944,
        lambda z: (log_series(z) - mpf(2) / 3) / z, lambda z: z**2 / 2, {"float64": 6},
    ),
    Fit(
        "SIN", "sin(r) = r + r^3 P(r^2), for |r| up to pi / 4", 0, 0.617,
        lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z, lambda z: z / mp.sinc(mp.sqrt(z)),
        {"float32": 2, "float64": 5},
    ),
    Fit(
        "COS", "cos(r) = 1 + r^2 P(r^2), for |r| up to pi / 4", 0, 0.617,
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: z / mp.cos(mp.sqrt(z)),
        {"float32": 3, "float64": 6},
    ),
    Fit(
        "LOG_ERFC", "erfc(x) = exp(-x P(x)), for x from 0 to 4", 0, 4,
        lambda x: -mp.log(mp.erfc(x)) / x, lambda x: x * mp.erfc(x) / mp.erf(x), {"float32": 7},
    ),
    Fit(
        "ERF", "erf(x) = x P(x^2), for |x| up to 1", 0, 1,
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z), lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        {"float64": 11},
    ),
    Fit(
        "ERFC", "erfc(x) = exp(-x^2) P((x - 2) / (x + 2)), for x from 1 to 6", -1 / 3, 0.5,
        lambda t: mp.erfc(erf_tail_argument(t)) * mp.exp(erf_tail_argument(t) ** 2),
        lambda t: mp.exp(-(erf_tail_argument(t) ** 2)), {"float64": 11},
    ),
]  # fmt: skip


def alternating_peaks(errors: list[mpf], count: int) -> list[int]:
    """The places of `count` peaks of alternating sign, the highest among them."""
    runs = itertools.groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def minimax(fit: Fit, degree: int) -> tuple[list[mpf], mpf]:
    """The coefficients, lowest first, and the worst weighted error."""
    middle, radius = (mpf(fit.low) + fit.high) / 2, (mpf(fit.high) - fit.low) / 2
    xs = [middle - radius * mp.cospi(mpf(2 * i + 1) / (2 * GRID)) for i in range(GRID)]
    ys, weights = list(map(fit.function, xs)), list(map(fit.weight, xs))
    count = degree + 2
    peaks, previous = [GRID * (2 * k + 1) // (2 * count) for k in range(count)], None
    while peaks != previous:
        rows = [
            [*(xs[i] ** power for power in range(degree + 1)), (-1) ** k / weights[i]]
            for k, i in enumerate(peaks)
        ]
        *coefficients, _ = mp.lu_solve(rows, [ys[i] for i in peaks])
        errors = [
            (mp.polyval(coefficients[::-1], x) - y) * weight
            for x, y, weight in zip(xs, ys, weights, strict=True)
        ]
        peaks, previous = alternating_peaks(errors, count), peaks
    return coefficients, max(map(abs, errors))


def wrapped(text: str, indent: int) -> str:
    return textwrap.indent(textwrap.fill(text, 100 - indent), " " * indent)


def table(fit: Fit) -> str:
    lines = [f"# {fit.meaning}.", f"{fit.name} = {{"]
    for dtype, degree in fit.degrees.items():
        coefficients, error = minimax(fit, degree)
        spelled = " ".join(f"{np.dtype(dtype).type(float(c))!s}," for c in coefficients)
        lines += [f'    "{dtype}": (  # within {float(error):.1e}', wrapped(spelled, 8), "    ),"]
    return "\n".join([*lines, "}  # fmt: skip"])


def fixed_point(name: str, value: Callable[[], mpf], bits: int) -> str:
    with mp.workprec(bits + 64):
        digits = f"{int(mp.ldexp(value(), bits)):x}"
    lines = [f'    "{line}"' for line in textwrap.wrap(digits, 88)]
    return "\n".join([f"{name} = Fraction(int(", *lines, f", 16), 1 << {bits})  # fmt: skip"])


def source() -> str:
    parts = [
        '"""Written by scripts/fit_polynomials.py. Coefficients run from the constant term up."""',
        "from fractions import Fraction",
        fixed_point("LOG_2", lambda: mp.log(2), 192),
        fixed_point("TURNS_PER_RADIAN", lambda: 1 / (2 * mp.pi), 1216),
        *map(table, FITS),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    sys.stdout.write(source())
