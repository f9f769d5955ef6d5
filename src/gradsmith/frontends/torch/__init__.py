"""PyTorch models as backbones, by way of torch.export."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradsmith.frontends.extras import require_extra
from gradsmith.ir import IRModule

if TYPE_CHECKING:
    from gradsmith.frontends.dynamic import Dynamic

__all__ = ["from_torch"]


def from_torch(model: Any, example_inputs: Any = None, dynamic: Dynamic | None = None) -> IRModule:
    """A module whose `backbone` computes `model`, with copies of its weights.

    `example_inputs` is a tuple of positional arguments or a dict of keyword arguments. Axis 0 of
    each tensor is the symbolic "batch"; `dynamic={"ids": {1: "seq"}}` names other axes, and None
    in place of a name fixes one. An `ExportedProgram` needs no example: its sizes are as exported.
    """
    require_extra("torch", "PyTorch")
    from gradsmith.frontends.torch.attributes import attributes_of
    from gradsmith.frontends.torch.importer import import_model

    module = import_model(model, example_inputs, dynamic)
    attrs = {**module.attrs, **attributes_of(model, example_inputs)}
    return IRModule(module.functions, attrs, module.weights)
