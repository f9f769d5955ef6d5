import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch._dynamo.backends import registry


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    """The backend as pyproject.toml declares it, whatever an older install has recorded."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for name, value in project["entry-points"]["torch_dynamo_backends"].items():
        monkeypatch.setitem(registry._BACKENDS, name, EntryPoint(name, value, ""))
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
