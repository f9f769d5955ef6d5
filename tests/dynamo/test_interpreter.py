import pytest
import torch
from torch.testing import assert_close

from tests.frontends.torch.rules import MODELS

pytestmark = pytest.mark.slow
# Dynamo itself fails on a hook that is removed.
TRACEABLE = [name for name in MODELS if name != "removed_hook"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRACEABLE)
def test_a_rule_is_used(name):
    def gradients(wrap):
        torch.manual_seed(0)
        wrap(model := MODELS[name]())(torch.randn(5, 4)).sin().mean().backward()
        return [p.grad for p in model.parameters()]

    found = gradients(lambda model: torch.compile(model, backend="gradsmith"))
    assert_close(found, gradients(lambda model: model))


def test_a_rule_that_ignores_its_gradient_runs_only_if_its_result_is_used():
    class Given(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sum()

        @staticmethod
        def backward(ctx, dy):
            return ctx.saved_tensors[0].cos()

    function = torch.compile(lambda x: (Given.apply(x), (x * x).sum()), backend="gradsmith")
    x = torch.randn(3, requires_grad=True)
    assert_close(torch.autograd.grad(function(x)[0], x)[0], x.cos())
    assert_close(torch.autograd.grad(function(x)[1], x)[0], 2 * x)
