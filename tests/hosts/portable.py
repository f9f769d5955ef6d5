"""A pytest plugin that leaves the tests which need only Python: `pytest -p tests.hosts.portable`.

They run on two threads. A test is skipped when it first uses a reference that is not installed.
"""

import builtins
import os
from importlib.util import find_spec
from pathlib import Path

import pytest

_REFERENCES = ("torch", "torchmetrics", "transformers", "peft", "onnxruntime", "sklearn", "tqdm")
_ABSENT = {name for name in (*_REFERENCES, "matplotlib", "gymnasium") if not find_spec(name)}
# These are all about PyTorch, or need MPI, a C toolchain or everything that the manual shows.
_LEFT_OUT = {
    Path(__file__).parents[1] / name
    for name in (
        "capture", "dynamo", "frontends/torch", "distributed", "examples", "test_manual.py",
        "export/test_code.py", "export/test_examples.py", "export/test_library.py",
        "export/test_toolchains.py", "cli/finetune/test_run.py", "cli/finetune/test_tokens.py",
        "training/pretrained", "relax/legalize/test_legalize_ops.py",
    )
}  # fmt: skip
_import = builtins.__import__


class _Absent:
    """It stays out of sys.modules, where gradsmith would take it for the library."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        pytest.skip(f"needs {self._name}", allow_module_level=True)


def _import_or_stand_in(name, globals=None, locals=None, fromlist=(), level=0):
    package = name.partition(".")[0]
    if package in _ABSENT and (globals or {}).get("__name__", "").startswith(("tests", "bench")):
        return _Absent(package)
    return _import(name, globals, locals, fromlist, level)


def pytest_sessionstart():
    builtins.__import__ = _import_or_stand_in
    os.environ["OMP_NUM_THREADS"] = "2"


def pytest_ignore_collect(collection_path):
    return collection_path in _LEFT_OUT or None
