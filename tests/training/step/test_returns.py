import pickle

import numpy as np
import pytest

import gradsmith as gs

MODEL = """
@I.ir_module
class Model:
    I.module_attrs({"param_num": 1, "state_num": 0})

    @R.function
    def backbone(x: R.Tensor(("n", 4)), w: R.Tensor((4, 3))):
        return R.matmul(x, w)
"""
X, T = (np.random.default_rng(n).normal(size=(6, n)).astype("float32") for n in (4, 3))


def create(text=MODEL, **options):
    return gs.Trainer.create(gs.parse(text), gs.loss.MSELoss(), gs.optimizer.SGD(0.1), **options)


@pytest.mark.parametrize("options", [{}, {"clip_norm": 0.1}, {"accumulate": 2}])
def test_predictions_and_norm_are_those_of_the_step(options):
    trainer = pickle.loads(pickle.dumps(create(**options)))
    w, names = trainer.export_params()["w"], ("grad_norm", "loss", "predictions")
    gradient = 2 * X.T @ (X @ w - T) / T.size
    first = 2 if "accumulate" in options else 0
    if first:
        trainer.update(X[:first], T[:first], returns=names)
    norm, loss, y = trainer.update(X[first:], T[first:], returns=names)
    np.testing.assert_allclose(y, X[first:] @ w, atol=1e-5)
    assert loss == pytest.approx(np.mean((X @ w - T)[first:] ** 2), rel=1e-5)
    assert norm == pytest.approx(np.linalg.norm(gradient), rel=1e-5)
    step = 0.1 * gradient * min(1, options.get("clip_norm", np.inf) / norm)
    np.testing.assert_allclose(trainer.export_params()["w"], w - step, atol=1e-5)


def test_predictions_have_the_dropout_of_the_loss():
    trainer = create(MODEL.replace("R.matmul(x, w)", "R.nn.dropout(R.matmul(x, w), 0.5)[0]"))
    loss, y = trainer.update(X, T, returns=["loss", "predictions"])
    assert (y == 0).any() and loss == pytest.approx(np.mean((y - T) ** 2), rel=1e-5)
    with pytest.raises(FloatingPointError):
        trainer.update(X, T * np.nan, returns="predictions")
    with pytest.raises(ValueError, match="grad_norm"):
        trainer.update(X, T, returns="norm")
    assert trainer.steps == 1
