"""A script that release 0.1.0 printed must keep opening, so the file is never written again.

It is `SetupTrainer(CrossEntropyLoss(), AdamW(0.05), ...)` of a convolution and an attention layer,
with one more function in loops. The expected values are PyTorch's for the same model, in float64.
"""

from pathlib import Path

import numpy as np
import pytest

import gradsmith as gs

SCRIPT = Path(__file__).parents[1] / "data" / "script_v1.txt"
TOKENS, LABELS = np.array([[0, 4, 2], [3, 3, 1]]), np.array([2, 0])
LOSSES = [0.9212773, 0.7265269, 0.6305982]
GRADIENT_NORMS = [0.227315, 0.273879, 0.16587, 0.169124, 0.110422, 0.19852, 0.331593, 0.310242]


def waves(shape, phase):
    return np.sin(np.arange(np.prod(shape)) ** 2 * 0.37 + phase).reshape(shape).astype("float32")


IMAGES = waves((2, 2, 4, 4), 0.5)


@pytest.fixture(scope="module")
def module():
    return gs.parse(SCRIPT.read_bytes())


def weights_of(module):
    """The parameters, and then batch norm's two states."""
    params = module["backbone"].params[2:-2]
    return [waves(p.shape, k) for k, p in enumerate(params)], [np.zeros(4), np.ones(4)]


def test_its_gradients_are_pytorchs(module):
    params, states = weights_of(module)
    args = IMAGES, TOKENS, *params, *states, LABELS
    (loss, *_), gradients = gs.testing.interpret(module, "backbone_loss_adjoint", *args)
    np.testing.assert_allclose(loss, LOSSES[0], rtol=1e-5)
    np.testing.assert_allclose(list(map(np.linalg.norm, gradients)), GRADIENT_NORMS, rtol=1e-4)


def test_it_trains_as_pytorch_does(module):
    trainer = gs.Trainer(module, gs.VirtualMachine(gs.compile(module), gs.cpu()), gs.cpu())
    params, states = weights_of(module)
    trainer.load_params(params)
    trainer.load_states(states)
    losses = [trainer.update((IMAGES, TOKENS), LABELS) for _ in LOSSES]
    np.testing.assert_allclose(losses, LOSSES, rtol=1e-4)


def test_its_loops_run(module):
    x = waves((3, 4), 0)
    rows = gs.testing.interpret(module, "in_loops", x, [2, 0])
    np.testing.assert_allclose(rows, np.exp(x[[2, 0]]).sum(1), rtol=1e-6)
