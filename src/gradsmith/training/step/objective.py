"""One view of every kind of loss: its targets, and its value on one batch or on several."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

from gradsmith.errors import Error, InvalidTypeError, InvalidValueError, ShapeError
from gradsmith.ir import Dim, Expr, Function, Origin, TensorType, Type, Var, apply_graph
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.types import substitute_type
from gradsmith.ir.unify import unify
from gradsmith.ops import op
from gradsmith.ops.branches import without_conditions
from gradsmith.passes.loss_terms.decompose import SplitLoss, decompose_loss
from gradsmith.passes.loss_terms.dependence import rows_of
from gradsmith.training.loss import Loss
from gradsmith.training.step.backbone import Backbone
from gradsmith.training.step.torch_losses import is_from_torch, more_telling

LossLike: TypeAlias = Loss | Function | Callable[..., Any] | None
IN_LOSS = Origin(layer="loss")


@dataclass(frozen=True)
class Objective:
    """`loss` applied to the first `prediction_num` predictions and then `targets`."""

    loss: Loss | Callable[..., Expr]
    prediction_num: int
    targets: tuple[Var, ...]
    rows: Dim
    own_conditions: Callable[..., tuple[Expr, ...]] = lambda *args: ()  # of the loss's arguments

    def arguments(self, predictions: Sequence[Expr]) -> tuple[Expr, ...]:
        """What the loss is applied to. One that takes logits gets them, not probabilities."""
        first, *others = predictions[: self.prediction_num]
        if isinstance(self.loss, Loss):
            first = self.loss._logits(first)
        return (first, *others, *self.targets)

    def value(self, predictions: Sequence[Expr]) -> Expr:
        """The loss of one batch."""
        args = self.arguments(predictions)
        if not isinstance(self.loss, Loss):
            return _scalar(self.loss(*args))
        numerator, count = self.loss.terms(*args)
        return self.loss.finish(_scalar(numerator), count)

    def conditions(self, backbone: Backbone) -> tuple[Expr, ...]:
        """What must be checked for `value` and `decomposed` to be right."""
        return backbone.conditions + self.own_conditions(*self.arguments(backbone.predictions))

    def decomposed(self, backbone: Backbone, training: bool) -> SplitLoss:
        """The loss of a batch that comes in parts."""
        if not isinstance(self.loss, Loss) or not self.loss._declares_terms():
            arguments = (*backbone.inputs, *self.targets)
            value = self.value(backbone.predictions)
            return decompose_loss(value, arguments, backbone.params, backbone.trainable, training)
        numerator, count = self.loss.terms(*self.arguments(backbone.predictions))
        total, counted = (Var(name, TensorType((), "float64")) for name in ("total", "count"))
        dtype = _scalar(numerator).dtype
        if count is None:
            return SplitLoss({total: numerator}, self.loss.finish(total, None), dtype)
        shares = {total: numerator, counted: op.stop_gradient(count)}
        return SplitLoss(shares, self.loss.finish(total, counted), dtype)


def make_objective(
    backbone: Backbone, loss: LossLike, loss_args: Sequence[Type | Var] | None = None
) -> Objective:
    """`loss_args` has the types of the predictions and the targets. By default we infer them."""
    if is_from_torch(loss):
        return _torch_objective(backbone, loss, loss_args)
    if "torch" not in sys.modules or isinstance(loss, Loss | Function | type) or not callable(loss):
        return _own_objective(backbone, loss, loss_args)
    try:  # only calling a function shows which library's ops it uses
        objective = _own_objective(backbone, loss, loss_args)
        objective.loss(*objective.arguments(backbone.predictions))
        return objective
    except Exception as error:
        on_ours = error
    try:
        return _torch_objective(backbone, loss, loss_args)
    except Error as error:
        failure = more_telling(on_ours, error)
    raise failure


def _torch_objective(
    backbone: Backbone, loss: Any, loss_args: Sequence[Type | Var] | None
) -> Objective:
    from gradsmith.frontends.torch.loss import TorchLoss

    traced = TorchLoss(loss)
    predictions = backbone.predictions[: traced.predictions_taken(len(backbone.predictions))]
    names = [parameter.name for parameter in traced.arguments]
    names += [f"arg{index}" for index in range(len(names), len(predictions))]
    taken = [Var(name, x.type) for name, x in zip(names, predictions, strict=False)]
    if loss_args is None:
        targets = traced.inferred_targets(taken)
    else:
        targets = _declared_targets(predictions, _as_list(loss_args), names)
    graph = traced.graph([*taken, *targets])

    @cache  # so that the value and its conditions see the same random draws
    def applied(*args: Expr) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
        return without_conditions([apply_graph(graph, args)])

    return Objective(
        lambda *args: applied(*args)[0][0],
        len(predictions),
        targets,
        rows_of(backbone.inputs),
        lambda *args: applied(*args)[1],
    )


def _as_list(loss_args: Any) -> Sequence[Type | Var]:
    if not isinstance(loss_args, list | tuple):
        raise InvalidTypeError(f"loss_args must be a list of types, not {loss_args!r:.80}")
    return loss_args


def _own_objective(
    backbone: Backbone, loss: LossLike, loss_args: Sequence[Type | Var] | None
) -> Objective:
    predictions = backbone.predictions
    rows = rows_of(backbone.inputs)
    if loss is None:
        return Objective(lambda value: value, 1, (), rows)
    if isinstance(loss, type) or not (isinstance(loss, Function) or callable(loss)):
        raise InvalidTypeError(
            f"a loss is a Loss, a function or None, not {loss!r:.80}",
            hint="make an instance, as in gs.loss.CrossEntropyLoss()",
        )
    count = loss.num_backbone_outputs if isinstance(loss, Loss) else len(predictions)
    if count > len(predictions):
        raise InvalidValueError(
            f"the loss takes {count} predictions, but backbone returns {len(predictions)}"
        )
    predictions = predictions[:count]
    if isinstance(loss, Function):
        graph = loss.graph()
        targets = _declared_targets(predictions, graph.params, ())
        return Objective(lambda *args: apply_graph(graph, args), count, targets, rows)
    if loss_args is None:
        return Objective(loss, count, _inferred_targets(loss, predictions), rows)
    loss_args = _as_list(loss_args)
    if isinstance(loss, Loss):
        names = [param.name_hint for param in loss(*loss_args).params]
    else:
        names = [parameter.name for parameter in _parameters(loss)]
    return Objective(loss, count, _declared_targets(predictions, loss_args, names), rows)


def _scalar(value: Any) -> Expr:
    if not isinstance(value, Expr) or not isinstance(value.type, TensorType):
        raise InvalidTypeError(f"a loss must give one tensor made by ops, not {value!r:.80}")
    if value.ndim or not is_float(value.dtype):
        raise ShapeError(
            f"a loss to train on must be a floating scalar, but this one is {value.type}",
            hint="reduce it by a mean or a sum",
        )
    return value


def _declared_targets(
    predictions: Sequence[Expr], declared: Sequence[Type | Var], names: Sequence[str]
) -> tuple[Var, ...]:
    """The arguments after the predictions, in the backbone's names for dimensions."""
    count = len(predictions)
    if len(declared) < count:
        raise InvalidValueError(
            f"the loss has {len(declared)} arguments, too few for {count} predictions"
        )
    args = [
        each if isinstance(each, Var) else Var(names[i] if i < len(names) else f"arg{i}", each)
        for i, each in enumerate(declared)
    ]
    sizes = unify(
        [f"backbone's result for the loss's {arg}" for arg in args[:count]],
        [arg.type for arg in args[:count]],
        [prediction.type for prediction in predictions],
    )
    return tuple(Var(arg.name_hint, substitute_type(arg.type, sizes)) for arg in args[count:])


