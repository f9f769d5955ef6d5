import copy
import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradsmith as gs
from gradsmith.errors import DecisionError
from gradsmith.frontends.torch.branches import Outcomes
from tests.frontends.torch.agreement import Lambda


class Checking(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, x, scale, labels):
        if self.training and labels.max() >= 2:
            raise ValueError("a label is too large")
        y = self.head(x)
        prior = torch.distributions.Normal(y, scale).log_prob(x[:, :3])
        return F.cross_entropy(y, labels) - prior.mean()


def line_with(text):
    lines, first = inspect.getsourcelines(Checking)
    return f"test_branches.py:{first + next(n for n, x in enumerate(lines) if text in x)}\n"


def test_checks_survive_the_script_and_come_before_any_write(capfd):
    model, batch = Checking(), (torch.randn(4, 4), torch.ones(4, 1), torch.tensor([0, 1, -100, 1]))
    imported = gs.from_torch(model, batch)
    assert capfd.readouterr() == ("", "")
    parsed = gs.parse(imported.script())
    trainer = gs.Trainer.create(parsed, None, gs.optimizer.SGD(0.1), accumulate=2)
    trainer.load_params(model.state_dict())
    x, scale, labels = batch
    with pytest.raises(DecisionError, match=line_with("labels.max()") + "a condition"):
        trainer.update((x, -scale, labels.abs() % 2 + 1), ())
    with pytest.raises(DecisionError, match=line_with("Normal") + ".*torch.distributions"):
        trainer.update((x, -scale, labels), ())
    with pytest.raises(DecisionError, match=line_with("Normal")):
        trainer.evaluate((x, -scale, labels), ())

    for rows in (slice(1), slice(1, None)):
        trainer.update([each[rows] for each in batch], ())
    assert trainer.steps == 1
    trainer.copy_to(model := copy.deepcopy(model).eval())
    batch = x, scale, torch.full((4,), 2)  # which only training refuses
    np.testing.assert_allclose(trainer.predict(*batch), model(*batch).item(), rtol=1e-5)


def test_a_branch_keeps_its_place_as_python_specializes_the_code():
    def decide(x):
        return bool(x)

    with Outcomes() as outcomes:
        for _ in range(100):
            decide(torch.ones(()))
    assert len(outcomes.found) == 1


@pytest.mark.slow
def test_a_transformer_finds_its_mask_causal():
    layer = nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).eval()
    x, mask = torch.randn(2, 3, 4), nn.Transformer.generate_square_subsequent_mask(3)
    backbone = gs.from_torch(model, (x, mask), dynamic={"mask": {0: None}})
    trainer = gs.Trainer.create(backbone, gs.loss.MSELoss(), gs.optimizer.SGD(0.1))
    np.testing.assert_allclose(trainer.predict(x, mask), model(x, mask).detach(), atol=1e-5)
    with pytest.raises(DecisionError):
        trainer.predict(x, torch.zeros(3, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if torch.equal(x, x.abs()) else -x,
        lambda x: x if torch.allclose(x, x.abs()) else -x,
        lambda x: -x if -1 in x else x,
        lambda x: -x if (x < 0).any().item() else x,
    ],
)
def test_other_ways_to_a_bool(function):
    run = gs.VirtualMachine(gs.compile(gs.from_torch(Lambda(function), torch.ones(2))), gs.cpu())
    np.testing.assert_array_equal(run["backbone"](np.float32([1, 2, 3])), [1, 2, 3])
    with pytest.raises(DecisionError):
        run["backbone"](np.float32([1, -1]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum().item() > 0 else -x, "values of a tensor"),
        (lambda x: x if len(x.unique()) > 1 else -x, "values of a tensor"),
        (lambda x: x.unique(), "depends on the data"),
        (lambda x: x * x.sum().item(), "depends on the data"),
        (lambda x: x if torch.rand([]) < 0.5 else -x, "random draw"),
        (lambda x: x @ torch.ones(5, 5), "cannot trace"),
    ],
)
def test_a_failure_is_one_short_error_with_the_line(function, message, capfd):
    with pytest.raises(gs.Error, match=message) as caught:
        gs.from_torch(Lambda(function), torch.ones(2, 3))
    assert "u0" not in str(caught.value) and len(str(caught.value)) < 500
    assert caught.value.where.endswith((f":{function.__code__.co_firstlineno}", "agreement.py:29"))
    assert capfd.readouterr() == ("", "")
