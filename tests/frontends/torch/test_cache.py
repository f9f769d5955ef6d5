"""An import is found on disk only if nothing that it depends on has changed."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import gradsmith as gs
from gradsmith.frontends.torch import importer
from tests.frontends.torch.agreement import assert_agrees

SOURCE = """
import functools, os, time
import torch
from torch import nn
import cached_helpers as helpers

SCALE = 2.0
TABLE = {"shift": 1.0}
CALLED = False

def shifted(x, extra=0.0):
    return x + TABLE["shift"] + extra

class Net(nn.Module):
    power = 2

    def __init__(self):
        super().__init__()
        self.first, self.second, self.act = nn.Linear(3, 3), nn.Linear(3, 3), nn.LeakyReLU(0.1)
        self.options, self.kind = {"gain": [1.5]}, "wide"
        self.unread_hash, self.read_hash = hash(object()), 1
        self.register_buffer("table", torch.tensor([1.0, 2.0, 4.0]), persistent=False)
        self.register_buffer("saved", torch.rand(3))

    def forward(self, x, bonus=0.0):
        y = shifted(self.second(self.act(self.first(x))) * SCALE) ** self.power + bonus
        y = y * self.options["gain"][0] * self.table + self.saved * self.read_hash
        y = y + helpers.offset()
        return y * float(os.environ.get("NET_FACTOR", 1)) + getattr(helpers, self.kind + "_bias")
"""
HELPERS = "OFFSET = 0.5\nwide_bias = 0.25\n\ndef offset():\n    return OFFSET\n"


class Project:
    """A user's two files, and a count of the imports that were not found."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.patch, self.misses = folder, monkeypatch, 0
        self.example = {"x": torch.rand(4, 3)}
        convert = importer._from_model

        def counted(*args):
            self.misses += 1
            return convert(*args)

        monkeypatch.setattr(importer, "_from_model", counted)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.setenv("GRADSMITH_CACHE_DIR", str(folder / "cache"))
        monkeypatch.syspath_prepend(folder)
        self.write()

    def write(self, source=SOURCE, helpers=HELPERS):
        for name, text in (("cached_helpers", helpers), ("cached_net", source)):
            (self.folder / f"{name}.py").write_text(text)
            self.patch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        self.code = importlib.import_module("cached_net")
        self.model = self.code.Net().eval()

    def misses_now(self):
        """Whether importing is a miss. Either way, it must give what the model computes."""
        before = self.misses
        assert_agrees(gs.from_torch(self.model, self.example), self.model, self.example)
        return self.misses > before


@pytest.fixture
def project(tmp_path, monkeypatch):
    yield Project(tmp_path, monkeypatch)
    for name in ("cached_net", "cached_helpers"):
        sys.modules.pop(name, None)


def test_an_equal_model_is_found_and_brings_its_own_weights(project):
    assert project.misses_now()
    project.write()
    project.model.unread_hash += 1
    project.example = {"x": torch.rand(4, 3)}
    assert not project.misses_now()


