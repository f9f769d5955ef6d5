"""Sizes that depend on data, in an exported library."""

from ctypes import byref, c_size_t

import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith import op
from gradsmith.export.status import Status
from gradsmith.ir import Weight
from tests.export.devices import Device, shared
from tests.ops.running import tensor

START = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


def trainer_of(results):
    x, w = tensor("n", 3), tensor(3, 4, name="w")
    hidden = op.masked_select(x, op.sum(x, 1) > 0) @ w
    function = gs.Function([x, w], results(hidden), name="backbone")
    attrs = {"param_num": 1, "state_num": 0}
    backbone = gs.IRModule({"backbone": function}, attrs, {"w": Weight(START)})
    return gs.Trainer.create(backbone, None, gs.optimizer.SGD(0.1))


def test_a_library_trains_on_selections_within_its_planned_memory(tmp_path):
    trainer = trainer_of(lambda hidden: op.mean(op.square(hidden)) + op.max(hidden))
    trainer.export_library(tmp_path, max_dims={"n": 50})
    device, loss = Device(shared(tmp_path)), np.empty(1)
    assert device.load((tmp_path / "model.state").read_bytes()) == Status.OK
    w, rng = torch.tensor(START, requires_grad=True), np.random.default_rng(0)
    for x in (rng.standard_normal((9, 3), np.float32), rng.random((50, 3), np.float32)):
        hidden = torch.tensor(x[x.sum(1) > 0]) @ w
        expected = hidden.square().mean() + hidden.max()
        w = w - 0.1 * torch.autograd.grad(expected, w)[0]
        assert device("train_step", byref(c_size_t(len(x))), x, loss) == Status.OK
        assert loss[0] == pytest.approx(expected.item(), rel=1e-5)
        nothing = -np.ones((2, 3), np.float32)  # which has no maximum
        assert device("train_step", byref(c_size_t(2)), nothing, loss) == Status.OUT_OF_RANGE


def test_a_selection_is_predicted_at_its_bound_and_then_come_the_sizes(tmp_path):
    trainer_of(lambda hidden: (op.mean(hidden), hidden)).export_library(tmp_path, max_dims={"n": 3})
    device, x = Device(shared(tmp_path)), np.float32([[1, 2, 3], [-1, 0, 0], [0, 1, 0]])
    assert device.load((tmp_path / "model.state").read_bytes()) == Status.OK
    mean, hidden, sizes = np.empty(1, "float32"), np.ones((3, 4), "float32"), np.empty(2, "int64")
    assert device("predict", byref(c_size_t(3)), x, mean, hidden, sizes) == Status.OK
    assert sizes.tolist() == [2, 4]
    np.testing.assert_allclose(hidden, [*(x[::2] @ START), np.zeros(4)], atol=1e-6)
