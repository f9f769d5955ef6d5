from dataclasses import replace

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.ir import Tuple, symbol
from gradsmith.target import host_target

nn = gs.op.nn
KEY = gs.const(0x1234_5678_9ABC, "int64")
TARGETS = {
    "native": host_target(),
    "wide": replace(host_target(), vector_bytes=64, registers=32),
    "scalar": replace(host_target(), vector_bytes=0),
}
# (batch, queries, keys): empty, below one strip, across blocks of queries, and unequal both ways.
SIZES = [(0, 3, 3), (1, 2, 0), (1, 1, 1), (2, 5, 9), (1, 49, 49), (2, 101, 37), (1, 50, 130)]


def both_passes(dtype, diagonal, rate, biased, floor=None):
    shapes = {
        "dout": ("b", "i", 4, 19),
        "q": ("b", "i", 4, 24),
        "k": ("b", "j", 2, 24),
        "v": ("b", "j", 2, 19),
        "bias": ("b", 1, "i", "j"),
    }
    params = [gs.Var(name, gs.TensorType(shape, dtype)) for name, shape in shapes.items()]
    dout, q, k, v, bias = params
    inputs = (q, k, v, bias if biased else None, KEY if rate else None)
    out, stats = nn.attention_forward(*inputs, 0.3, diagonal, rate, floor)
    slopes = nn.attention_backward(dout, *inputs, out, stats, 0.3, diagonal, rate, floor)
    return gs.Function(params, Tuple([out, stats, *slopes]))


@pytest.mark.parametrize(
    ("target", "dtype", "diagonal", "rate", "biased"),
    [
        ("native", "float32", 0, 0.0, False),
        ("native", "float32", None, 0.25, True),
        ("native", "float64", symbol("j") - symbol("i"), 0.5, True),
        ("wide", "float32", 0, 0.0, True),
        ("scalar", "float64", 0, 0.25, False),
    ],
)
def test_tiled_attention_matches_the_plain_body(target, dtype, diagonal, rate, biased):
    function = both_passes(dtype, diagonal, rate, biased)
    compiled = gs.VirtualMachine(gs.compile(function, TARGETS[target]))["main"]
    rng, tolerance = np.random.default_rng(0), {"float32": 3e-5, "float64": 1e-12}[dtype]
    for b, i, j in SIZES:
        shapes = [(b, i, 4, 19), (b, i, 4, 24), (b, j, 2, 24), (b, j, 2, 19), (b, 1, i, j)]
        arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
        arrays[4][rng.random(shapes[4]) < 0.3] = -np.inf
        arrays[4][:, :, i // 2] = -np.inf
        expected = gs.testing.interpret(function, *arrays)
        for actual, wanted in zip(compiled(*arrays), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("floor", [-np.inf, -1e9])
def test_a_bias_at_the_floor_hides_keys_that_are_not_finite(floor):
    function, rng = both_passes("float32", None, 0.0, True, floor), np.random.default_rng(0)
    shapes = [(2, 9, 4, 19), (2, 9, 4, 24), (2, 21, 2, 24), (2, 21, 2, 19), (2, 1, 9, 21)]
    *_, k, _, bias = arrays = [rng.standard_normal(shape, "float32") for shape in shapes]
    bias[0, ..., 15:] = bias[:, :, 4] = floor
    out, _, dq, dk, dv = gs.testing.interpret(function, *arrays)
    k[0, 15:18], k[0, 18:] = np.nan, np.inf
    found = gs.VirtualMachine(gs.compile(function))["main"](*arrays)
    for pair in zip((found[0], found[2][1], *found[3:]), (out, dq[1], dk, dv), strict=True):
        np.testing.assert_allclose(*pair, rtol=3e-5, atol=3e-5, equal_nan=False)


def test_memory_is_linear_in_the_sequence():
    program = gs.compile(both_passes("float32", 0, 0.0, False)).program("main")

    def scratch(n):
        return program.scratch_bytes(
            (1, n, 4, 19), (1, n, 4, 24), (1, n, 2, 24), (1, n, 2, 19), (1, 1, n, n)
        )

    assert scratch(8000) < 8.1 * scratch(1000)


def test_heads_of_one_feature():
    dout, q, k, v = params = [gs.Var(name, gs.TensorType((1, 5, 1, 1))) for name in "dqkv"]
    out, stats = nn.attention_forward(q, k, v, None, None, 0.5, 0, 0.0)
    slopes = nn.attention_backward(dout, q, k, v, None, None, out, stats, 0.5, 0, 0.0)
    function = gs.Function(params, Tuple([out, *slopes]))
    arrays = np.random.default_rng(0).standard_normal((4, 1, 5, 1, 1), np.float32)
    actual = gs.VirtualMachine(gs.compile(function))["main"](*arrays)
    np.testing.assert_allclose(actual, gs.testing.interpret(function, *arrays), atol=1e-5)


@pytest.mark.parametrize(("target", "diagonal"), [("native", None), ("native", 0), ("scalar", 0)])
def test_padding_at_the_end_is_skipped_with_the_same_results(target, diagonal):
    function = both_passes("float32", diagonal, 0.25, True, -np.inf)
    compiled = gs.VirtualMachine(gs.compile(function, TARGETS[target]))["main"]
    rng, (b, i, j) = np.random.default_rng(0), (5, 61, 70)
    shapes = [(b, i, 4, 19), (b, i, 4, 24), (b, j, 2, 24), (b, j, 2, 19), (b, 1, i, j)]
    dout, *_, bias = arrays = [rng.standard_normal(shape, "float32") for shape in shapes]
    for row, (queries, keys) in enumerate([(61, 70), (0, 9), (49, 0), (1, 17), (50, 1)]):
        dout[row, queries:], bias[row, ..., keys:] = 0, -np.inf
    bias[3, 0, 40, 33] = dout[3, 55, 2, 18] = 1  # a single entry is enough to count
    for pair in zip(compiled(*arrays), gs.testing.interpret(function, *arrays), strict=True):
        np.testing.assert_allclose(*pair, rtol=3e-5, atol=3e-5)
