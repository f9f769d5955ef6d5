import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith.ir import Weight
from tests.training.models import (
    TorchMLP,
    assert_close,
    backbone,
    classifier,
    data,
    everything,
    var,
)

IDLE = ("unused", "held", "compared", "rounded", "aside")


def mostly_idle():
    """The loss has a gradient only for `w`."""
    x, params = var("x", ("n", 3)), [var(name, (3,)) for name in ("w", *IDLE)]
    w, _, held, compared, rounded, aside = params
    y = (
        x * w
        + gs.op.stop_gradient(x * held)
        + gs.op.where(x > compared, x, 0)
        + gs.op.floor(rounded)
    )
    weights = {each.name_hint: Weight(np.full(3, 0.5, "float32")) for each in params}
    return backbone([x], params, (y, x * aside), weights=weights)


def set_up(module, loss, optimizer):
    ready = gs.SetupTrainer(loss, optimizer, [gs.TensorType(("n", 3))] * 2)(module)
    assert len(ready.attrs["optim_state"]) == 2
    return gs.Trainer(ready, gs.VirtualMachine(gs.compile(ready, "llvm"), gs.cpu()), gs.cpu())


@pytest.mark.parametrize(
    ("make", "optimizer", "options"),
    [
        (gs.Trainer.create, gs.optimizer.AdamW(0.1, groups={"held": {"lr_scale": 2}}), {}),
        (gs.Trainer.create, gs.optimizer.Lion(0.1, weight_decay=1), {"accumulate": 2}),
        (gs.Trainer.create, gs.optimizer.SGD(0.1, 1), {"trainable": "held", "clip_norm": 1}),
        (set_up, gs.optimizer.MomentumSGD(0.1, 0.9, weight_decay=1), {}),
    ],
)
def test_parameters_without_a_gradient_are_left_alone(make, optimizer, options):
    trainer = make(mostly_idle(), gs.loss.MSELoss(), optimizer, **options)
    for _ in range(2):
        trainer.update(np.ones((2, 3)), np.zeros((2, 3)))
    moved = [name for name, value in trainer.export_params().items() if (value != 0.5).any()]
    assert moved == ([] if "trainable" in options else ["w"])
    assert [name for name in everything(trainer) if name.endswith(IDLE)] == list(IDLE)


def test_adam_follows_pytorch_when_its_betas_change():
    trainer, twin, (x, y) = classifier(gs.optimizer.AdamW(0.1)), TorchMLP(), data(8)
    optimizer = torch.optim.AdamW(twin.params.values(), 0.1)
    for betas in ((0.95, 0.999), (0.0, 0.9), (0.5, 0.99)):
        trainer.set_hyperparameters(beta1=betas[0], beta2=betas[1])
        optimizer.param_groups[0]["betas"] = betas
        trainer.update(x, y)
        twin.backward(x, y)
        optimizer.step()
    assert_close(trainer.export_params(), twin.arrays(), 1e-5)


@pytest.mark.parametrize("name", ["Adam", "RMSprop"])
def test_a_subnormal_epsilon_still_guards(name):
    trainer, twin, (x, y) = (
        classifier(getattr(gs.optimizer, name)(0.01, eps=1e-40)),
        TorchMLP(),
        data(8),
    )
    x[:, 0] = 0
    trainer.update(x, y)
    twin.backward(x, y)
    getattr(torch.optim, name)(twin.params.values(), 0.01, eps=1e-40).step()
    assert_close(trainer.export_params(), twin.arrays(), 1e-5)
