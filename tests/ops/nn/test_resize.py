import numpy as np
import pytest
import torch.nn.functional as F

import gradsmith as gs
from tests.ops.nn.against_torch import assert_matches_torch, normal, run, variables

resize2d = gs.op.image.resize2d

# PyTorch's mode and align_corners, then our method and coordinate mode.
MODES = [
    ("nearest", None, "nearest_neighbor", "asymmetric"),
    ("nearest-exact", None, "nearest_neighbor", "tf_half_pixel_for_nn"),
    ("bilinear", False, "linear", "half_pixel"),
    ("bilinear", True, "linear", "align_corners"),
    ("bicubic", False, "cubic", "half_pixel"),
]


@pytest.mark.parametrize(("mode", "corners", "method", "coordinates"), MODES)
@pytest.mark.parametrize("size", [(10, 4), (1, 17)])
def test_matches_pytorch(mode, corners, method, coordinates, size):
    assert_matches_torch(
        lambda x: resize2d(x, size, None, "NCHW", method, coordinates, "floor"),
        lambda x: F.interpolate(x, size, mode=mode, align_corners=corners),
        normal(2, 3, 5, 7),
        symbolic=size[0] == 1,
    )


@pytest.mark.parametrize(("mode", "corners", "method", "coordinates"), MODES[:3])
def test_scales_in_channels_last(mode, corners, method, coordinates):
    def theirs(x):
        y = F.interpolate(x.permute(0, 3, 1, 2), None, (1.5, 0.7), mode, corners)
        return y.permute(0, 2, 3, 1)

    assert_matches_torch(
        lambda x: resize2d(
            x, (7, 4), None, "NHWC", method, coordinates, "floor", scales=(1.5, 0.7)
        ),
        theirs,
        normal(2, 5, 7, 3),
    )


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("round", [0, 2, 3, 4]),
        ("round_prefer_floor", [0, 1, 3, 4]),
        ("round_prefer_ceil", [0, 2, 3, 5]),
        ("ceil", [0, 2, 3, 5]),
        ("floor", [0, 1, 3, 4]),
    ],
)
def test_roundings_of_ties(rounding, expected):
    row = np.arange(6, dtype="uint8").reshape(1, 1, 1, 6)  # read at 0, 1.5, 3 and 4.5
    options = ("NCHW", "nearest_neighbor", "asymmetric", rounding)
    (y,) = run(lambda x: resize2d(x, (1, 4), None, *options), row)
    np.testing.assert_array_equal(y.ravel(), np.array(expected, "uint8"), strict=True)


def test_pytorch_half_pixel_reads_the_corner_for_size_one():
    x = normal(1, 1, 4, 4)
    (y,) = run(lambda x: resize2d(x, 1, coordinate_transformation_mode="pytorch_half_pixel"), x)
    assert y.item() == x[0, 0, 0, 0]


def test_cropping_is_refused():
    with pytest.raises(NotImplementedError, match="roi"):
        resize2d(*variables([normal(1, 1, 4, 4)]), 2, roi=(0, 0, 0.5, 0.5))
