"""gradsmith compiles a model, a loss and an optimizer into one native training step."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradsmith.errors import Error
from gradsmith.ir import Function, IRModule, TensorType, Var, const
from gradsmith.ops import op
from gradsmith.ops.composite import composite
from gradsmith.ops.definition import register_gradient
from gradsmith.ops.gradient import grad

if TYPE_CHECKING:
    from gradsmith import script as script
    from gradsmith import testing as testing
    from gradsmith import training as training
    from gradsmith import transform as transform
    from gradsmith.capture import jit as jit
    from gradsmith.distributed.config import ParallelConfig as ParallelConfig
    from gradsmith.frontends.onnx import from_onnx as from_onnx
    from gradsmith.frontends.onnx import save_onnx as save_onnx
    from gradsmith.frontends.torch import from_torch as from_torch
    from gradsmith.ir.module.builder import BlockBuilder as BlockBuilder
    from gradsmith.ir.module.equality import assert_structural_equal as assert_structural_equal
    from gradsmith.ir.module.equality import structural_equal as structural_equal
    from gradsmith.ir.module.verifier import well_formed as well_formed
    from gradsmith.relax.append_loss import AppendLoss as AppendLoss
    from gradsmith.relax.setup_trainer import SetupTrainer as SetupTrainer
    from gradsmith.relax.vm import VirtualMachine as VirtualMachine
    from gradsmith.relax.vm import compile as compile
    from gradsmith.relax.vm import cpu as cpu
    from gradsmith.runtime.arrays import array as array
    from gradsmith.runtime.threads.pool import set_num_threads as set_num_threads
    from gradsmith.script import parse as parse
    from gradsmith.script.graphviz import to_graphviz as to_graphviz
    from gradsmith.training import loss as loss
    from gradsmith.training import optimizer as optimizer
    from gradsmith.training import schedule as schedule
    from gradsmith.training.files.modules import load_module as load_module
    from gradsmith.training.files.modules import save_module as save_module
    from gradsmith.training.pretrained import from_pretrained as from_pretrained
    from gradsmith.training.trainer import Trainer as Trainer

__version__ = "0.1.0"

TensorStructInfo = TensorType

# Loaded on first use, so that importing gradsmith does not load LLVM.
_LAZY = {
    "capture": ["jit"],
    "distributed.config": ["ParallelConfig"],
    "frontends.onnx": ["from_onnx", "save_onnx"],
    "frontends.torch": ["from_torch"],
    "ir.module.builder": ["BlockBuilder"],
    "ir.module.equality": ["assert_structural_equal", "structural_equal"],
    "ir.module.verifier": ["well_formed"],
    "relax.append_loss": ["AppendLoss"],
    "relax.setup_trainer": ["SetupTrainer"],
    "relax.vm": ["VirtualMachine", "compile", "cpu"],
    "runtime.arrays": ["array"],
    "runtime.threads.pool": ["set_num_threads"],
    "script": ["parse"],
    "script.graphviz": ["to_graphviz"],
    "training": ["loss", "optimizer", "schedule"],
    "training.files.modules": ["load_module", "save_module"],
    "training.pretrained": ["from_pretrained"],
    "training.trainer": ["Trainer"],
}
_HOMES = {name: module for module, names in _LAZY.items() for name in names}
_SUBPACKAGES = ("script", "testing", "training", "transform")

__all__ = [
    "Error", "Function", "IRModule", "TensorStructInfo", "TensorType", "Var", "composite", "const",
    "grad", "op", "register_gradient",
]  # fmt: skip
__all__ += [*_HOMES, *_SUBPACKAGES]


def __dir__() -> list[str]:
    return sorted(__all__)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        found = import_module(f"gradsmith.{name}")
    elif name in _HOMES:
        found = getattr(import_module(f"gradsmith.{_HOMES[name]}"), name)
    else:
        raise AttributeError(f"module 'gradsmith' has no attribute {name!r}")
    globals()[name] = found
    return found