def _parameters(function: Callable[..., Expr]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _inferred_targets(
    loss: Loss | Callable[..., Expr], predictions: Sequence[Expr]
) -> tuple[Var, ...]:
    types = [prediction.tensor_type for prediction in predictions]
    if isinstance(loss, Loss):
        return tuple(Var(name, type_) for name, type_ in loss.target_types(*types).items())
    parameters = _parameters(loss)
    if len(parameters) < len(types):
        raise InvalidTypeError(
            f"the loss must take backbone's {len(types)} predictions and then its targets, but "
            f"has {len(parameters)} parameters"
        )
    wanted = [each for each in parameters[len(types) :] if each.default is each.empty]
    # A target without an annotation is like its prediction or, failing that, a label for it.
    like = [types[min(index, len(types) - 1)] for index in range(len(wanted))]
    guesses = [
        like,
        [TensorType(each.shape[:-1], "int64") for each in like],
        [TensorType(each.shape[:1] + each.shape[2:], "int64") for each in like],
    ]
    failures = []
    for guess in guesses:
        targets = tuple(
            Var(each.name, each.annotation if isinstance(each.annotation, TensorType) else type_)
            for each, type_ in zip(wanted, guess, strict=True)
        )
        try:
            loss(*predictions, *targets)
        except Error as error:
            failures.append(error)
        else:
            return targets
    failures[0].hint = "give the types of the loss's arguments as loss_args"
    raise failures[0]
