"""The guards check a namespace's simple entries together, and long ones run as loops."""

import pytest
import torch
from torch import nn

import gradsmith as gs
from gradsmith.capture.python import guard_code


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.kind, self.is_on, self.extra, self.shifts = "twice", True, None, []

    def forward(self, x):
        y = x * (2 if self.kind == "twice" else 3) if self.is_on is True else x
        return y + sum(self.shifts) + (self.extra is not None)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "kind", "thrice"),
        lambda layer: setattr(layer, "is_on", 1),
        lambda layer: setattr(layer, "extra", ()),
        lambda layer: layer.shifts.append(5),
        lambda layer: layer.register_forward_hook(lambda _, x, y: -y),
    ],
)
@pytest.mark.parametrize("looped", [False, True])
def test_each_entry_is_guarded(change, looped, monkeypatch):
    monkeypatch.setattr(guard_code, "_MANY_LINES", 0 if looped else 1 << 30)
    layer, x = Layer(), torch.arange(3.0)
    step = gs.jit(lambda layer, x: layer(x))
    before = step(layer, x)
    assert torch.equal(step(layer, x), before) and len(step._variants) == 1
    change(layer)
    assert torch.equal(step(layer, x), layer(x))
    assert not torch.equal(before, layer(x))


def test_an_equal_entry_needs_no_new_trace():
    layer, x = Layer(), torch.arange(3.0)
    step = gs.jit(lambda x: layer(x))
    step(x)
    layer.kind, layer.shifts = "".join(["twi", "ce"]), []
    assert torch.equal(step(x), x * 2)
    assert len(step._variants) == 1
