"""Weights that are views of another: the trainer keeps only the base, and reads them from it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.ir import Expr, IRModule, Var
from gradsmith.names import listed
from gradsmith.ops import op
from gradsmith.ops.strided import VIEWS, StridedView

UNTIE = f'to keep them apart, make the trainer from module.with_attr("{VIEWS}", ())'


class TrainedApartError(InvalidValueError):
    """A stored run has separate values for weights that the model ties."""


def read_views(module: IRModule, params: Mapping[str, Var]) -> list[StridedView]:
    """The module's views, having checked that each lies inside a parameter that is no view."""
    rows = module.attrs.get(VIEWS, ())
    views = [_view(row, params) for row in (rows if isinstance(rows, list | tuple) else [rows])]
    names = [view.name for view in views]
    orders = {view.base: view.order for view in views}
    for view in views:
        if view.base in names or names.count(view.name) > 1 or view.order != orders[view.base]:
            raise InvalidValueError(f"the attribute {VIEWS} contradicts itself about {view.name}")
    return views


def _view(row: Any, params: Mapping[str, Var]) -> StridedView:
    match row:
        case [str(name), str(base), [*order], offset, [*shape], [*strides]] if (
            name in params
            and base in params
            and all(type(number) is int for number in (*order, offset, *shape, *strides))
        ):
            view = StridedView(
                name,
                base,
                tuple(order),
                offset,
                tuple(shape),
                tuple(strides),
                list(params).index(name),
            )
            is_typed = (params[name].shape, params[name].dtype) == (view.shape, params[base].dtype)
            if is_typed and view.fits([int(size) for size in params[base].shape]):
                return view
    raise InvalidValueError(f"the attribute {VIEWS} has {row!r:.80}, which is no view of a weight")


def tie(
    views: Sequence[StridedView], params: Mapping[str, Var], chosen: Collection[Var]
) -> tuple[dict[Expr, Expr], set[Var]]:
    """What replaces each tied parameter in the graph, and the parameters that then train.

    A gradient reaches a base only through those of its names that are `chosen` to train.
    """
    images: dict[Expr, Expr] = {}
    trainable = set(chosen) - {params[view.name] for view in views}
    for name in dict.fromkeys(view.base for view in views):
        base, own = params[name], [view for view in views if view.base == name]
        training = [view for view in own if params[view.name] in chosen]
        if training and base not in chosen:
            _require_whole(base, training)
            trainable.add(base)
            images[base] = op.stop_gradient(base)
        for view in own:
            is_held = base in trainable and view not in training
            images[params[view.name]] = view.expression(op.stop_gradient(base) if is_held else base)
    return images, trainable


def _require_whole(base: Var, training: Sequence[StridedView]) -> None:
    """An optimizer updates all of a parameter, so it would decay the part that is frozen."""
    covered = training[0].laid_out(np.zeros([int(size) for size in base.shape], bool))
    for view in training:
        view.of(covered)[...] = True
    if not covered.all():
        raise UnsupportedError(
            f"{listed(view.name for view in training)} cannot train while the rest of {base}, "
            "whose memory it shares, is frozen",
            hint=f"name {base} in trainable= too or, {UNTIE}",
        )
