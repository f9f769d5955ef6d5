from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import gradsmith as gs
from gradsmith.driver.pipeline import CompileOptions, lower
from gradsmith.ir import Graph, Tuple
from gradsmith.ir.routine import Routine
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program
from gradsmith.target import host_target
from tests.ops.cases_chains import backward

TARGETS = {
    "native": host_target(),
    "wide": replace(host_target(), vector_bytes=64, registers=32),
    "paired": replace(host_target(), vector_bytes=64, registers=32, dots_bfloat16=True),
    "neon-paired": replace(host_target(), vector_bytes=16, registers=32, dots_bfloat16=True),
    "scalar": replace(host_target(), vector_bytes=0),
}


def compiled(target, dtype, classes, features, fields=(0, 1, 2, 3), rounded=False):
    shapes = {"dy": ("n",), "x": ("n", features), "w": (classes, features), "b": (classes,)}
    params = [gs.Var(name, gs.TensorType(shape, dtype)) for name, shape in shapes.items()]
    results = gs.op.nn.linear_logsumexp_backward(*params, rounded)
    function = gs.Function(params, Tuple([results[n] for n in fields]))
    return gs.VirtualMachine(gs.compile(function, TARGETS[target]))["main"]


@pytest.mark.parametrize(
    ("target", "dtype", "classes", "features", "fields"),
    [
        ("native", "float32", 2003, 37, (0, 1, 2, 3)),
        ("native", "float32", 401, 530, (1, 2)),
        ("native", "float32", 1001, 1541, (0, 1, 2, 3)),  # three shares of the features
        ("paired", "float32", 210, 2050, (1, 3)),
        ("native", "float64", 97, 8, (0, 1)),
        ("wide", "float32", 500, 70, (0, 1, 2, 3)),
        ("scalar", "float64", 211, 9, (2, 3)),
    ],
)
def test_tiled_gradients_match_scipy(target, dtype, classes, features, fields):
    run, rng = compiled(target, dtype, classes, features, fields), np.random.default_rng(0)
    tolerance = {"float32": 2e-5, "float64": 1e-12}[dtype]
    for rows in (403, 0, 1, 17, 192):
        shapes = [(rows,), (rows, features), (classes, features), (classes,)]
        arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
        arrays[2] /= np.sqrt(features)
        arrays[3][: classes // 2] = -np.inf  # whole blocks of classes that cannot occur
        expected = backward(*(each.astype(np.float64) for each in arrays))
        for actual, field in zip(run(*arrays), fields, strict=True):
            np.testing.assert_allclose(actual, expected[field], rtol=tolerance, atol=tolerance)


def to_bfloat16(x):
    return x.astype("float32").astype(ml_dtypes.bfloat16).astype("float64")


@pytest.mark.parametrize(
    ("target", "classes", "features"),
    [("native", 203, 37), ("paired", 215, 70), ("paired", 7, 3), ("neon-paired", 131, 300)],
)
def test_rounded_products_take_bfloat16_and_sum_in_float32(target, classes, features):
    run, rng = (
        compiled(target, "float32", classes, features, rounded=True),
        np.random.default_rng(0),
    )
    for rows in (403, 0, 1, 17, 33):
        shapes = [(rows,), (rows, features), (classes, features), (classes,)]
        dy, x, w, b = (rng.standard_normal(shape).astype("float32") for shape in shapes)
        w /= np.sqrt(features)
        logits = to_bfloat16(x) @ to_bfloat16(w).T + b
        dlogits = to_bfloat16(dy[:, None] * special.softmax(logits, 1))
        y, *found = run(dy, x, w, b)
        np.testing.assert_allclose(y, special.logsumexp(logits, 1), rtol=1e-6)
        expected = (dlogits @ to_bfloat16(w), dlogits.T @ to_bfloat16(x), dlogits.sum(0))
        for actual, desired in zip(found, expected, strict=True):
            # A few dlogits fall on the other side of a rounding. Unrounded ones would be 2e-3 off.
            assert np.linalg.norm(actual - desired) <= 2e-4 * np.linalg.norm(desired)


@pytest.mark.parametrize("keep", [True, False])
def test_a_backward_pass_that_waits_for_the_value_can_find_the_logits_kept(keep):
    x, w = params = [gs.Var(n, gs.TensorType(s)) for n, s in (("x", ("n", 9)), ("w", (250, 9)))]
    y = gs.op.nn.linear_logsumexp(x, w, keep=keep)
    program = Program(Routine(Graph(tuple(params), Tuple(gs.grad(gs.op.sum(y * y), params)))))
    rng = np.random.default_rng(0)
    for rows in (403, 0, 5):
        arrays = [rng.standard_normal((n, 9)).astype("float32") for n in (rows, 250)]
        dy = 2 * special.logsumexp(arrays[0] @ arrays[1].T, 1)
        expected = backward(dy.astype("float64"), *arrays, 0)[1:3]
        for actual, desired in zip(program(Memory(), *arrays), expected, strict=True):
            np.testing.assert_allclose(actual, desired, rtol=2e-5, atol=2e-4)
    kernels = [k for k in program.profile(Memory(), *arrays) if k.name == "linear_logsumexp"]
    assert sum(k.flops for k in kernels) == (3 if keep else 4) * 2 * 5 * 250 * 9


def test_kept_logits_are_found_though_other_activations_are_rebuilt():
    shapes = {"x": ("n", 3, 8), "gamma": (8,), "up": (8, 512), "w": (50, 512)}
    x, gamma, up, w = params = [gs.Var(name, gs.TensorType(s)) for name, s in shapes.items()]
    hidden = gs.op.reshape(gs.op.nn.layer_norm(x, gamma, gamma, -1) @ up, (-1, 512))
    loss = gs.op.sum(gs.op.square(gs.op.nn.linear_logsumexp(hidden, w, keep=True)))
    routine, after = Routine(Graph(tuple(params), Tuple([loss, *gs.grad(loss, params)]))), {}
    plan = lower(routine, CompileOptions(host_target()), observe=after.__setitem__)
    flops = sum(kernel.flops for kernel in plan.kernels if kernel.name == "linear_logsumexp")
    assert after["rematerialize"].graph != after["guard"].graph
    assert flops == 3 * 2 * hidden.shape[0] * 50 * 512


def test_two_backward_passes_read_the_same_kept_logits():
    shapes = {"x": (403, 9), "w": (250, 9), "b": (250,)}
    params = [gs.Var(name, gs.TensorType(shape)) for name, shape in shapes.items()]
    y = gs.op.nn.linear_logsumexp(*params, keep=True)
    passes = [gs.op.nn.linear_logsumexp_backward(dy, *params) for dy in (y, y * y)]
    program = Program(
        Routine(Graph(tuple(params), Tuple([x[n] for x in passes for n in range(4)])))
    )
    rng = np.random.default_rng(0)
    x, w, b = (rng.standard_normal(shape).astype("float32") for shape in shapes.values())
    dy = special.logsumexp(x.astype("float64") @ w.T + b, 1)
    expected = [*backward(dy, x, w, b), *backward(dy * dy, x, w, b)]
    for actual, desired in zip(program(Memory(), x, w, b), expected, strict=True):
        np.testing.assert_allclose(actual, desired, rtol=2e-5, atol=2e-6 * abs(desired).max())
    kernels = [k for k in program.profile(Memory(), x, w, b) if k.name == "linear_logsumexp"]
    assert sum(k.flops for k in kernels) == 5 * 2 * 403 * 250 * 9


def test_huge_logits_stay_finite_and_nan_survives():
    run = compiled("native", "float32", 300, 2, (0, 1))
    weight = np.stack([np.linspace(-1, 1, 300), np.zeros(300)], 1)
    y, dx = run(np.ones(3), [[1e6, 0], [-1e6, 0], [np.nan, 0]], weight, np.zeros(300))
    np.testing.assert_array_equal(y, [1e6, 1e6, np.nan])
    np.testing.assert_array_equal(dx[:2], [[1, 0], [-1, 0]])


def test_counted_rows_hold_no_more_memory_than_all_the_rows():
    shapes = {"keep": (500,), "x": (500, 300), "w": (4000, 300)}
    keep, x, w = params = [gs.Var(name, gs.TensorType(shape)) for name, shape in shapes.items()]

    def program(rows):
        ones = gs.op.ones(rows.shape[:1], "float32")
        dw = gs.op.nn.linear_logsumexp_backward(ones, rows, w)[2]
        return Program(Routine(Graph(tuple(params), dw)))

    whole, counted = program(x), program(gs.op.gather(x, [gs.op.flatnonzero(keep > 0)]))
    gathered = 500 * (300 * 4 + 64)
    sizes = shapes.values()
    assert counted.scratch_bytes(*sizes) <= whole.scratch_bytes(*sizes) + gathered
    rng = np.random.default_rng(0)
    data, weight = (rng.standard_normal(shapes[name], np.float32) / 4 for name in "xw")
    for count in (0, 1, 256, 257, 384, 500):
        found = counted(Memory(), np.float32(np.arange(500) < count), data, weight)
        rows = data[:count].astype("float64")
        np.testing.assert_allclose(found, special.softmax(rows @ weight.T, 1).T @ rows, atol=1e-6)
