import numpy as np
import pytest
import torchmetrics

import gradsmith as gs
from gradsmith.ir import Weight
from tests.training.models import backbone, classifier, data, mlp_logits, var

X, Y = data(22)


class Rows:
    def __init__(self):
        self.seen = 0

    def update(self, predictions, targets):
        self.seen += len(targets)

    def compute(self):
        return self.seen


def test_metrics_see_the_whole_set_each_time():
    trainer = classifier()
    logits = mlp_logits(trainer.export_params(), X)
    recalls = [(logits.argmax(1) == Y)[label == Y].mean() for label in range(3)]
    metrics = {
        "median": lambda predictions, targets: np.median(predictions[np.arange(22), targets]),
        "rows": Rows(),
        "recall": torchmetrics.Recall("multiclass", num_classes=3, average=None),
        "all": torchmetrics.MetricCollection(
            {"top": torchmetrics.Accuracy("multiclass", num_classes=3)}
        ),
    }
    expected = {"median": np.median(logits[np.arange(22), Y]), "rows": 22}
    expected |= {f"recall_{label}": recall for label, recall in enumerate(recalls)}
    expected |= dict.fromkeys(["top", "accuracy"], (logits.argmax(1) == Y).mean())
    trainer.evaluate(X, (Y + 1) % 3, metrics=metrics)
    found = trainer.evaluate(X, Y, batch_size=5, metrics=metrics)
    assert found == pytest.approx(expected | {"loss": found["loss"]}, abs=1e-6)


def test_batches_of_other_lengths_need_an_object():
    x, w = var("x", ("n", "t")), var("w", ())
    module = backbone([x], [w], x * w, weights={"w": Weight(np.array(1.0))})
    trainer = gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.SGD(0))
    batches = [(X, X), (X[:, :2], X[:, :2])]
    assert trainer.evaluate(batches, metrics=Rows())["Rows"] == 44
    with pytest.raises(gs.Error, match="cannot be joined"):
        trainer.evaluate(batches, metrics=lambda predictions, targets: 0)
