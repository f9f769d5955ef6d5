import ml_dtypes
import numpy as np
import pytest
from scipy.stats import norm

import gradsmith as gs
from gradsmith.training.quantize.encoder import FORMATS, encode
from tests.ops.cases_quantized import from_nibbles

LEVELS = np.array([step * (abs(step) + 10) for step in range(-8, 8)])


def nearest(x, levels):
    return levels[np.abs(x[..., None] - levels).argmin(-1)]


def through_nf4(weight):
    """QLoRA's format: quantiles of the normal distribution, and the greatest size of every 64."""
    sides = [norm.ppf(np.linspace(0.9677083, 0.5, count + 1)[:-1]) for count in (8, 7)]
    levels = np.array([*sides[0], *-sides[1], 0]) / sides[0][0]
    groups = weight.reshape(-1, 64)
    scales = np.abs(groups).max(1, keepdims=True)
    return (nearest(groups / scales, levels) * scales).reshape(weight.shape)


@pytest.mark.parametrize("freedom", [3, 8, 1000])
def test_four_bits_lose_less_than_nf4_in_as_many_bytes(freedom):
    weight = np.random.default_rng(0).standard_t(freedom, (100, 256)).astype("float32")
    codes, scales = encode("w", weight, FORMATS["int4"])
    assert codes.nbytes + scales.nbytes == weight.size // 2 + weight.size // 64 * 4
    values = from_nibbles(codes, scales.astype(float))
    assert np.mean((values - weight) ** 2) < 0.8 * np.mean((through_nf4(weight) - weight) ** 2)
    each = np.repeat(scales.astype(float), 32, -1)
    best = nearest(weight / each, LEVELS) * each
    np.testing.assert_allclose(abs(values - weight), abs(best - weight), atol=1e-5)


def test_eight_bits_are_within_half_a_step_across_chunks_and_padding():
    weight = np.random.default_rng(0).standard_normal((3, 5000, 70)).astype(ml_dtypes.bfloat16)
    weight[1] = 0
    codes, scales = encode("w", weight, FORMATS["int8"])
    steps = np.repeat(scales.astype("float32"), 32, -1)
    assert (abs((codes * steps)[..., :70] - weight) <= 0.501 * abs(steps[..., :70])).all()
    assert abs(steps).max() < 6 / 127 and not codes[1].any() and not codes[..., 70:].any()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_is_refused_by_name(bad):
    weight = np.ones((4, 64), "float32")
    weight[2, 40] = bad
    with pytest.raises(gs.Error, match="mask cannot be quantized"):
        encode("mask", weight, FORMATS["int4"])
