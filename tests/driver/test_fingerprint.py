"""Code on disk is not taken for a step whose gradient rules have changed."""

import numpy as np
import pytest

import gradsmith as gs


@gs.composite("test.squared")
def squared(x):
    return x * x


@gs.composite("test.wrapped")
def wrapped(x):
    return squared(x) + 0.0


def gradient_at_one(function):
    x, w = (gs.Var(name, gs.TensorType((), "float32")) for name in "xw")
    builder = gs.BlockBuilder()
    with builder.function("backbone", [x, w]):
        builder.emit_func_output(function(x * w))
    backbone = builder.get().with_attr("param_num", 1).with_attr("state_num", 0)
    trainer = gs.Trainer.create(backbone, None, gs.optimizer.SGD(1.0))
    trainer.load_params({"w": np.float32(1)})
    trainer.update([np.float32(1)], [])
    return 1 - float(trainer.export_params()["w"])


@pytest.mark.parametrize(
    ("function", "ruled", "plain"),
    [(squared, squared, 2), (wrapped, squared, 2), (gs.op.exp, gs.op.exp, np.e)],
)
def test_each_rule_gets_its_own_code(function, ruled, plain, monkeypatch):
    monkeypatch.setattr(ruled, "gradient_rule", ruled.gradient_rule)
    assert gradient_at_one(function) == pytest.approx(plain)
    for factor in (5.0, 7.0):
        gs.register_gradient(ruled)(lambda call, grad, factor=factor: [grad * factor])
        assert gradient_at_one(function) == pytest.approx(factor)
