"""Each optimizer's rule against PyTorch, or against its paper's equations in NumPy."""

import numpy as np
import pytest
import torch

from gradsmith.training.optimizer import SGD, Adagrad, Adam, AdamW, Lion, MomentumSGD, Muon, RMSprop
from tests.training.models import TorchMLP, assert_close, classifier, data

PLAIN = [
    (SGD, torch.optim.SGD, {"lr": 0.1}),
    (MomentumSGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}),
    (Adam, torch.optim.Adam, {"lr": 0.01}),
    (AdamW, torch.optim.AdamW, {"lr": 0.01}),
    (RMSprop, torch.optim.RMSprop, {"lr": 0.01}),
    (Adagrad, torch.optim.Adagrad, {"lr": 0.05}),
]
VARIED = [
    (
        Adagrad,
        torch.optim.Adagrad,
        {"lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 0.3},
    ),
    (SGD, torch.optim.SGD, {"lr": 0.1, "weight_decay": 0.1}),
    (
        MomentumSGD,
        torch.optim.SGD,
        {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
    ),
    (Adam, torch.optim.Adam, {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    (
        RMSprop,
        torch.optim.RMSprop,
        {"lr": 0.01, "alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1},
    ),
]
CASES = [(*case, "float32") for case in PLAIN] + [(*case, "float64") for case in PLAIN + VARIED]


@pytest.mark.parametrize(("ours", "theirs", "options", "dtype"), CASES)
def test_twenty_steps_match_pytorch(ours, theirs, options, dtype):
    trainer, twin = classifier(ours(**options), dtype), TorchMLP(dtype)
    optimizer = theirs(twin.params.values(), **options)
    for step in range(20):
        batch = data(9, dtype, seed=step)
        assert float(trainer.update(*batch)) == pytest.approx(twin.backward(*batch), rel=1e-4)
        optimizer.step()
    assert_close(trainer.export_params(), twin.arrays(), 1e-8 if dtype == "float64" else 1e-4)


def follow(optimizer, rule):
    """Train beside `rule(p, g, memory, t)`, which updates NumPy arrays in place."""
    trainer, twin = classifier(optimizer, "float64"), TorchMLP("float64")
    memory = {name: {"m": 0, "v": 0} for name in twin.params}
    for step in range(1, 21):
        batch = data(9, "float64", seed=step)
        trainer.update(*batch)
        twin.backward(*batch)
        for name, array in twin.arrays().items():
            rule(array, twin.params[name].grad.numpy(), memory[name], step)
    assert_close(trainer.export_params(), twin.arrays(), 1e-8)


def test_dampening_applies_from_the_first_step_and_allows_nesterov():
    def rule(p, g, memory, _):
        memory["v"] = 0.9 * memory["v"] + 0.7 * g
        p -= 0.1 * (g + 0.9 * memory["v"])

    follow(MomentumSGD(0.1, 0.9, dampening=0.3, nesterov=True), rule)


def test_lion():
    def rule(p, g, memory, _):
        p -= 0.01 * (np.sign(0.9 * memory["m"] + 0.1 * g) + 0.2 * p)
        memory["m"] = 0.99 * memory["m"] + 0.01 * g

    follow(Lion(0.01, weight_decay=0.2), rule)


def test_muon_maps_singular_values_and_leaves_vectors_to_adamw():
    def rule(p, g, memory, t):
        p *= 1 - 0.02 * 0.1
        if p.ndim == 1:
            memory["m"], memory["v"] = (
                0.9 * memory["m"] + 0.1 * g,
                0.999 * memory["v"] + g * g / 1e3,
            )
            p -= 0.02 * memory["m"] / (1 - 0.9**t) / (np.sqrt(memory["v"] / (1 - 0.999**t)) + 1e-8)
            return
        memory["m"] = 0.95 * memory["m"] + g
        u, s, vt = np.linalg.svd(g + 0.95 * memory["m"], full_matrices=False)
        s /= np.linalg.norm(s)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        p -= 0.02 * max(1, p.shape[0] / p.shape[1]) ** 0.5 * (u * s) @ vt

    follow(Muon(0.02), rule)


def test_muon_is_pytorchs_up_to_its_bfloat16():
    options = {"lr": 0.02, "adjust_lr_fn": "match_rms_adamw"}
    trainer, twin = classifier(Muon(**options), trainable="a.weight"), TorchMLP()
    optimizer = torch.optim.Muon([twin.params["a.weight"]], **options)
    for step in range(3):
        trainer.update(*data(32, seed=step))
        twin.backward(*data(32, seed=step))
        optimizer.step()
    assert_close(trainer.export_params(), twin.arrays(), 2e-3)
