import copy

import pytest
import torch
from torch import nn

import gradsmith as gs
from gradsmith.capture import quantized
from gradsmith.training.quantize.encoder import FORMATS, encode
from tests.ops.cases_quantized import from_nibbles


def new_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32))
    model[2].weight.requires_grad_(False)
    return model


def step_of(model):
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.5)

    def step(x):
        optimizer.zero_grad()
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_step_follows_its_frozen_weights_and_leaves_them_as_they_are(
    tmp_path, is_mapped, monkeypatch
):
    monkeypatch.setattr(quantized, "_BLOCK", 24)
    model, x = new_model(), torch.randn(5, 32)
    if is_mapped:
        torch.save(model[2].weight.data, tmp_path / "weight.pt")
        model[2].weight.data = torch.load(tmp_path / "weight.pt", mmap=True)
    weight, step = model[2].weight, gs.jit(step_of(model), quantize="int4")

    for change in (
        lambda: None,
        lambda: weight.data[7, 9].fill_(3),  # which PyTorch does not count
        lambda: weight.data[30, 40].fill_(-2),
        lambda: weight.data[:12].copy_(weight[:12].flip(0)),
        lambda: weight.add_(0.05),
    ):
        change()
        before, twin = weight.clone(), copy.deepcopy(model)
        codes, scales = encode("weight", weight.numpy(), FORMATS["int4"])
        twin[2].weight.copy_(torch.from_numpy(from_nibbles(codes, scales.astype(float))))
        torch.testing.assert_close(step(x), step_of(twin)(x).detach())
        torch.testing.assert_close(model[0].weight, twin[0].weight)
        assert torch.equal(weight, before)
    step.export_library(tmp_path)
    assert (tmp_path / "model.frozen").stat().st_size < weight.numel()
    step.load(tmp_path / "model.state")


def test_a_step_with_nothing_frozen_is_refused():
    step = gs.jit(step_of(new_model().requires_grad_()), quantize="int8")
    with pytest.raises(gs.Error, match="no frozen matrix"):
        step(torch.randn(5, 32))
