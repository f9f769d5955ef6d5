import numpy as np
import pytest
import torch.nn.functional as F

import gradsmith as gs
from gradsmith.ir import Call, postorder
from gradsmith.ops.composite import expand
from gradsmith.passes.autodiff.reverse import gradients
from tests.ops.nn.against_torch import assert_matches_torch, normal, run, variables

nn = gs.op.nn

# Input channels, output channels, groups, stride, padding, dilation.
GEOMETRIES = [
    (3, 4, 1, (1, 1), (4, 0), (1, 2)),  # more padding than the kernel reaches
    (4, 6, 2, (2, 3), (1, 2), (2, 1)),
    (4, 6, 2, (1, 1), (1, 1), (1, 1)),
    (4, 4, 4, (1, 1), (1, 0), (1, 1)),  # depthwise
    (4, 4, 4, (2, 2), (1, 0), (1, 1)),
    (2, 6, 2, (1, 1), (0, 1), (1, 1)),  # depthwise with a multiplier
    (6, 2, 2, (3, 1), (0, 0), (1, 1)),
]


@pytest.mark.parametrize(("c", "o", "groups", "stride", "padding", "dilation"), GEOMETRIES)
def test_conv2d(c, o, groups, stride, padding, dilation):
    assert_matches_torch(
        lambda x, w: nn.conv2d(x, w, stride, padding, dilation, groups),
        lambda x, w: F.conv2d(x, w, None, stride, padding, dilation, groups),
        normal(2, c, 9, 8),
        normal(o, c // groups, 3, 2),
    )


@pytest.mark.parametrize(("c", "o", "groups", "stride", "padding", "dilation"), GEOMETRIES)
def test_conv2d_transpose(c, o, groups, stride, padding, dilation):
    extra = [max(steps) - 1 for steps in zip(stride, dilation, strict=True)]
    assert_matches_torch(
        lambda x, w: nn.conv2d_transpose(x, w, stride, padding, extra, dilation, groups),
        lambda x, w: F.conv_transpose2d(x, w, None, stride, padding, extra, groups, dilation),
        normal(2, c, 9, 8),
        normal(c, o // groups, 3, 2),
    )


@pytest.mark.parametrize("stride", [1, 2])
def test_every_axis_may_be_symbolic(stride):
    assert_matches_torch(
        lambda x, w: nn.conv2d_transpose(nn.conv2d(x, w, stride, 1), w, stride, 1),
        lambda x, w: F.conv_transpose2d(F.conv2d(x, w, None, stride, 1), w, None, stride, 1),
        normal(6, 5, 9, 8),
        normal(4, 5, 3, 2),
        symbolic=True,
    )


@pytest.mark.parametrize("stride", [1, 2])
def test_groups_split_a_symbolic_number_of_channels(stride):
    assert_matches_torch(
        lambda x, w: nn.conv1d_transpose(x, w, stride, groups=2),
        lambda x, w: F.conv_transpose1d(x, w, None, stride, groups=2),
        normal(2, 6, 5),
        normal(6, 4, 3),
        symbolic=True,
    )


def test_layouts_and_uneven_padding():
    layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO", "out_layout": "NCHW"}
    assert_matches_torch(
        lambda x, w: nn.conv2d(x, w, padding=(0, 1, 2, 3), **layouts),
        lambda x, w: F.conv2d(F.pad(x.permute(0, 3, 1, 2), (1, 3, 0, 2)), w.permute(3, 2, 0, 1)),
        normal(2, 5, 6, 3),
        normal(3, 2, 3, 4),
    )


def test_out_dtype_sets_the_accumulator():
    x = np.full((1, 4, 3), 100, "int8")
    (y,) = run(lambda x, w: nn.conv1d(x, w, out_dtype="int32"), x, x)
    np.testing.assert_array_equal(y, np.array([[[120_000]]], "int32"), strict=True)


@pytest.mark.parametrize(("stride", "folds"), [(1, False), (2, True)])
def test_only_a_strided_gradient_folds(stride, folds):
    x, w = variables([normal(2, 3, 8, 8), normal(4, 3, 3, 3)])
    found = gradients(gs.op.sum(nn.conv2d(x, w, stride, 1)), [x, w])
    names = {n.op.name for n in postorder(map(expand, found)) if isinstance(n, Call)}
    assert ("fold" in names) == folds


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        ((4, 2, 3, 3), {}, "3 channels, but the weight takes 2"),
        ((4, 1, 3, 3), {"groups": 3}, "4 channels into 3 groups"),
        ((4, 3, 9, 3), {}, "spanning 9 does not fit in an axis of size 8"),
        ((4, 3, 3), {}, "OIHW needs rank 4"),
        ((4, 3, 3, 3), {"strides": 0}, "strides: every value must be at least 1"),
        ((4, 3, 3, 3), {"padding": (1, 1, 1)}, "padding: expected"),
        ((4, 3, 3, 3), {"padding": -1}, "at least 0"),
        ((4, 3, 3, 3), {"data_layout": "NCHW4c"}, "data_layout"),
    ],
)
def test_bad_arguments(weight, options, message):
    with pytest.raises(gs.Error, match=message):
        nn.conv2d(*variables([normal(2, 3, 8, 8), normal(*weight)]), **options)
