"""A repeated call gets copies of the first one's fakes, which must not show in any result."""

import torch

import gradsmith as gs


def assert_same_as_eager(function):
    step = gs.jit(function)
    for rows in (4, 5):
        x = torch.rand(rows, 3)
        torch.testing.assert_close(step(x), function(x))


def test_equal_calls_give_separate_tensors():
    def function(x):
        a, b, c, d = (x * 2 for _ in range(4))
        b.t_()
        c.add_(1)
        d.index_put_((torch.tensor([0]),), c[:1])
        return a, b * 2, c * 2, d, c.is_set_to(d), c.is_set_to(c.view(c.shape))

    assert_same_as_eager(function)


def test_a_reshape_is_a_view_only_where_the_strides_allow():
    def function(x):
        plain, turned = x * 2, (x.t().contiguous() * 2).t()
        for each in (plain, turned, plain, turned):
            each.reshape(-1).add_(1)
        return plain, turned

    assert_same_as_eager(function)


def test_numbers_that_compare_equal_are_told_apart():
    def function(x):
        whole = (x * 9).long()
        return whole * 1, whole * 1.0, whole * True, *torch.broadcast_tensors(x, x), x + 0.0

    assert_same_as_eager(function)


def test_what_is_written_to_a_new_tensor_keeps_its_gradient():
    w = torch.rand(3, requires_grad=True)

    def function(x):
        y, z, cut = torch.zeros(x.shape[0], 3), torch.ones_like(x), x.new_zeros(3)
        seen, listed = cut.detach(), torch.tensor([1.0, 2.0, 3.0])
        listed[0] = w[1]
        y[:, 0], z[:, 1], cut[2] = (x * w).sum(1), w[2], w[0]
        return torch.autograd.grad((y * z + seen + listed).square().sum(), w)

    assert_same_as_eager(function)
