"""Ordinary models are traced without torch.export, and the others are left to it."""

import pytest
import torch
from torch import nn

import gradsmith as gs
from tests.frontends.torch.agreement import Lambda, check, run


@pytest.fixture
def exports(monkeypatch):
    monkeypatch.setenv("GRADSMITH_CACHE_MB", "0")
    calls, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: calls.append(a) or export(*a, **k))
    return calls


def without_gradient(x, w):
    y = x * w
    with torch.no_grad():
        scale, same = y.abs().sum(), y.float()  # the second is `y` itself, with its gradient
    return same / scale


def written_through_a_view(x, w):
    y = x * w
    y[:, 1:].mul_(2)
    return y + torch.tensor([1.0, 2.0, 3.0]).add_(1)


def written_to_a_new_tensor(x, w):
    y, z, cut = torch.zeros(x.shape[0], 3), torch.ones_like(x), x.new_zeros(3)
    seen, listed = cut.detach(), torch.tensor([1.0, 2.0, 3.0])
    listed[0] = w[1]
    y[:, 0], z[:, 1], cut[2] = (x * w).sum(1), w[2], w[0]
    return y + z + seen + listed


def by_sizes(x, w):
    rows = x.shape[0]
    return (x * w).reshape(rows * 3)[: min(rows, 2)] * rows**-0.5


def with_an_unused_op(x, w):
    torch.special.zeta(x, x)
    return sum((x * w).chunk(3, 1)[1:])


def caught(x, w):
    try:
        tracked = (x * w).requires_grad
    except Exception:
        tracked = False
    return x * w * (2 if tracked else 1)


def inputs(rows):
    return (torch.rand(rows, 3),)


@pytest.mark.parametrize(
    "function",
    [
        without_gradient,
        written_through_a_view,
        written_to_a_new_tensor,
        by_sizes,
        with_an_unused_op,
    ],
)
def test_an_ordinary_model_needs_no_export(function, exports):
    check(Lambda(function, torch.rand(3)), inputs)
    assert not exports


@pytest.mark.parametrize(
    "function",
    [caught, lambda x, w: (x * w).unsqueeze_(0), lambda x, w: x * w.data + w],
    ids=["requires_grad", "new shape", "data"],
)
def test_any_other_model_is_exported(function, exports):
    check(Lambda(function, torch.rand(3)), inputs)
    assert exports


def test_the_modes_differ_where_the_model_says_so(exports):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.tensor(2.0 if self.training else 3.0)

    check(Scaled(3, 2), inputs)
    check(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), inputs, sizes=(3,))
    assert not exports


def test_more_layers_need_no_more_inference(exports, monkeypatch):
    mode, calls = torch._subclasses.FakeTensorMode, []
    dispatch = mode.dispatch

    def counted(self, func, *args):
        calls.append(func)
        return dispatch(self, func, *args)

    def count(layers):
        calls.clear()
        blocks = (nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True)) for _ in range(layers))
        gs.from_torch(nn.Sequential(*blocks).eval(), inputs(4))
        return len(calls)

    monkeypatch.setattr(mode, "dispatch", counted)
    assert 0 < count(2) == count(6)


def test_a_short_cut_at_one_row_is_seen_in_a_long_example():
    def padded(x):  # whose short cut is wrong only for the last columns
        return x if x.shape[0] == 1 else x * (x > 0)

    example, dynamic = torch.ones(2, 100), {"x": {1: "length"}}
    example[:, -1] = -1
    module = gs.from_torch(Lambda(padded).eval(), example, dynamic)
    with pytest.raises(gs.errors.ShapeError, match="batch != 1"):
        run(module, example[:1])
    example[:, -1] = 1
    module = gs.from_torch(Lambda(lambda x: padded(x.abs())).eval(), example, dynamic)
    assert (run(module, -example[:1])[0] == 1).all()


@pytest.mark.parametrize("odd_mode", [False, True])
def test_each_mode_has_its_own_short_cuts(odd_mode):
    class Doubling(nn.Module):  # both modes have one trace
        def forward(self, x):
            return x * 2 if x.shape[0] != 1 or self.training != odd_mode else x

    module, row = gs.from_torch(Doubling(), torch.ones(2, 3)), torch.ones(1, 3)
    assert (run(module, row, training=not odd_mode)[0] == 2).all()
    with pytest.raises(gs.errors.ShapeError, match="batch != 1"):
        run(module, row, training=odd_mode)


def test_a_convolution_keeps_every_batch_size(exports):
    was = torch.backends.mkldnn.enabled
    check(nn.Conv2d(2, 3, 3).eval(), lambda rows: (torch.rand(rows, 2, 5, 5),), sizes=(1, 20))
    assert not exports and torch.backends.mkldnn.enabled == was
