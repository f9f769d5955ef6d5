import numpy as np
import pytest

import gradsmith as gs
from tests.training.models import (
    assert_close,
    classifier,
    cross_entropies,
    data,
    everything,
    mlp,
    mlp_logits,
)

X, Y = data(22)


def test_evaluate_weights_by_counted_targets_and_changes_nothing():
    trainer, labels = classifier(), np.where(np.arange(22) < 7, -100, Y)
    before, logits = everything(trainer), mlp_logits(trainer.export_params(), X)
    metrics = {"top": lambda predictions, targets: predictions.max(1).mean()}
    assert trainer.evaluate(X, labels, batch_size=5, metrics=metrics) == pytest.approx(
        {
            "loss": cross_entropies(logits[7:], Y[7:]).mean(),
            "accuracy": (logits.argmax(1) == Y)[7:].mean(),
            "top": logits.max(1).mean(),
        },
        rel=1e-5,
    )
    assert_close(everything(trainer), before)


def test_accuracy_follows_the_loss():
    logits = mlp_logits({name: weight.array for name, weight in mlp().weights.items()}, X)
    one_hot, mask, right = np.eye(3)[Y], np.arange(22) % 2, logits.argmax(1) == Y
    for loss, targets, expected in [
        (gs.loss.SoftTargetCrossEntropy(), one_hot, right.mean()),
        (gs.loss.MaskedCrossEntropyLoss(), (Y, mask), right[1::2].mean()),
        (gs.loss.BCEWithLogitsLoss(), one_hot, ((logits > 0) == one_hot).mean()),
        (gs.loss.MSELoss("sum"), one_hot, None),
    ]:
        trainer = gs.Trainer.create(mlp(), loss, gs.optimizer.SGD(0))
        result = trainer.evaluate(X, targets, batch_size=8)
        assert result.get("accuracy") == expected
    assert result["loss"] == pytest.approx(((logits - one_hot) ** 2).sum(), rel=1e-5)
