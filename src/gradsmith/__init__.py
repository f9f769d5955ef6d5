"""gradsmith compiles a model, a loss and an optimizer into one native training step."""

from importlib import import_module
from typing import Any

from gradsmith.errors import Error
from gradsmith.ir import Function, IRModule, TensorType, Var, const
from gradsmith.ops import op
from gradsmith.ops.composite import composite
from gradsmith.ops.definition import register_gradient

__version__ = "0.1.0"

TensorStructInfo = TensorType

# Loaded on first use, so that importing gradsmith does not load LLVM.
_LAZY = {
    "AppendLoss": "passes.append_loss",
    "BlockBuilder": "ir.builder",
    "ParallelConfig": "passes.mesh",
    "SetupTrainer": "training.setup",
    "Trainer": "training.trainer",
    "VirtualMachine": "runtime.machine",
    "array": "runtime.arrays",
    "assert_structural_equal": "ir.equality",
    "compile": "runtime.machine",
    "cpu": "runtime.machine",
    "from_onnx": "frontends.onnx",
    "from_torch": "frontends.torch",
    "load_module": "training.module_files",
    "parse": "script",
    "save_module": "training.module_files",
    "save_onnx": "frontends.onnx",
    "set_num_threads": "runtime.threads",
    "structural_equal": "ir.equality",
    "to_graphviz": "script.graphviz",
    "well_formed": "ir.verifier",
}
_LAZY_MODULES = {
    "loss": "training.loss",
    "optimizer": "training.optimizer",
    "schedule": "training.schedule",
    "script": "script",
    "testing": "testing",
    "training": "training",
    "transform": "transform",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        found = import_module(f"gradsmith.{_LAZY_MODULES[name]}")
    elif name in _LAZY:
        found = getattr(import_module(f"gradsmith.{_LAZY[name]}"), name)
    else:
        raise AttributeError(f"module 'gradsmith' has no attribute {name!r}")
    globals()[name] = found
    return found
