import numpy as np
import torch
from torch import nn

from gradsmith.frontends.torch import weights
from gradsmith.frontends.torch.stand_ins import fill_stand_ins, stand_in_for


def test_threads_give_each_name_its_own_copy(monkeypatch):
    monkeypatch.setattr(weights, "_WORTH_THREADS", 0)
    tensors = {str(n): torch.full((n, 2), float(n)).T for n in range(1, 9)}
    arrays = weights.arrays_of(tensors)
    for x in tensors.values():
        x.zero_()
    assert {name: x.tolist() for name, x in arrays.items()} == {
        str(n): [[n] * n] * 2 for n in range(1, 9)
    }


def test_stand_ins_run_on_noise_and_import_as_their_arrays():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(400, 300))
    arrays = {x: np.full(x.shape, 7, "float16") for x in model.parameters()}
    stand_in_for(arrays)
    fill_stand_ins(model)
    assert all(layer.weight.all() and layer.weight.abs().max() < 1 for layer in model)
    found = weights.arrays_of(dict(model.named_parameters()))
    assert all(found[name] is arrays[x] for name, x in model.named_parameters())
