"""The routines that run a backbone in inference mode: prediction and evaluation."""

from collections.abc import Mapping

from gradsmith.ir import Expr, Graph, Origin, TensorType, Tuple, Var, const, located
from gradsmith.ops import op
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.passes.attention import recognise_attention
from gradsmith.passes.chains import recognise_chains
from gradsmith.passes.mode import set_mode
from gradsmith.training.accuracy import count_correct
from gradsmith.training.backbone import Backbone
from gradsmith.training.objective import Objective
from gradsmith.training.step import (
    TOTALS,
    Routine,
)

_IN_LOSS = Origin(layer="loss")


def predict_routine(backbone: Backbone) -> Routine:
    weights = {var: var.name_hint for var in (*backbone.params, *backbone.states)}
    predictions = backbone.predictions
    result = predictions[0] if len(predictions) == 1 else Tuple(predictions)
    result = _for_inference(result)
    return Routine(Graph((*backbone.inputs, *weights), result), weights, {})


def _for_inference(result: Expr) -> Expr:
    return recognise_chains(recognise_attention(set_mode(result, False, None)))


def evaluate_routine(
    backbone: Backbone, objective: Objective, weights: Mapping[Var, str]
) -> Routine:
    totals = Var("totals", TensorType((len(TOTALS),), "float64"))
    with located(_IN_LOSS):
        numerator, count = objective.terms(backbone.predictions, pooled=True)
        terms = [numerator, const(0.0) if count is None else count]
        terms += count_correct(objective, backbone.predictions[0])
        sums = totals + op.stack([as_dtype_of(term, "float64") for term in terms])
        pooled = [op.take(sums, const(index)) for index in (0, 1)]
        loss = objective.finish(pooled[0], None if count is None else pooled[1])
    result = _for_inference(Tuple([sums, loss]))
    params = (*backbone.inputs, *objective.targets, totals, *weights)
    return Routine(Graph(params, result), weights, {})
