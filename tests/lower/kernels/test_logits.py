from dataclasses import replace

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.ir import Tuple
from gradsmith.target import host_target
from tests.ops.cases_chains import backward

TARGETS = {
    "native": host_target(),
    "wide": replace(host_target(), vector_bytes=64, registers=32),
    "scalar": replace(host_target(), vector_bytes=0),
}


def compiled(target, dtype, classes, features, fields=(0, 1, 2, 3)):
    shapes = {"dy": ("n",), "x": ("n", features), "w": (classes, features), "b": (classes,)}
    params = [gs.Var(name, gs.TensorType(shape, dtype)) for name, shape in shapes.items()]
    results = gs.op.nn.linear_logsumexp_backward(*params)
    function = gs.Function(params, Tuple([results[n] for n in fields]))
    return gs.VirtualMachine(gs.compile(function, TARGETS[target]))["main"]


@pytest.mark.parametrize(
    ("target", "dtype", "classes", "features", "fields"),
    [
        ("native", "float32", 2003, 37, (0, 1, 2, 3)),
        ("native", "float32", 401, 530, (1, 2)),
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


def test_huge_logits_stay_finite_and_nan_survives():
    run = compiled("native", "float32", 300, 2, (0, 1))
    weight = np.stack([np.linspace(-1, 1, 300), np.zeros(300)], 1)
    y, dx = run(np.ones(3), [[1e6, 0], [-1e6, 0], [np.nan, 0]], weight, np.zeros(300))
    np.testing.assert_array_equal(y, [1e6, 1e6, np.nan])
    np.testing.assert_array_equal(dx[:2], [[1, 0], [-1, 0]])
