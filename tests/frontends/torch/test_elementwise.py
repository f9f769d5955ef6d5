import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith.frontends.torch.converters import elementwise
from gradsmith.passes.autodiff.reverse import gradients
from tests.frontends.torch.agreement import Lambda, in_mode, interpreted


def values_and_slopes(function, w):
    x = torch.zeros(2, len(w))
    module = gs.from_torch(Lambda(lambda x, w: function(w, x[0]), w).eval(), x)
    params, (y,) = in_mode(module, True)
    return interpreted(module, params, [y, *gradients(gs.op.sum(y), params[1:])], (x,))


def ties(w, zero):
    return torch.stack([
        w[0].clamp(0, 1), w[1].clamp_min(0), w[2].clamp_max(0), w[3].clamp(max=zero[0]),
        w[4].clamp_min(zero[0]), w[5].fmax(zero[0]), w[6].fmin(zero[0]),
    ])  # fmt: skip


def cancelling(w, zero):
    return torch.stack(
        [torch.lerp(zero[0] + 1e8, w[0], 1), w[1].lerp(zero[0] + 1e8, 0), w[2].cosh()]
    )


@pytest.mark.parametrize(("function", "w"), [(ties, [0.0] * 7), (cancelling, [0.3, 0.3, 1e-6])])
def test_values_and_slopes_are_pytorchs(function, w):
    values, slopes = values_and_slopes(function, torch.tensor(w))
    w = torch.tensor(w, requires_grad=True)
    expected = function(w, torch.zeros(1))
    np.testing.assert_allclose(values, expected.detach(), 1e-5)
    np.testing.assert_allclose(slopes, torch.autograd.grad(expected.sum(), w)[0], 1e-5)


def test_slopes_at_ties_as_in_pytorch_2_14(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADSMITH_CACHE_DIR", str(tmp_path))  # as another version would miss
    monkeypatch.setattr(elementwise, "slope_at_tie", lambda name, tensor: 0.5 if tensor else 0)
    assert values_and_slopes(ties, torch.zeros(7))[1].tolist() == [0, 0, 0, 0.5, 0.5, 0.5, 0.5]
