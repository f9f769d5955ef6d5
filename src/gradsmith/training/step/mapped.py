"""Frozen weights that a step reads in their files, in the dtype that they have there."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from gradsmith.ir import Array, Expr, IRModule, TensorType, Tuple, Var, rewrite
from gradsmith.ir.dtypes import HALVES
from gradsmith.runtime.mapped import sources_of
from gradsmith.training.step.backbone import Backbone
from gradsmith.training.step.routines import Step


def in_files(module: IRModule) -> dict[str, Array]:
    return {name: x.array for name, x in module.weights.items() if sources_of(x.array)}


def mappable(backbone: Backbone, arrays: Mapping[str, Array]) -> dict[str, str]:
    """The dtype, in its file, of each frozen weight that can stay there."""
    found, trainable = {}, set(backbone.trainable)
    for var in backbone.params:
        if var in trainable or (array := arrays.get(var.name_hint)) is None:
            continue
        dtype = array.dtype.name
        is_exact = dtype == var.dtype or (dtype in HALVES and var.dtype == "float32")
        if is_exact and array.shape == var.shape and not backbone.views_of(var.name_hint):
            found[var.name_hint] = dtype
    return found


def as_stored(backbone: Backbone, dtypes: dict[str, str]) -> Backbone:
    """`backbone` over parameters of these `dtypes`, which it widens as it reads them."""
    narrow = {
        var: Var(var.name_hint, TensorType(var.shape, dtypes[var.name_hint]))
        for var in backbone.params
        if dtypes.get(var.name_hint, var.dtype) != var.dtype
    }
    if not narrow:
        return backbone
    images: dict[Expr, Expr] = {var: new.astype(var.dtype) for var, new in narrow.items()}
    roots = Tuple(map(Tuple, (backbone.predictions, backbone.new_states, backbone.conditions)))
    predictions, new_states, conditions = (x.args for x in rewrite(roots, replace=images).args)
    return replace(
        backbone,
        params=tuple(narrow.get(var, var) for var in backbone.params),
        predictions=predictions,
        new_states=new_states,
        conditions=conditions,
    )


def with_mapped(step: Step, names: Collection[str] = ()) -> Step:
    """`step`, in which just the weights `names` are mapped."""
    entries = (entry._replace(mapped=entry.name in names) for entry in step.entries)
    return step._replace(entries=tuple(entries))
