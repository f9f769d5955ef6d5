import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradsmith as gs
from tests.frontends.torch.agreement import Lambda, check


def utterances(rows, frames):
    """Rows of features, and labels that are padded with -100."""
    heard, spelled = frames - torch.arange(rows) % 2, torch.arange(rows) % 3 + frames // 8
    text = torch.randint(1, 4, (rows, int(spelled.max())))
    text = text.masked_fill(torch.arange(text.shape[1]) >= spelled[:, None], -100)
    return torch.randn(rows, frames, 5), (text, heard, spelled)


@pytest.mark.parametrize("accumulate", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_trainer_follows_pytorch_at_any_length(accumulate):
    torch.manual_seed(0)
    model, batches = nn.Linear(5, 4), [utterances(4, 7), utterances(2, 300)]
    backbone = gs.from_torch(model, batches[0][0], {"input": {1: "time"}})
    loss = gs.loss.CTCLoss(batch_first=True)
    trainer = gs.Trainer.create(backbone, loss, gs.optimizer.SGD(0.1), accumulate=accumulate)
    optimizer = torch.optim.SGD(model.double().parameters(), 0.1)
    for x, labels in batches:
        optimizer.zero_grad()
        expected = F.ctc_loss(model(x.double()).log_softmax(-1).transpose(0, 1), *labels)
        expected.backward()
        optimizer.step()
        parts = zip(*(each.chunk(accumulate) for each in (x, *labels)), strict=True)
        found = [trainer.update(part[0], part[1:]) for part in parts]
        assert np.mean(found) == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(trainer.export_params()["weight"], model.weight.detach(), 1e-4, 1e-6)

    x, (text, heard, spelled) = batches[0]
    with pytest.raises(IndexError, match="input length 8 is out of range"):
        trainer.update(x, (text, heard + 1, spelled))


@pytest.mark.slow
def test_pytorchs_own_with_targets_end_to_end_and_scores_that_are_not_normalized():
    def losses(x, w):
        rows, scores = x.shape[0], (x @ w).transpose(0, 1)
        text = torch.tensor([1, 1, 2, 2]).repeat(rows)
        heard, spelled = x.shape[1] - torch.arange(rows) % 2, torch.full((rows,), 4)
        return F.ctc_loss(scores, text, heard, spelled, reduction="none", zero_infinity=True)

    model = Lambda(losses, torch.randn(5, 3) / 4).eval()
    check(model, lambda n: (torch.randn(n, 2 * n, 5),), (1, 3, 4), {"x": {1: "time"}}, 1e-4)
