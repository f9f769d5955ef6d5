"""ONNX models in, and out again with their trained weights."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, Protocol

from gradsmith.frontends.extras import require_extra
from gradsmith.ir import IRModule

if TYPE_CHECKING:
    from gradsmith.frontends.dynamic import Dynamic
    from gradsmith.frontends.onnx.loading import ModelOrPath

__all__ = ["from_onnx", "save_onnx"]


class _Trained(Protocol):
    def export_params(self) -> Mapping[str, Any]: ...
    def export_states(self) -> Mapping[str, Any]: ...


def from_onnx(model_or_path: ModelOrPath, dynamic: Dynamic | None = None) -> IRModule:
    """A module whose `backbone` computes an ONNX model, given as a path, bytes or a `ModelProto`.

    Floating initializers other than scalars and masks become parameters under their own names, and
    batch norm's running statistics become states. Dynamic axes stay symbolic, and a model for one
    row takes a batch of any size if its rows are independent. `dynamic={"ids": {1: "seq"}}` names
    other axes, and `{0: None}` keeps an input at one row.
    """
    require_extra("onnx", "ONNX")
    from gradsmith.frontends.onnx.importer import import_model
    from gradsmith.frontends.onnx.loading import load_model

    return import_model(load_model(model_or_path), dynamic)


def save_onnx(
    model_or_path: ModelOrPath, weights: _Trained | Mapping[str, Any], path: str | PathLike[str]
) -> None:
    """Write the model to `path` with new `weights`: a trainer's, or arrays by initializer name.

    `path` may be the model's own. It holds either its old contents or the whole new model.
    """
    require_extra("onnx", "ONNX")
    from gradsmith.frontends.onnx.saving import save_model

    if hasattr(weights, "export_params") and hasattr(weights, "export_states"):
        weights = {**weights.export_params(), **weights.export_states()}
    save_model(model_or_path, weights, path)
