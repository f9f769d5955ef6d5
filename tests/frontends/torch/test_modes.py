"""Eval mode is traced only where it may differ by more than dropout, and is right either way."""

import pytest
import torch
from torch import nn

import gradsmith as gs
from gradsmith.frontends.torch import importer
from tests.frontends.torch.agreement import Lambda, assert_agrees, run


@pytest.fixture
def traces(monkeypatch):
    monkeypatch.setenv("GRADSMITH_CACHE_MB", "0")
    modes, program_of = [], importer.program_of
    monkeypatch.setattr(importer, "program_of", lambda *a: modes.append(a[2]) or program_of(*a))
    return modes


def written_after(x, linear, dropout):
    h = linear(x)
    y = dropout(h)
    y.add_(1)
    return y + h


def source_written_after(x, linear, dropout):
    h = linear(x)
    y = dropout(h)
    h.mul_(2)
    return y + h


def by_a_layers_mode(x, linear, dropout):
    return dropout(linear(x)) * (2 if linear.training else 3)


class OwnMode(nn.Linear):
    @property
    def training(self):
        return vars(self)["training"]

    @training.setter
    def training(self, value):
        vars(self)["training"] = value

    def forward(self, x):
        return super().forward(x) + self.training


def with_layers(function):
    return lambda: Lambda(function, nn.Linear(3, 3), nn.Dropout())


MODELS = {
    "plain": (lambda: nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True)), 1),
    "dropout": (lambda: nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Dropout1d()), 1),
    "batch norm": (lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), 2),
    "written after": (with_layers(written_after), 2),
    "source written after": (with_layers(source_written_after), 2),
    "reads a mode": (with_layers(by_a_layers_mode), 2),
    "own attribute": (lambda: OwnMode(3, 3), 2),
}


@pytest.mark.parametrize("name", MODELS)
def test_predictions_are_those_of_eval_mode(name, traces):
    make, count = MODELS[name]
    model, inputs = make(), (torch.rand(4, 3),)
    assert_agrees(gs.from_torch(model, inputs), model, inputs, training=False)
    assert traces == [False, True][:count]
    assert "training" not in vars(nn.Module) and model.training


def test_dropout_that_is_traced_once_still_drops_in_training(traces):
    module = gs.from_torch(nn.Dropout(), (ones := torch.ones(20, 20),))
    (y,) = run(module, ones, training=True)
    assert traces == [False] and set(y.flat) == {0, 2}


@pytest.mark.parametrize("outside", [nn.functional.dropout, nn.Dropout()])
def test_dropout_that_the_model_does_not_switch_stays_on(outside, traces):
    model = Lambda(lambda x, layer: outside(layer(x)), nn.Dropout())
    module = gs.from_torch(model, (ones := torch.ones(20, 20),))
    (y,) = run(module, ones)
    assert traces == [False, True] and set(y.flat) == {0, 2}


def test_state_that_shows_only_in_later_predictions_is_refused():
    class Later(nn.Module):
        was_called = False

        def forward(self, x):
            was_called, self.was_called = self.was_called, True
            return x * 2 if was_called and not self.training else x + 0

    with pytest.raises(gs.errors.UnsupportedError, match="carries was_called"):
        gs.from_torch(Later(), torch.ones(2, 3))
