import numpy as np
import pytest
import torch
from torch import nn

import gradsmith as gs
from tests.frontends.torch.agreement import Lambda, check
from tests.frontends.torch.rules import (
    MODELS,
    SECOND_ORDER,
    Once,
    Reverse,
    Steered,
    hook_after_use,
    several,
)

slow = pytest.mark.slow


def rows(count):
    return (torch.randn(count, 4),)


def assert_trains_as_eager(module, model, *counts, **options):
    trainer = gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.SGD(0.1), **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for count in counts:
        optimizer.zero_grad()
        out = model((x := torch.randn(count, 4)).clone())
        nn.functional.mse_loss(out, y := torch.randn(out.shape)).backward()
        optimizer.step()
        parts = options.get("accumulate", 1)
        for part in zip(x.chunk(parts), y.chunk(parts), strict=True):
            trainer.update(*part)
    for name, value in trainer.export_params().items():
        np.testing.assert_allclose(value, model.state_dict()[name], 2e-4, 2e-6, err_msg=name)


@pytest.mark.parametrize("name", MODELS)
def test_a_rule_is_imported(name):
    model = MODELS[name]().eval()
    assert_trains_as_eager(gs.from_torch(model, rows(2)), model, 5, 1)


def test_a_rule_prints_and_parses_and_serves_in_both_modes():
    model = Steered(lambda m, h: hook_after_use(m, several(m, h)))
    module = check(model, rows)
    parsed = gs.parse(module.script())
    gs.assert_structural_equal(parsed["backbone"], module["backbone"])
    assert_trains_as_eager(gs.IRModule(parsed.functions, module.attrs, module.weights), model, 3)


class Force(nn.Module):
    def __init__(self, energy, create_graph=True):
        super().__init__()
        self.energy, self.create_graph = energy, create_graph

    def forward(self, x):
        y = self.energy(x.requires_grad_())
        (force,) = torch.autograd.grad(y.square().sum(), x, None, True, self.create_graph)
        return force + y[:, :1]


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow) for name in SECOND_ORDER])
def test_a_second_derivative_goes_through_the_rule(name):
    model = Force(Steered(SECOND_ORDER[name])).eval()
    assert_trains_as_eager(gs.from_torch(model, rows(2)), model, 3)


@pytest.mark.parametrize("create_graph", [True, pytest.param(False, marks=slow)])
def test_a_derivative_inside_forward(create_graph):
    model = Force(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), create_graph)
    assert_trains_as_eager(gs.from_torch(model, rows(2)), model, 5, 1)


@slow
def test_derivatives_by_a_copy_by_an_activation_and_by_what_is_unused():
    def forward(m, h):
        with torch.enable_grad():
            copy, unused = h.detach().clone().requires_grad_(), h * 2
            y = (copy.sin() * h.tanh()).sum()
            found = torch.autograd.grad(y, [copy, h, unused], create_graph=True, allow_unused=True)
        assert found[2] is None
        return found[0] + torch.autograd.grad(found[1].sum(), h, create_graph=True)[0]

    model = Steered(forward).eval()
    assert_trains_as_eager(gs.from_torch(model, rows(2)), model, 3)


def test_once_differentiable_has_no_second_derivative():
    module = gs.from_torch(Force(Steered(lambda m, h: Once.apply(h))).eval(), rows(2))
    with pytest.raises(gs.Error, match="Once, which is once_differentiable"):
        gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.SGD(0.1))


@slow
def test_a_frozen_weight_keeps_the_rule_for_when_it_is_thawed():
    model = MODELS["reversal"]().eval().requires_grad_(False)
    module = gs.from_torch(model, rows(2))
    assert_trains_as_eager(module, model.requires_grad_(), 3, trainable="*")


@slow
def test_accumulation_takes_only_linear_rules():
    model = Steered(lambda m, h: MODELS["setup_context"]().middle(m, several(m, h))).eval()
    assert_trains_as_eager(gs.from_torch(model, rows(2)), model, 5, accumulate=2)
    model = Steered(hook_after_use).eval()
    with pytest.raises(gs.Error, match=r"(?s)rules.py:\d+.*not linear"):
        assert_trains_as_eager(gs.from_torch(model, rows(2)), model, 5, accumulate=2)


def warming_up(m, h):
    m.calls = getattr(m, "calls", 0) + 1
    return Reverse.apply(h, 0.1 * m.calls)


def recording(m, h):
    h.register_hook(lambda g: m.seen.copy_(g.sum()) * g)
    return h


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.clamp_(0, 1)


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (warming_up, "carries calls from one call to the next"),
        (recording, "changes seen"),
        (lambda m, h: InPlace.apply(h), "InPlace changes its argument"),
        (lambda m, h: (m.scale.register_hook(abs), h)[1], "each call adds a hook"),
        (lambda m, h: (h.register_hook(lambda g: g * g.sum().item()), h)[1], "cannot be"),
    ],
)
def test_what_cannot_be_imported(middle, message):
    model = Steered(middle).eval()
    model.register_buffer("seen", torch.zeros(()))
    with pytest.raises(gs.Error, match=message):
        gs.from_torch(model, rows(2))


def test_a_function_of_the_inputs_alone_needs_no_backward():
    class Forward(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, dy: torch.from_numpy(dy.numpy()))

    check(Lambda(lambda x, w: Forward.apply(x) * w, torch.ones(4)).eval(), rows)
