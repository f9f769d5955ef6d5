"""Winograd's kernels against the definition in float64, and the error of the direct form."""

from dataclasses import replace

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.backends.cpu.winograd import lowering
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.ir import Graph, TensorType, Tuple, Var, symbol
from gradsmith.ir.routine import Routine
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program
from gradsmith.target import host_target

KERNELS = {"winograd", "winograd_gradient"}
WIDE = replace(host_target(), vector_bytes=64, registers=32, l2_bytes=32 << 10)


def compiled(shape, outputs, padding, dtype="float32", target=None, strides=1):
    """A convolution of images with channels last and a bias, and both of its gradients."""
    x, bias = Var("x", TensorType(shape, dtype)), Var("bias", TensorType((outputs,), dtype))
    w = Var("w", TensorType((outputs, shape[3], 3, 3), dtype))
    y = gs.op.nn.conv2d(x, w, strides, padding, data_layout="NHWC") + bias
    dy = Var("dy", y.type)
    graph = Graph((x, w, bias, dy), Tuple([y, *gs.op.grad.vjp([y], [x, w], [dy])]))
    return Program(Routine(graph), CompileOptions(target or host_target()))


def kernels_of(program):
    (loaded,) = program._loaded.values()
    return {kernel.name for kernel in loaded.binary.kernels}


def by_definition(x, w, bias, dy, padding):
    x, w, bias, dy = (each.astype("float64") for each in (x, w, bias, dy))
    sides, (_, height, width, _) = (padding, padding), dy.shape
    padded = np.pad(x, [(0, 0), sides, sides, (0, 0)])
    y, dx, dw = np.zeros_like(dy) + bias, np.zeros_like(padded), np.zeros_like(w)
    for i, j in np.ndindex(3, 3):
        window = np.s_[:, i : i + height, j : j + width]
        y += padded[window] @ w[:, :, i, j].T
        dx[window] += dy @ w[:, :, i, j]
        dw[:, :, i, j] = np.tensordot(dy, padded[window], [(0, 1, 2)] * 2)
    return y, dx[:, padding : padding + x.shape[1], padding : padding + x.shape[2]], dw


def arguments(draw, shape, outputs, padding, dtype="float32"):
    results = (shape[0], *(size + 2 * padding - 2 for size in shape[1:3]), outputs)
    shapes = shape, (outputs, shape[3], 3, 3), (outputs,), results
    return [draw(each).astype(dtype) for each in shapes]


def assert_exact(program, shape, outputs, padding, dtype="float32"):
    """Small whole numbers, whose sums, halves and quarters are exact in any order."""
    rng = np.random.default_rng(0)
    given = arguments(lambda each: rng.integers(-4, 5, each), shape, outputs, padding, dtype)
    for pair in zip(program(Memory(), *given), by_definition(*given, padding), strict=True):
        np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize(
    ("shape", "outputs", "padding", "dtype", "target"),
    [
        ((3, 8, 8, 32), 32, 1, "float32", None),
        ((1, 23, 41, 19), 21, 0, "float32", None),
        ((2, 7, 6, 150), 139, 1, "float32", None),
        ((2, 9, 8, 17), 40, 2, "float64", None),
        ((5, 7, 7, 40), 67, 1, "float32", WIDE),
    ],
)
def test_any_sizes_are_exact(shape, outputs, padding, dtype, target):
    program = compiled(shape, outputs, padding, dtype, target)
    assert_exact(program, shape, outputs, padding, dtype)
    assert kernels_of(program) >= KERNELS


def test_symbolic_sizes_are_exact():
    program = compiled((*map(symbol, "nhw"), 16), 24, 1)
    for sizes in [(4, 6, 6), (1, 1, 1), (0, 5, 4), (3, 2, 7), (9, 21, 18)]:
        assert_exact(program, (*sizes, 16), 24, 1)
    assert kernels_of(program) >= KERNELS


def test_a_stride_keeps_the_direct_form():
    program, rng = compiled((4, 17, 17, 16), 16, 0, strides=2), np.random.default_rng(0)
    x, w, bias, dy = arguments(lambda each: rng.integers(-4, 5, each), (4, 17, 17, 16), 16, 0)
    y, *_ = program(Memory(), x, w, bias, dy[:, ::2, ::2])
    np.testing.assert_array_equal(y, by_definition(x, w, bias, dy, 0)[0][:, ::2, ::2])
    assert not kernels_of(program) & KERNELS


DATA = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "positive": lambda rng, shape: rng.uniform(size=shape),
    "heavy tails": lambda rng, shape: rng.standard_t(2, shape),
    "images far from zero": lambda rng, shape: rng.normal(10 * (shape[-1] == 48), size=shape),
}


def test_the_error_is_within_four_times_that_of_the_direct_form(monkeypatch):
    monkeypatch.setenv("GRADSMITH_CACHE_MB", "0")
    sizes, rng, errors = ((8, 20, 20, 48), 32, 1), np.random.default_rng(0), []
    cases = [arguments(lambda shape, f=draw: f(rng, shape), *sizes) for draw in DATA.values()]
    for is_direct in (False, True):
        monkeypatch.setattr(lowering, "_LEAST_TILES", 1 << 30 if is_direct else 1)
        program = compiled(*sizes)
        pairs = [zip(program(Memory(), *x), by_definition(*x, 1), strict=True) for x in cases]
        misses = [np.abs(found - exact) for each in pairs for found, exact in each]
        errors.append(np.array([(x.max(), np.sqrt(np.mean(x**2))) for x in misses]))
        assert (kernels_of(program) >= KERNELS) != is_direct
    assert (errors[0] <= 4 * errors[1]).all()


def test_a_nan_reaches_only_the_windows_that_hold_it():
    sizes, rng = ((3, 8, 8, 32), 32, 1), np.random.default_rng(0)
    x, w, bias, dy = arguments(lambda shape: rng.normal(size=shape), *sizes)
    x[1, 3, 4, 5] = dy[2, 6, 1, 7] = np.nan
    found = compiled(*sizes)(Memory(), x, w, bias, dy)
    for ours, exact in zip(found, by_definition(x, w, bias, dy, 1), strict=True):
        np.testing.assert_array_equal(np.isnan(ours), np.isnan(exact))
