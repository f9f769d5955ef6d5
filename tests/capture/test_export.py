"""A jitted step as a C library, against the same steps in eager PyTorch."""

import copy
from ctypes import byref, c_double, c_size_t

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradsmith as gs
from tests.capture.twins import assert_alike, batches, contents, descend, mlp
from tests.export.devices import Device, make, shared


def loaded(step, folder, **limits):
    step.export_library(folder, max_dims=limits)
    device = Device(shared(folder))
    assert device.load((folder / "model.state").read_bytes()) == 0
    return device


def saved(device):
    file = np.empty(device.sizes["FILE_BYTES"], np.uint8)
    assert device("save", file) == 0
    (path := device.folder / "trained.state").write_bytes(file)
    return path


class Learner:
    """Two optimizers, a frozen teacher, a counter and a tensor that is replaced."""

    def __init__(self):
        self.body = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.head, self.teacher = nn.Linear(12, 3), nn.Linear(18, 3).requires_grad_(False)
        self.for_body = torch.optim.SGD(self.body.parameters(), 0.1, momentum=0.9)
        self.for_head = torch.optim.AdamW(self.head.parameters(), 0.01)
        self.count, self.mean = 0, torch.zeros(())

    def plain(self, x):
        self.count += 1
        scores = self.head(self.body(x).flatten(1))
        loss = F.mse_loss(scores, self.teacher(x.flatten(1))) / self.count
        self.for_body.zero_grad()
        descend(self.for_head, loss)
        self.for_body.step()
        self.mean = 0.9 * self.mean + 0.1 * loss.detach()
        return {"loss": loss.item(), "scores": scores.detach()}

    step = gs.jit(plain)

    def everything(self):
        return contents([self.body, self.head, self.for_body, self.for_head, self.count, self.mean])


def test_a_library_carries_on_from_the_step_and_hands_its_state_back(tmp_path):
    torch.manual_seed(0)
    ours, data = Learner(), [torch.randn(n, 2, 3, 3) for n in (4, 5, 2, 6)]
    eager = copy.deepcopy(ours)
    ours.step(data[0]), eager.plain(data[0])
    device = loaded(ours.step, tmp_path, batch=6)
    assert_alike(ours.everything(), eager.everything())
    for x in data[1:]:
        loss, scores = np.empty(1), np.empty((len(x), 3), "float32")
        assert device("train_step", byref(c_size_t(len(x))), x.numpy(), loss, scores) == 0
        found = {"loss": loss.item(), "scores": torch.tensor(scores)}
        assert_alike(contents(found), contents(eager.plain(x)))
    ours.step.load(saved(device))
    assert_alike(ours.everything(), eager.everything())
    assert "set_lr" not in device.header and "self.for_head.param_groups[0]['lr']" in (
        device.header.replace("\\047", "'")
    )
    assert "step 10: output_0 " in make(tmp_path)
    ours.teacher.bias.add_(1)
    with pytest.raises(gs.Error, match="other frozen"):
        ours.step.load(tmp_path / "trained.state")


def test_a_step_that_returns_its_loss_has_a_trainers_interface(tmp_path):
    torch.manual_seed(0)
    model, ((x, y),) = mlp(4, 64, 3), batches(8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @gs.jit
    def step(x, y):
        x = x * 2 if x.mean() > 5 else x
        return descend(optimizer, F.cross_entropy(F.dropout(model(x)), y))

    with pytest.raises(gs.Error, match="call it once"):
        step.export_library(tmp_path)
    step(x, y)
    device, losses = loaded(step, tmp_path, batch=8), [c_double(), c_double()]
    assert device("set_lr", c_double(0)) == 0
    for loss in losses:
        assert device("train_step", byref(c_size_t(8)), x.numpy(), y.numpy(), byref(loss)) == 0
    assert losses[0].value != losses[1].value  # by the masks alone
    before = contents(model)
    assert device.step(x.numpy(), y.numpy() + 3) == 4
    assert device.step(x.numpy() + 9, y.numpy()) == 13
    assert device.step(x.numpy(), y.numpy(), rows=1) == 2
    step.load(saved(device))
    assert_alike(contents(model), before, 0)


def test_what_a_library_could_not_repeat_is_refused(tmp_path):
    model, flags = mlp(4, 3), {"flip": False}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    extras = {
        "steps a scheduler": lambda x: scheduler.step(),
        r"changes flags\['flip'\]": lambda x: flags.update(flip=not flags["flip"]),
        "changes its argument x": lambda x: x.mul_(2),
    }
    for message, extra in extras.items():
        step = gs.jit(lambda x, extra=extra: (descend(optimizer, model(x + 1).sum()), extra(x))[0])
        step(torch.ones(2, 4))
        with pytest.raises(gs.Error, match=message):
            step.export_library(tmp_path)
    assert not list(tmp_path.iterdir())
