import numpy as np
import pytest

import gradsmith as gs
from gradsmith.ir import Weight
from gradsmith.training.step.backbone import read_backbone
from gradsmith.training.step.inference import predict_routine
from tests.export.devices import train_there
from tests.training.models import assert_close, backbone, everything, mlp, noisy_net, var

X = np.ones((2, 3), "float32")


def restless():
    """A model that adds noise, and keeps the sum of its inputs, in either mode."""
    x, w, total = var("x", ("n", 3)), var("w", (3,)), var("total", (3,))
    noise = gs.op.nn.uniform(x.shape) - gs.op.nn.uniform(x.shape)
    weights = {"w": Weight(X[0]), "total": Weight(0 * X[0])}
    module = backbone([x], [w], (x * w + noise, total + gs.op.sum(x, 0)), [total], weights)
    return gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.SGD(0.1))


def test_predict_draws_from_a_stream_of_its_own_that_a_checkpoint_carries_on(tmp_path):
    trainer, other = restless(), restless()
    first, second = trainer.predict(X), trainer.predict(X)
    assert len({*first.flat, *second.flat}) == 12
    assert [trainer.update(X, X) for _ in "ab"] == [other.update(X, X) for _ in "ab"]
    trainer.save(tmp_path / "run.safetensors")
    other.load(tmp_path / "run.safetensors")
    np.testing.assert_array_equal(trainer.predict(X), other.predict(X))


def test_predict_keeps_updates_and_evaluate_changes_nothing():
    trainer = restless()
    trainer.predict(X)
    before = everything(trainer)
    metrics = {"error": lambda predictions, targets: ((predictions - targets) ** 2).mean()}
    scores = trainer.evaluate(X, X, metrics=metrics)
    assert scores["loss"] > 0
    assert scores["error"] == pytest.approx(scores["loss"])
    with pytest.raises(FloatingPointError, match="total"):
        trainer.predict(X * np.nan)
    assert_close(everything(trainer), before)
    assert trainer.export_states()["total"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("module", [mlp, noisy_net])
def test_dropout_and_batch_norm_cost_predict_no_writes(module):
    assert not predict_routine(read_backbone(module())).writes


def test_imported_models_keep_only_the_updates_of_eval_mode():
    import torch

    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(3)
            for name in ("always", "trained", "evaluated"):
                self.register_buffer(name, torch.zeros(()))

        def forward(self, x):
            self.always += 1
            (self.trained if self.training else self.evaluated).add_(1)
            return self.norm(x)

    def written(module):
        return set(predict_routine(read_backbone(module)).writes)

    x, norm = torch.randn(4, 3), torch.nn.BatchNorm1d(3)
    assert written(gs.from_torch(Counting(), (x,))) == {"always", "evaluated"}
    assert not written(gs.from_torch(torch.export.export(norm, (x,))))


def test_an_onnx_batch_norm_in_training_mode_is_left_alone_by_predict():
    from onnx import TensorProto, helper, numpy_helper

    names = ["scale", "bias", "mean", "variance"]
    node = helper.make_node("BatchNormalization", ["x", *names], ["y", "m", "v"], training_mode=1)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 3]) for name in "xy")
    arrays = [numpy_helper.from_array(X[0], name) for name in names]
    model = helper.make_model(helper.make_graph([node], "norm", [x], [y], arrays))
    assert not predict_routine(read_backbone(gs.from_onnx(model))).writes


def test_an_exported_predict_carries_on_the_noise_and_the_states(tmp_path):
    trainer, other = restless(), restless()
    trainer.predict(X)
    trainer.export_library(tmp_path)
    there = train_there(tmp_path, "native", trainer, [(X, X)], X)
    trainer.update(X, X)
    np.testing.assert_array_equal(there.output, trainer.predict(X))
    other.load(tmp_path / "trained.state")
    assert other.export_states()["total"].tolist() == [6, 6, 6]
    np.testing.assert_array_equal(other.predict(X), trainer.predict(X))
