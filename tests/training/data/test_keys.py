from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradsmith as gs


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 4)

    def forward(self, features, labels=None, mask=None, twice=False, ignored=None):
        logits = self.layer(features["a"] + features["b"][0]) * (2 if twice else 1)
        logits = logits if mask is None else logits * mask
        return logits if labels is None else (F.cross_entropy(logits, labels), logits)


torch.manual_seed(0)
MODEL = Tagger().eval()
INPUTS = {"features": {"a": torch.randn(6, 3), "b": [torch.randn(6, 3)]}}
LABELS = torch.tensor([0, 3, 1, 1, 2, 0])
LOSS, LOGITS = (each.detach().numpy() for each in MODEL(**INPUTS, labels=LABELS))
BATCH = UserDict(INPUTS | {"labels": LABELS, "id": list("abcdef"), "ignored": 1, "mask": None})


@pytest.fixture(scope="module", params=["own loss", "given loss"])
def trainer(request):
    if request.param == "own loss":
        module, loss = gs.from_torch(MODEL, INPUTS | {"labels": LABELS}), None
    else:
        module, loss = gs.from_torch(MODEL, INPUTS), gs.loss.CrossEntropyLoss()
    return gs.Trainer.create(module, loss, gs.optimizer.SGD(0))


def test_a_collators_batch_goes_straight_in(trainer):
    for arguments in ([BATCH], [INPUTS, LABELS], [INPUTS | {"label": LABELS, "twice": False}]):
        assert trainer.update(*arguments) == pytest.approx(LOSS)
    for data in ([BATCH], BATCH, [(INPUTS, LABELS)]):
        assert trainer.fit(data, progress=False)["loss"] == [pytest.approx(LOSS)]


def test_a_key_that_forward_would_use_is_refused(trainer):
    for key, value in (("mask", torch.ones(6, 4)), ("twice", True)):
        with pytest.raises(gs.Error, match=f"would use {key}"):
            trainer.update(BATCH | {key: value})
        with pytest.raises(gs.Error, match=f"would use {key}"):
            trainer.predict(INPUTS | {key: value})
    with pytest.raises(gs.Error, match="are named"):
        trainer.update(INPUTS)


def test_predictions_and_metrics_need_no_labels(trainer):
    np.testing.assert_allclose(trainer.predict(INPUTS), LOGITS, atol=1e-6)
    apart = trainer.predict(INPUTS["features"]["a"], INPUTS["features"]["b"][0])
    np.testing.assert_allclose(apart, LOGITS, atol=1e-6)
    metrics = {"score": lambda logits, labels: logits[np.arange(6), labels].sum()}
    found = trainer.evaluate(BATCH, batch_size=4, metrics=metrics)
    assert found["score"] == pytest.approx(LOGITS[np.arange(6), LABELS].sum(), abs=1e-5)


def test_keywords_that_are_passed_on_may_be_anything():
    class Wrapper(nn.Linear):
        def forward(self, x, **options):
            return super().forward(x) * options.get("gain", 1)

    x = torch.ones(2, 3)
    module = gs.from_torch(Wrapper(3, 3).eval(), {"x": x})
    trainer = gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.SGD(0))
    with pytest.raises(gs.Error, match="would use gain"):
        trainer.update({"x": x, "labels": x, "gain": 2})
