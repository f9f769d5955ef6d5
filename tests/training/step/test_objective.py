"""Losses through a trainer, against PyTorch on one large batch."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import gradsmith as gs
from gradsmith import op
from gradsmith.ir import Weight
from gradsmith.ops.interpreter import evaluate
from tests.training.models import backbone, var

X = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([-100, -100, -100, 0, -100, 2, 1, 1, 0, 2, -100, 0])
W = torch.linspace(-2, 2, 12).reshape(4, 3).sin()


def linear(tail=lambda y: y):
    x, w = var("x", ("n", 4)), var("w", (4, 3))
    return backbone([x], [w], tail(x @ w), weights={"w": Weight(W.numpy())})


class OwnLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(W.clone())

    def forward(self, x, y):
        scores = x @ self.w
        mean = F.cross_entropy(scores, y, torch.tensor([1.0, 2, 3]), label_smoothing=0.1)
        return mean + 0.01 * scores.square().sum() + 0.1 * self.w.norm()


def test_a_models_own_loss_is_that_of_one_large_batch():
    model = OwnLoss()
    trainer = gs.Trainer.create(
        gs.from_torch(model, (X, Y)), None, gs.optimizer.SGD(1), accumulate=4
    )
    loss = model(X, Y)
    assert trainer.evaluate((X, Y), (), batch_size=5)["loss"] == pytest.approx(loss.item(), 1e-5)
    # A short group, which ends in a flush, and whose first call has no labels.
    trainer.fit([(X[rows], Y[rows]) for rows in np.split(np.arange(12), [3, 8])], progress=False)
    loss.backward()
    np.testing.assert_allclose(trainer.export_params()["w"], W - model.w.grad, atol=1e-5)


def test_a_function_of_many_totals_is_that_of_one_large_batch():
    def loss(p, t):
        return op.sqrt(op.sum(op.square(op.mean(p - t, 0))) + op.mean(p * p))

    trainer, p = gs.Trainer.create(linear(), loss, gs.optimizer.SGD(1)), X @ W
    whole = ((p - X[:, :3]).mean(0).square().sum() + p.square().mean()).sqrt().item()
    assert trainer.evaluate(X, X[:, :3], batch_size=5) == pytest.approx({"loss": whole}, 1e-5)


@pytest.mark.parametrize(
    ("loss", "activation", "targets", "expect"),
    [
        (gs.loss.CrossEntropyLoss(), "softmax", Y, F.cross_entropy),
        (
            gs.loss.BCEWithLogitsLoss(),
            "sigmoid",
            (X[:, :3] > 0).float(),
            F.binary_cross_entropy_with_logits,
        ),
    ],
)
def test_a_final_activation_is_applied_once(loss, activation, targets, expect):
    is_softmax, logits = activation == "softmax", X @ W
    tail = op.nn.softmax if is_softmax else op.sigmoid
    trainer = gs.Trainer.create(linear(tail), loss, gs.optimizer.SGD(1))
    right = (logits.argmax(1) == Y)[Y >= 0] if is_softmax else (logits > 0) == targets
    scores = {"loss": expect(logits, targets).item(), "accuracy": right.float().mean().item()}
    assert trainer.evaluate(X, targets) == pytest.approx(scores, 1e-5)
    probabilities = logits.softmax(1) if is_softmax else logits.sigmoid()
    np.testing.assert_allclose(trainer.predict(X), probabilities, atol=1e-6)
    assert trainer.update(X, targets) == pytest.approx(scores["loss"], 1e-5)


def test_setup_trainer_applies_a_final_softmax_once():
    x, w = var("x", (12, 4)), var("w", (4, 3))
    types = [gs.TensorType((12, 3)), gs.TensorType((12,), "int64")]
    setup = gs.SetupTrainer(gs.loss.CrossEntropyLoss(), gs.optimizer.SGD(1), types)
    params, loss = setup(backbone([x], [w], op.nn.softmax(x @ w))).graph("backbone_loss")
    value = evaluate(loss, dict(zip(params, (X.numpy(), W.numpy(), Y.numpy()), strict=True)))
    assert value == pytest.approx(F.cross_entropy(X @ W, Y).item(), 1e-5)
