"""Masks under torch.compile. Dynamo breaks its graph at a selection, but not at a write."""

import torch

from tests.frontends.torch.test_selection import written


def test_writing_and_selecting_by_masks():
    def function(x, w):
        return written(x, w).masked_scatter(x > 1, x * w)[x > 0].square().sum()

    compiled = torch.compile(function, backend="gradsmith")
    w = torch.tensor([0.5, -1, 2, 0.25], requires_grad=True)
    for x in (torch.randn(5, 4), torch.randn(5, 4)):
        found, expected = compiled(x, w), function(x, w)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, w) for y in (found, expected)))
