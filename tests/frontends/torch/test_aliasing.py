"""In-place ops, views and `no_grad`, against PyTorch's values and gradients."""

import pytest
import torch
from torch import nn

import gradsmith as gs
from tests.frontends.torch.agreement import Lambda, check


def through_views(y):
    row, flat = y[:, 1], y.view(-1, 12)
    y.transpose(1, 2)[:, ::2] *= 2
    row += 1
    flat[:, -1] = 5
    y.narrow(2, 2, 2).sigmoid_()
    return y, row, flat


def on_copies(y):
    copied, viewed = y.mT.reshape(-1, 12), y.reshape(-1, 12)
    cloned, same, cast = y.clone(), y.contiguous(), y.double()
    dropped = nn.functional.dropout(y, training=False)
    y.add_(1)
    return copied, viewed, cloned, same, cast, dropped


def earlier_reads_stay(y):
    before = y + 1
    y.relu_()
    return before, y


def by_index(y):
    y[y > 0.5] = 0.25
    y[:, [0, 2], 1] = y[:, :2, 0] * 2
    y[torch.arange(y.shape[0]), 1] += 1
    return y.masked_fill_(y < -1, 3)


def into_fresh(y):
    out = y.new_zeros(y.shape[0], 2, 4)
    for step in range(2):
        out[:, step] = y[:, step] * y[:, step + 1]
    return out.unsqueeze_(0).transpose_(1, 2)


def without_gradient(y):
    with torch.no_grad():
        scale = y.abs().mean(1, keepdim=True)
        scale[..., 0] = 1
        with torch.enable_grad():
            inner = y * y
    with torch.inference_mode():
        shift = y.sin()
    return shift + y / scale + inner + y.detach() * y + y.data.cos()


@pytest.mark.parametrize(
    "function",
    [through_views, on_copies, earlier_reads_stay, by_index, into_fresh, without_gradient],
)
def test_mutation(function):
    model = Lambda(lambda x, w: function(x * w), torch.rand(3, 4)).eval()
    check(model, lambda n: (torch.randn(n, 3, 4),))


class Tracking(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        for name in ("moved", "rebound", "through_data", "constant"):
            self.register_buffer(name, torch.rand(3))
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)
        self.register_buffer("table", torch.rand(3), persistent=False)

    def forward(self, x):
        y = self.layer(x)
        with torch.no_grad():
            self.moved[1:].lerp_(y.mean(0)[1:], 0.1)
        self.rebound = self.rebound * 2
        self.through_data.data = y.sum(0)
        self.unsaved += 1
        return y * self.moved + self.constant * self.table


def test_updated_buffers_are_states():
    module = check(Tracking().eval(), lambda n: (torch.randn(n, 3),))
    assert {name: weight.role for name, weight in module.weights.items()} == {
        "layer.weight": "parameter",
        "layer.bias": "parameter",
        "constant": "frozen",
        **dict.fromkeys(("moved", "rebound", "through_data", "unsaved"), "state"),
    }


def test_a_state_that_is_not_a_buffer_is_refused():
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.last = torch.zeros(3)

        def forward(self, x):
            self.last = self.last + x.mean(0)
            return x + self.last

    with pytest.raises(gs.Error, match=r"carries 0\.last"):
        gs.from_torch(nn.Sequential(Remembering()), torch.rand(2, 3))


def renormalizes(x, w):
    w.data.clamp_(-1, 1)
    return x * w


def overlapping(x, w):
    (x * w).unfold(1, 2, 1).add_(1)
    return x


@pytest.mark.parametrize(
    ("function", "message"), [(renormalizes, "behind autograd"), (overlapping, "overlap")]
)
def test_writes_without_a_meaning_are_refused(function, message):
    with pytest.raises(gs.Error, match=message):
        gs.from_torch(Lambda(function, torch.rand(3)), torch.rand(2, 3))
