"""A trace is found on disk only if nothing that it depends on has changed."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import gradsmith as gs
from gradsmith.capture import cache
from gradsmith.capture.trace import StepTrace
from tests.capture.twins import assert_alike, contents

SOURCE = """
import os
import numpy as np
import torch
from torch import nn

SCALE, TABLE, OFFSETS = 2.0, {"shift": 1.0}, np.array([1.0, 2.0, 3.0], "float32")
model = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(0.1), nn.Linear(3, 3))
optimizer = torch.optim.Adam(model.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
log = {"steps": 0, "lines": []}

def shifted(x, extra=0.0):
    return x + TABLE["shift"] + extra + torch.from_numpy(OFFSETS)

def step(x):
    optimizer.zero_grad()
    loss = shifted(model(x) * SCALE).square().mean() * float(os.environ.get("STEP_FACTOR", 1))
    if x.sum() > 0:
        loss = loss / 2
    loss.backward()
    optimizer.step()
    scheduler.step()
    log["steps"] += 1
    log["lines"].append(f"{loss:.2f}")
    return {"loss": loss.item(), "positive": x[x > 0]}
"""


class Project:
    """A user's file, which each run loads anew as another process would."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.patch, self.traces, run = folder, monkeypatch, 0, StepTrace.run

        def counted(*args):
            self.traces += 1
            return run(*args)

        monkeypatch.setattr(StepTrace, "run", counted)
        monkeypatch.setattr(cache, "LEAST_NODES", 0)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.syspath_prepend(folder)

    def _run(self, source, change, decorator, signs, seed):
        (self.folder / "cached_step.py").write_text(source)
        sys.modules.pop("cached_step", None)
        importlib.invalidate_caches()
        torch.manual_seed(seed)
        code = importlib.import_module("cached_step")
        change(code)
        step = decorator(code.step)
        results = [step(sign * torch.rand(4, 3)) for sign in signs]
        return contents([results, code.model, code.optimizer, code.log])

    def misses(self, source=SOURCE, change=lambda code: None, signs=(1, 1), seed=0):
        """Whether a run is traced. Either way, it must leave what eager mode does."""
        before = self.traces
        found = self._run(source, change, gs.jit, signs, seed)
        assert_alike(found, self._run(source, change, lambda function: function, signs, seed))
        return self.traces > before


@pytest.fixture
def project(tmp_path, monkeypatch):
    yield Project(tmp_path, monkeypatch)
    sys.modules.pop("cached_step", None)


def test_an_equal_step_is_found_and_brings_its_own_tensors(project):
    assert [project.misses(seed=seed) for seed in (0, 1)] == [True, False]


def test_a_stored_path_is_checked_against_the_data(project):
    project.misses()
    assert project.misses(signs=(-1, 1))
    assert not project.misses(signs=(-1, 1))


CHANGES = {
    "a global": lambda code, patch: setattr(code, "SCALE", 3.0),
    "an entry": lambda code, patch: code.TABLE.update(shift=2.0),
    "an array": lambda code, patch: code.OFFSETS.fill(5),
    "a default": lambda code, patch: setattr(code.shifted, "__defaults__", (1.0,)),
    "a function": lambda code, patch: setattr(code, "shifted", eval("lambda x: x - 1")),
    "a layer's setting": lambda code, patch: setattr(code.model[1], "negative_slope", 0.5),
    "what trains": lambda code, patch: code.model[0].requires_grad_(False),
    "a hook": lambda code, patch: code.model[1].register_forward_hook(lambda _, x, y: y * 2),
    "the optimizer": lambda code, patch: code.optimizer.param_groups[0].update(amsgrad=True),
    "the environment": lambda code, patch: patch.setenv("STEP_FACTOR", "3"),
    "a function of PyTorch": lambda code, patch: patch.setattr(
        nn.functional, "leaky_relu", lambda x, *_: -x
    ),
    "a method of PyTorch": lambda code, patch: patch.setattr(
        nn.LeakyReLU, "forward", lambda _, x: x * x
    ),
}


def test_a_change_is_a_miss(project, monkeypatch):
    for name, change in CHANGES.items():
        project.misses(signs=[1])
        assert not project.misses(signs=[1]), name
        with monkeypatch.context() as patch:
            assert project.misses(change=lambda x, f=change: f(x, patch), signs=[1]), name


def test_an_edited_file_is_a_miss(project):
    project.misses(signs=[1])
    assert project.misses(SOURCE.replace("loss / 2", "loss / 4"), signs=[1])


LLAMA = """
import peft, torch, transformers as hf
import gradsmith as gs
from gradsmith.capture import cache, trace
run, cache.LEAST_NODES = trace.StepTrace.run, 0
trace.StepTrace.run = lambda *args: print("miss") or run(*args)
torch.manual_seed(0)
config = hf.LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
)
model = peft.get_peft_model(hf.LlamaForCausalLM(config), peft.LoraConfig())
optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 0.1)

@gs.jit
def step(ids):
    optimizer.zero_grad()
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    return loss.item()

print(*(step(torch.arange(10).view(2, 5)) for _ in range(3)))
"""


@pytest.mark.slow
def test_another_process_finds_a_library_s_step(tmp_path):
    def run(seed):
        env = os.environ | {"GRADSMITH_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", LLAMA], env=env, text=True).split()

    cold, warm = run("1"), run("2")
    assert cold[0] == "miss" and cold[-3:] == warm
    assert float(warm[-1]) < float(warm[0])
