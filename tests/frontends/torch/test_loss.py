import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradsmith as gs
from gradsmith.errors import DecisionError

LABELS = torch.tensor([0, -100, -100, 2, 1, 1, 2])
VALUES = torch.linspace(0.1, 0.9, 21).reshape(7, 3)


class Focal(nn.Module):
    def forward(self, logits, labels):
        losses = F.cross_entropy(logits, labels, reduction="none")
        return ((1 - torch.exp(-losses)) ** 2 * losses).sum() / (labels >= 0).sum()


@pytest.fixture(scope="module")
def linear():
    model = nn.Linear(4, 3).eval()
    return model, gs.from_torch(model, torch.ones(2, 4))


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 0.5]), label_smoothing=0.1), LABELS),
        pytest.param(Focal(), LABELS, marks=pytest.mark.slow),
        pytest.param(F.mse_loss, VALUES, marks=pytest.mark.slow),
        (lambda y, t: torch.sqrt(F.smooth_l1_loss(y[:, 0], t)), VALUES[:, 0]),
    ],
)
def test_parts_of_a_batch_give_pytorchs_step_on_the_whole(linear, loss, targets):
    model, x = copy.deepcopy(linear[0]), torch.randn(7, 4)
    trainer = gs.Trainer.create(linear[1], loss, gs.optimizer.SGD(1.0), accumulate=2)
    expected = loss(model(x), targets)
    expected.backward()
    found = trainer.evaluate(x, targets, batch_size=3)
    assert found["loss"] == pytest.approx(expected.item(), rel=1e-5)
    if targets is LABELS:
        right = (model(x).argmax(1) == LABELS).sum().item()
        assert found["accuracy"] == pytest.approx(right / 5)
    trainer.update(x[:3], targets[:3])
    trainer.update(x[3:], targets[3:])
    stepped = (model.weight - model.weight.grad).detach()
    np.testing.assert_allclose(trainer.export_params()["weight"], stepped, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "loss"),
    [
        ((2, 4), nn.CrossEntropyLoss(torch.rand(1024), label_smoothing=0.1)),
        ((2, 3, 4), lambda y, t: F.cross_entropy(y[:, :-1].flatten(0, 1), t[:, 1:].flatten())),
    ],
)
def test_cross_entropy_is_fused(shape, loss):
    model, x, labels = nn.Linear(4, 1024).eval(), torch.randn(shape), torch.randint(9, shape[:-1])
    dynamic = {"input": {1: "seq"}} if len(shape) > 2 else None
    trainer = gs.Trainer.create(gs.from_torch(model, x, dynamic), loss, gs.optimizer.SGD(0.1))
    assert "linear_logsumexp" in trainer.dump()["patterns"]
    assert trainer.update(x, labels) == pytest.approx(loss(model(x), labels).item(), rel=1e-5)


def test_a_loss_keeps_its_checks(linear):
    def loss(y, variance):
        return F.gaussian_nll_loss(y, torch.zeros_like(y), variance)

    model, x = linear[0], torch.randn(7, 4)
    trainer = gs.Trainer.create(linear[1], loss, gs.optimizer.SGD(0.1))
    with pytest.raises(DecisionError, match=r"test_loss\.py"):
        trainer.update(x, -VALUES)
    assert trainer.update(x, VALUES) == pytest.approx(loss(model(x), VALUES).item(), rel=1e-5)


def test_bad_losses_are_refused(linear):
    model, backbone = linear
    for loss, message in [
        (lambda y, t: F.mse_loss(y, t) + model.weight.norm(), "requires a gradient"),
        (nn.MSELoss(reduction="none"), "floating scalar"),
        (nn.CrossEntropyLoss(torch.ones(5)), "does not run on"),
        (nn.MSELoss, "make an instance"),
        (lambda y, t: gs.op.sum(y @ y), "give the types"),
    ]:
        with pytest.raises(gs.Error, match=message):
            gs.Trainer.create(backbone, loss, gs.optimizer.SGD(0.1))
