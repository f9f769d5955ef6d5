from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import gradsmith as gs
from tests.frontends.onnx.models import assert_same, compiled, model, normal, onnx_runtime


def roles(module):
    return {name: weight.role for name, weight in module.weights.items()}


def test_roles():
    proto = model(
        """g (float[n, 1, 2, 2] x, float[4] w) => (float[n, 1, 4, 4] y, float[5000] z) {
            big = Resize(x, , scales)  a = Mul(big, w)  b = Add(a, bias)  c = Mul(b, half)
            y = Add(c, mask)  z = Gather(w, table)
        }""",
        scales=np.float32([1, 1, 2, 2]),
        w=normal(4),
        bias=normal(1),
        half=np.float32(0.5),
        mask=np.float32([0, 0, 0, -np.inf]),
        table=np.arange(5000) % 4,
        unused=normal(3),
    )
    module = gs.from_onnx(proto)
    expected = {"w": "parameter", "bias": "parameter", "mask": "frozen", "table": "frozen"}
    assert roles(module) == expected
    assert [var.name_hint for var in module["backbone"].params] == ["x", *expected]
    x = normal(3, 1, 2, 2)
    assert_same(compiled(module)(x), onnx_runtime(proto, x))


def test_a_weight_that_decides_a_shape_cannot_train():
    text = """g (float[1, 1, 2, 4] x) => (float[1, 1, 4, 4] y) {
        big = Resize(x, , scales)  y = Mul(big, scales) }"""
    assert roles(gs.from_onnx(model(text, scales=np.float32([1, 1, 2, 1])))) == {"scales": "frozen"}


def batch_norm(training):
    outputs = "y, m, v" if training else "y"
    return model(
        f"""g (float[n, 3] x) => (float[n, 3] y) {{
            {outputs} = BatchNormalization <training_mode = {training}, momentum = 0.75>
                (x, gamma, beta, mean, var) }}""",
        mean=np.float32([1, 2, 3]),
        var=np.float32([4, 5, 6]),
        gamma=normal(3),
        beta=-normal(3),
    )


@pytest.mark.parametrize("training", [0, 1])
def test_running_statistics_are_states(training, tmp_path):
    proto, x = batch_norm(training), normal(6, 3)
    module = gs.from_onnx(proto)
    assert list(roles(module).values()) == ["parameter", "parameter", "state", "state"]
    trainer = gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.SGD(0.1))
    assert_same([trainer.predict(x)], onnx_runtime(batch_norm(0), x))
    loss = trainer.update(x, x)
    np.testing.assert_allclose(loss, np.mean((onnx_runtime(proto, x)[0] - x) ** 2), 1e-5)
    share, states = 0.25 * training, trainer.export_states()
    for name, old, new in (("mean", [1, 2, 3], x.mean(0)), ("var", [4, 5, 6], x.var(0))):
        np.testing.assert_allclose(states[name], (1 - share) * np.array(old) + share * new, 1e-6)
    gs.save_onnx(batch_norm(0), trainer, tmp_path / "trained.onnx")
    assert_same([trainer.predict(x)], onnx_runtime(tmp_path / "trained.onnx", x))


def test_weights_inside_a_loop_are_one_parameter_under_their_own_name():
    text = """g (float[2] x) => (float[2] y) {
        y = Loop(steps, , x) <body = b (int64 i, bool go, float[2] h) => (bool on, float[2] next)
            <float[2] w = {2, 3}> { on = Identity(go)  next = Mul(h, w) }> }"""
    module = gs.from_onnx(model(text, steps=np.int64(3)))
    assert roles(module) == {"w": "parameter"}
    assert_same(compiled(module)(np.float32([1, 1])), [np.float32([8, 27])])


@pytest.mark.parametrize(
    ("nodes", "w", "role"),
    [
        ("y = Mul(x, w)", np.tri(3), "frozen"),
        ("y = Mul(x, w)", [1, 0, 1], "frozen"),
        ("t = Transpose(w)  u = Sub(one, t)  y = Add(x, u)", np.tri(3), "frozen"),
        ("u = Mul(other, w)  y = Gemm <transB = 1> (x, u)", np.eye(3), "frozen"),
        ("y = MatMul(w, x)", np.tri(3), "frozen"),
        ("y = Mul(x, w)", [1, 1, 1], "parameter"),
        ("y = Mul(x, w)", [0, 0, 0], "parameter"),
        ("y = Mul(x, w)", [1, 0, 0.5], "parameter"),
        ("y = Add(x, w)", [1, 0, 1], "parameter"),
        ("y = Gemm <transB = 1> (x, other, w)", [1, 0, 1], "parameter"),
        ("y = LayerNormalization(x, w)", [1, 0, 1], "parameter"),
        ("t = Transpose(w)  y = MatMul(x, t)", np.eye(3), "parameter"),
    ],
)
def test_zeros_and_ones_train_unless_they_are_a_mask(nodes, w, role):
    text = f"g (float[3, 3] x) => (float[3, 3] y) {{ {nodes} }}"
    proto = model(text, w=np.float32(w), one=np.float32(1), other=normal(3, 3))
    assert roles(gs.from_onnx(proto))["w"] == role


def two_layers(copies, **weights):
    text = f"""g (float[n, 3] x) => (float[n, 3] y) {{
        {copies}  h = Mul(x, a)  t = Tanh(h)  u = Mul(t, b)  y = Mul(u, mask) }}"""
    return model(text, a=normal(3), mask=np.float32([1, 0, 1]), **weights)


def trained(proto):
    trainer = gs.Trainer.create(gs.from_onnx(proto), gs.loss.MSELoss(), gs.optimizer.Adam(0.1))
    trainer.update(normal(5, 3), -normal(5, 3))
    return trainer


def test_merged_weights_train_apart_and_are_saved_apart(tmp_path):
    merged, path, x = two_layers("b = Identity(a)"), tmp_path / "model.onnx", normal(4, 3)
    trainer, expected = trained(merged), trained(two_layers("", b=normal(3))).export_params()
    np.testing.assert_equal(trainer.export_params(), expected)
    gs.save_onnx(merged, trainer, path)
    onnx.checker.check_model(path)
    assert_same([trainer.predict(x)], onnx_runtime(path, x))
    gs.save_onnx(merged, {"a": np.ones(3)}, path)
    np.testing.assert_equal(gs.from_onnx(path).weights["b"].array, normal(3))


def test_a_weight_that_is_only_read_through_identity_keeps_its_name():
    text = """g (float[3] x) => (float[3] y) {
        a = Identity(w)  b = Identity(w)  c = Identity(v)  h = Mul(x, a)  y = Sum(h, b, c) }"""
    assert set(roles(gs.from_onnx(model(text, w=normal(3), v=normal(3))))) == {"w", "a", "v"}


def test_a_checkpoint_with_merged_weights_and_a_trained_mask_loads():
    path = Path(__file__).parents[2] / "data" / "onnx_merged_v1.safetensors"
    trainer, stored = trained(two_layers("b = Identity(a)")), load_file(path)
    trainer.load(path)
    expected = {"a": stored["a"], "b": stored["a"], "mask": stored["mask"]}
    np.testing.assert_equal(trainer.export_params(), expected)
    assert np.isfinite(trainer.update(normal(5, 3), normal(5, 3)))
