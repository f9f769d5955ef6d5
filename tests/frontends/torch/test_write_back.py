import copy

import numpy as np
import pytest
import torch
from torch import nn

import gradsmith as gs


def network(tied=False, width=4):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, width)).eval()
    if tied:
        model[2].weight = model[0].weight
        model[2].bias = nn.Parameter(model[0].weight.detach()[1])
    return model


def trainer_of(model, transform=lambda backbone: backbone):
    backbone = gs.from_torch(model, torch.ones(2, 4, dtype=model[0].weight.dtype))
    return gs.Trainer.create(transform(backbone), gs.loss.MSELoss(), gs.optimizer.SGD(0.1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_weights_arrive_in_the_models_own_tensors(dtype):
    source, model = network(tied=True).bfloat16(), network(tied=True).to(dtype)
    for each in (source, model):
        each[2].bias.data = each[0].weight.data[1]
    source[1].running_mean.normal_()
    weight = model[0].weight
    trainer_of(source).copy_to(model)
    assert model[2].weight is weight and weight.dtype == dtype
    assert model[2].bias.data_ptr() == weight[1].data_ptr()
    torch.testing.assert_close(
        model.state_dict(), source.state_dict(), rtol=0, atol=0, check_dtype=False
    )


def test_adapters_are_merged_once_however_often_they_are_copied():
    model = network()
    trainer = trainer_of(model, gs.transform.LoRA("0", rank=2, alpha=6))
    a, b = torch.randn(4, 2), torch.randn(2, 4)
    expected = model[0].weight.detach() + 3 * a @ b
    trainer.load_params({"0.weight.lora_A": a, "0.weight.lora_B": b})
    trainer.copy_to(model)
    trainer.copy_to(model)
    torch.testing.assert_close(model[0].weight.detach(), expected)


def test_a_mismatch_changes_nothing():
    trainer = trainer_of(network())
    trainer.load_params({"2.bias": np.full(4, 1e6, "float32")})
    for model, message in [
        (network(width=3), r"2.weight is \(4, 4\) in the trainer"),
        (network()[:2], "no parameter or buffer named 2.weight"),
        (network().append(nn.Linear(1, 1)), "no value for 3.weight"),
        (network(tied=True), "keeps apart"),
        (network().half(), "2.bias has values too large"),
    ]:
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(gs.Error, match=message):
            trainer.copy_to(model)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
