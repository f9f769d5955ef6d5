import itertools
from ctypes import c_size_t

import numpy as np
import pytest

import gradsmith as gs
from tests.export.devices import Device, make, shared
from tests.training.models import backbone, var


@pytest.fixture(scope="module")
def trainer():
    """A model of two dimensions that needs a length of at least 19, and gives three results."""
    x, w = var("x", ("batch", 2, "length")), var("w", (3, 2, 19))
    y = gs.op.nn.conv1d(x, w)
    module = backbone([x], [w], (gs.op.mean(y * y), y, y > 0))
    return gs.Trainer.create(module, None, gs.optimizer.SGD(0.01))


def test_the_example_finds_sizes_that_suit(trainer, tmp_path):
    trainer.export_library(tmp_path)
    assert "step 10" in make(tmp_path)
    with pytest.raises(gs.Error, match="too small"):
        trainer.export_library(tmp_path, max_dims={"batch": 4, "length": 5})


def test_two_dimensions_and_several_results(trainer, tmp_path):
    trainer.export_library(tmp_path, max_dims={"batch": 9, "length": 40})
    device = Device(shared(tmp_path))
    every = itertools.product(range(10), range(41))
    most = max(device.library.model_scratch_bytes((c_size_t * 2)(*d), c_size_t(1)) for d in every)
    assert most <= device.sizes["MAX_SCRATCH_BYTES"] <= 1.1 * most

    assert device.load((tmp_path / "model.state").read_bytes()) == 0
    x = np.random.default_rng(0).normal(size=(3, 2, 25)).astype("f")
    expected = trainer.predict(x)
    found = [np.zeros(each.shape, each.dtype) for each in expected]
    assert device("predict", (c_size_t * 2)(3, 25), x, *found) == 0
    np.testing.assert_equal(found, list(expected))
    # Too short for the kernel, and so large that the product of the two wraps round to zero.
    for dims in ((3, 5), (1 << 32, 1 << 32)):
        assert device("train_step", (c_size_t * 2)(*dims), x, None) == 2
