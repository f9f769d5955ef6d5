import numpy as np
import pytest
import torch.nn.functional as F

import gradsmith as gs
from gradsmith.passes.autodiff.reverse import gradients
from tests.ops.nn.against_torch import assert_matches_torch, normal, run

nn = gs.op.nn

# Size, stride, padding, ceil_mode. In the last, a partial window would start in the padding.
WINDOWS = [
    ((3, 2), (2, 1), (1, 0), False),
    ((3, 4), (2, 3), (0, 1), True),
    ((2, 2), (3, 2), (1, 1), True),
]


@pytest.mark.parametrize(("size", "stride", "padding", "ceil_mode"), WINDOWS)
@pytest.mark.parametrize("dilation", [1, 2])
def test_max_pool_gives_ties_to_the_first(size, stride, padding, ceil_mode, dilation):
    assert_matches_torch(
        lambda x: nn.max_pool2d(x, size, stride, padding, dilation, ceil_mode),
        lambda x: F.max_pool2d(x, size, stride, padding, dilation, ceil_mode),
        normal(2, 3, 8, 9).round(),
        symbolic=dilation == 1,
    )


@pytest.mark.parametrize(("size", "stride", "padding", "ceil_mode"), WINDOWS)
@pytest.mark.parametrize("include", [False, True])
def test_avg_pool(size, stride, padding, ceil_mode, include):
    assert_matches_torch(
        lambda x: nn.avg_pool2d(x, size, stride, padding, 1, ceil_mode, include),
        lambda x: F.avg_pool2d(x, size, stride, padding, ceil_mode, include),
        normal(2, 3, 8, 9),
        symbolic=include,
    )


def test_padding_never_wins_a_tie():
    def gradient(x):
        return gradients(gs.op.sum(nn.max_pool1d(x, 2, 2, 1)), [x])

    (dx,) = run(gradient, np.full((1, 1, 2), -np.inf))
    np.testing.assert_array_equal(dx, [[[1, 1]]])


def test_integer_max_pool_ignores_padding():
    (y,) = run(lambda x: nn.max_pool1d(x, 2, 2, 1), np.array([[[-5, -7]]], "int8"))
    np.testing.assert_array_equal(y, [[[-5, -7]]])


@pytest.mark.parametrize(
    ("size", "symbolic"), [((1, 1), True), ((4, 3), False), ((3, 5), False), ((11, 2), True)]
)
@pytest.mark.parametrize("name", ["adaptive_avg_pool2d", "adaptive_max_pool2d"])
def test_adaptive(name, size, symbolic):
    assert_matches_torch(
        lambda x: getattr(nn, name)(x, size),
        lambda x: getattr(F, name)(x, size),
        normal(2, 3, 8, 9).round(),
        symbolic=symbolic,
    )


def test_layouts():
    assert_matches_torch(
        lambda x: nn.avg_pool2d(x, (3, 2), 2, 1, layout="NHWC", out_layout="NCHW"),
        lambda x: F.avg_pool2d(x.permute(0, 3, 1, 2), (3, 2), 2, 1, count_include_pad=False),
        normal(2, 7, 6, 3),
    )