CHANGES = {
    "the source file": lambda p: p.write(SOURCE.replace("+ bonus", "- bonus + 1")),
    "a file that it imports": lambda p: p.write(helpers=HELPERS.replace("n OFFSET", "n -OFFSET")),
    "a global": lambda p: setattr(p.code, "SCALE", 3.0),
    "an entry of a global": lambda p: p.code.TABLE.update(shift=2.0),
    "a global of another module": lambda p: setattr(p.code.helpers, "OFFSET", 4.0),
    "a global with a computed name": lambda p: setattr(p.code.helpers, "wide_bias", 4.0),
    "a default": lambda p: setattr(p.code.shifted, "__defaults__", (1.0,)),
    "a function with no file": lambda p: setattr(p.code, "shifted", eval("lambda x: x - 1")),
    "a class attribute": lambda p: setattr(p.code.Net, "power", 3),
    "the configuration": lambda p: p.model.options["gain"].insert(0, 2.5),
    "a layer's setting": lambda p: setattr(p.model.act, "negative_slope", 0.5),
    "a hash that it reads": lambda p: setattr(p.model, "read_hash", 2),
    "a layer": lambda p: setattr(p.model, "act", nn.Tanh()),
    "a constant buffer": lambda p: p.model.table.mul_(2),
    "a tie": lambda p: setattr(p.model.second, "weight", p.model.first.weight),
    "shared memory": lambda p: setattr(p.model.second.bias, "data", p.model.first.weight.data[0]),
    "what trains": lambda p: p.model.first.requires_grad_(False),
    "the mode": lambda p: p.model.train(),
    "a hook": lambda p: p.model.act.register_forward_hook(lambda _, x, y: y * 2),
    "an argument": lambda p: p.example.update(bonus=1.0),
    "the environment": lambda p: p.patch.setenv("NET_FACTOR", "3"),
    "a function of PyTorch": lambda p: p.patch.setattr(
        nn.functional, "leaky_relu", lambda x, *_: -x
    ),
    "a method of PyTorch": lambda p: p.patch.setattr(nn.LeakyReLU, "forward", lambda _, x: x * x),
    "PyTorch's version": lambda p: p.patch.setattr(torch, "__version__", "9.0"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_a_miss(project, change):
    gs.from_torch(project.model, project.example)
    CHANGES[change](project)
    if change == "shared memory":  # which the reference, a deep copy, would not share
        gs.from_torch(project.model, project.example)
        assert project.misses == 2
    else:
        assert project.misses_now()


def test_a_hook_on_every_module_is_a_miss(project):
    gs.from_torch(project.model, project.example)
    with nn.modules.module.register_module_forward_hook(
        lambda layer, x, y: y * 2 if isinstance(layer, nn.Linear) else None
    ):
        assert project.misses_now()


def test_another_version_of_any_library_is_a_miss(project, monkeypatch):
    installed = project.folder / "site-packages"
    (installed / "layers-1.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(installed)
    assert [project.misses_now(), project.misses_now()] == [True, False]
    (installed / "layers-1.0.dist-info").rename(installed / "layers-1.1.dist-info")
    assert project.misses_now()


@pytest.mark.parametrize(
    "offset",
    [
        "def offset():\n    return float(time.time() > 0)",
        "def offset():\n    with open(__file__) as file:\n        return len(file.read())",
        "def offset():\n    return eval('1.0')",
        "def offset():\n    global seen\n    seen = 1.0\n    return seen",
        "@functools.cache\ndef offset():\n    return 1.0",
    ],
    ids=["clock", "file", "eval", "assignment", "memo"],
)
def test_what_no_key_can_cover_is_imported_every_time(project, offset):
    project.write(helpers=f"import functools, time\nwide_bias = 0\n{offset}\n")
    assert [project.misses_now(), project.misses_now()] == [True, True]


def test_a_damaged_entry_costs_only_time(project):
    project.misses_now()
    for entry in (project.folder / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert [project.misses_now(), project.misses_now()] == [True, False]


LLAMA = """
import peft, torch, transformers as hf
import gradsmith as gs
from gradsmith.frontends.torch import importer
convert = importer._from_model
importer._from_model = lambda *args: print("miss") or convert(*args)
config = hf.LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
)
adapters = peft.LoraConfig(target_modules="all-linear")
model = peft.get_peft_model(hf.LlamaForCausalLM(config), adapters)
ids = torch.ones(2, 5, dtype=torch.int64)
print(len(gs.from_torch(model.eval(), {"input_ids": ids, "labels": ids}).script()))
"""


@pytest.mark.slow
def test_another_process_finds_a_library_s_model(tmp_path):
    pytest.importorskip("peft")

    def run(seed):
        env = os.environ | {"GRADSMITH_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", LLAMA], env=env, text=True).split()

    first, second = run("1"), run("2")
    assert first == ["miss", *second]
