"""A training step of real pretrained models, in gradsmith and in eager PyTorch.

    python benchmarks/models.py [--models distilgpt2,distilgpt2-lora,resnet50] [--rounds 3]

Each measurement is a fresh process with an empty compilation cache; rounds interleave the systems.
Dropout is off, so that the losses can be compared. Memory is the resident peak over the timed
steps, above the level before the model was loaded. The models download on first use.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from compare import reset_peak_memory, status_mb
from systems import SYSTEMS
from torch import Tensor, nn
from torch.nn import functional as F
from workloads import WARM_UP

import gradsmith as gs

RANK, ADAPTED = 8, ("c_attn", "c_proj", "c_fc")
MODELS = ("distilgpt2", "distilgpt2-lora", "resnet50")


class Adapted(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer, (inputs, outputs) = layer, layer.weight.shape
        self.down = nn.Parameter(torch.randn(inputs, RANK) / math.sqrt(inputs))
        self.up = nn.Parameter(torch.zeros(RANK, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) + x @ self.down @ self.up


def load(name: str) -> tuple[Any, Tensor, Tensor]:
    torch.manual_seed(0)
    if name == "resnet50":
        model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        return model.train(), torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    return model.eval(), *torch.randint(50257, (2, 4, 128))


def with_torch(name: str) -> Callable[[], float]:
    model, x, y = load(name)
    if name == "distilgpt2-lora":
        model.requires_grad_(False)
        for parent in list(model.modules()):
            for child in (each for each in ADAPTED if hasattr(parent, each)):
                setattr(parent, child, Adapted(getattr(parent, child)))
    if name == "resnet50":
        model = model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), 1e-5, 0.9, fused=True)
    else:
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x).logits.flatten(0, -2), y.flatten())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def with_gradsmith(name: str) -> Callable[[], float]:
    model, x, y = load(name)
    backbone = gs.from_torch(model, (x,))
    if name == "distilgpt2-lora":
        backbone = gs.transform.LoRA([f"*.{each}" for each in ADAPTED], RANK)(backbone)
    optimizer = (
        gs.optimizer.MomentumSGD(1e-5, 0.9) if name == "resnet50" else gs.optimizer.AdamW(1e-5)
    )
    trainer = None

    def step() -> float:
        nonlocal trainer, backbone
        if trainer is None:
            loss = gs.loss.CrossEntropyLoss(axis=-1)
            trainer, backbone = gs.Trainer.create(backbone, loss, optimizer), None
        return float(trainer.update(x.numpy(), y.numpy()))

    return step


def measure(system: str, name: str) -> dict[str, float]:
    SYSTEMS[system]("warm_up", WARM_UP).step(0)
    _ = hf.GPT2LMHeadModel, hf.ResNetForImageClassification  # their code counts against nobody
    reset_peak_memory()
    before = status_mb("VmRSS")
    step = {"torch": with_torch, "gradsmith": with_gradsmith}[system](name)
    times, losses = [], []
    for index in range(6):
        start = time.perf_counter()
        losses.append(step())
        times.append(time.perf_counter() - start)
        if index == 0:
            reset_peak_memory()
    held, typical = status_mb("VmHWM") - before, statistics.median(times[1:])
    return {"step_ms": typical * 1e3, "first_s": times[0], "held_mb": held, "loss": losses[0]}


def in_child(system: str, name: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, sys.argv[0], "--child", system, name]
        env = os.environ | {"GRADSMITH_CACHE_DIR": cache}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(*args.child)))
        return
    print(f"{'model':17}{'system':11}{'step ms':>10}{'first s':>10}{'held MB':>10}")
    for name in args.models.split(","):
        rounds = [
            {s: in_child(s, name) for s in ("torch", "gradsmith")} for _ in range(args.rounds)
        ]
        theirs, ours = (
            {key: statistics.median(each[system][key] for each in rounds) for key in figures}
            for system, figures in rounds[0].items()
        )
        if not math.isclose(ours["loss"], theirs["loss"], rel_tol=1e-3):
            sys.exit(f"{name}: the loss {ours['loss']} differs from PyTorch's {theirs['loss']}")
        for system, row in (("torch", theirs), ("gradsmith", ours)):
            print(
                f"{name:17}{system:11}"
                + "{step_ms:10.0f}{first_s:10.1f}{held_mb:10.0f}".format(**row)
            )
        speed, memory = theirs["step_ms"] / ours["step_ms"], ours["held_mb"] / theirs["held_mb"]
        print(
            f"{name:17}gradsmith is {speed:.2f}x the speed, in {memory:.0%} of the memory",
            flush=True,
        )


if __name__ == "__main__":
    main()
