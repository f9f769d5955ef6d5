"""Equal layers are lowered once, and values that only look alike are not taken for each other."""

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.lower.nests.stages import StageBuilder
from gradsmith.lower.schedule import fusion
from tests.ops.running import compiled, function_of, tensor

op = gs.op


def results(function, *arrays):
    params = [tensor(*x.shape, name=f"x{n}") for n, x in enumerate(arrays)]
    return function_of(compiled, params, function(*params))(*arrays)


def squares(count):
    return list(np.random.default_rng(0).standard_normal((count, 24, 24), np.float32) / 5)


def layers(x, *weights, tanh=op.tanh, mean=op.mean):
    for w in weights:
        x = x + tanh(x @ w)
        x = x - mean(x, 1, keepdims=True)
    return x


def test_more_layers_take_no_more_lowering(monkeypatch):
    monkeypatch.setenv("GRADSMITH_CACHE_MB", "0")
    calls, counts = [], []
    for owner, name in ((StageBuilder, "_lower"), (fusion, "_fit_with"), (fusion, "_spec")):
        work = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, work=work: calls.append(work) or work(*a))
    for depth in (12, 24):
        calls.clear()
        arrays = squares(depth)
        expected = layers(*arrays, tanh=np.tanh, mean=np.mean)
        np.testing.assert_allclose(results(layers, *arrays), expected, atol=1e-4)
        counts.append(len(calls))
    assert 0 < counts[1] == counts[0]


LOOKALIKES = {
    "one operand twice": lambda a, b, t, top: (a @ a, a @ b, b @ b, b @ a),
    "other constants": lambda a, b, t, top: (top(a * 2, 1), top(b * 3, 1), top(a * -2, 1)),
    "other axes": lambda a, b, t, top: (top(a, 0), top(b, 1)),
    "other layouts": lambda a, b, t, top: (top(a @ b, 1), top(t(b @ a), 1), top(t(a @ a) + b, 1)),
    "shared deep down": lambda a, b, t, top: (top((a + b) * a, 1), top((a + b) * b, 1)),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_keep_their_own_values(name):
    arrays, function = squares(2), LOOKALIKES[name]
    found = results(lambda a, b: function(a, b, op.permute_dims, op.max), *arrays)
    for actual, expected in zip(found, function(*arrays, np.transpose, np.max), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
