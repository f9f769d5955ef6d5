"""The routines that run a backbone in inference mode: prediction and evaluation."""

from collections.abc import Sequence

import numpy as np

from gradsmith.ir import Array, Call, Expr, Graph, Tuple, TupleItem, Var, const, located, postorder
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.graph import field
from gradsmith.ir.routine import Role, Routine, StateVar
from gradsmith.ops import op
from gradsmith.ops.branches import provided
from gradsmith.ops.composite import Composite, body_of, expand
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.passes.mode import set_mode
from gradsmith.passes.simplify import simplify
from gradsmith.runtime.program import Program
from gradsmith.training.step.accuracy import count_correct
from gradsmith.training.step.backbone import Backbone
from gradsmith.training.step.objective import IN_LOSS, Objective
from gradsmith.training.step.routines import INTEGER, PREDICTIONS, SEED, TOTALS

# Training folds the number of its call into the seed, so a negative one starts another stream.
_PREDICTION_STREAM = -1
_EVALUATION_KEY = 0
_TOTALS = "totals"


def predict_routine(backbone: Backbone) -> Routine:
    """The predictions. It writes only if the model draws noise or changes a state in inference."""
    seed, calls = Var(SEED, INTEGER), Var(PREDICTIONS, INTEGER)
    key = op.random.fold_in(op.random.fold_in(seed, _PREDICTION_STREAM), calls)
    result, *states = set_mode(Tuple([_result(backbone), *backbone.new_states]), False, key).args
    changed = _changed(backbone.states, states) if backbone.predict_updates_states else {}
    reads = _weights(backbone)
    writes = {var.name_hint: _kept_finite(var, new) for var, new in changed.items()}
    if key in postorder([result, *writes.values()]):
        reads |= {seed: SEED, calls: PREDICTIONS}
        writes[PREDICTIONS] = calls + 1
    return Routine(Graph((*backbone.inputs, *reads), result), reads, writes)


def with_noise_entries(entries: Sequence[StateVar], predict: Routine) -> tuple[StateVar, ...]:
    """`entries`, and those that `predict` draws its noise from."""
    names = {entry.name for entry in entries}
    added = [x for x in (SEED, PREDICTIONS) if PREDICTIONS in predict.writes and x not in names]
    return (*entries, *(StateVar(name, INTEGER, Role.RANDOM) for name in added))


def infer_routine(backbone: Backbone) -> Routine:
    """The predictions as evaluation sees them: with one fixed draw of noise, changing nothing."""
    return _evaluation(backbone, (), _result(backbone))


def evaluate_routine(backbone: Backbone, objective: Objective) -> Routine:
    """The loss's totals take the places in TOTALS that accuracy leaves, and then further ones."""
    with located(IN_LOSS):
        split = objective.decomposed(backbone, training=False)
        sizes = [int(var.tensor_type.size) for var in split.shares]
        shares = [op.reshape(as_dtype_of(x, "float64"), (-1,)) for x in split.shares.values()]
        at = TOTALS.index("correct")
        own = op.concat([*shares, op.zeros((max(at - sum(sizes), 0),), "float64")])
        verdicts = op.stack([x.astype("float64") for x in count_correct(objective, backbone)])
        added = op.concat([_cut(own, 0, at), verdicts, _cut(own, at)])
        totals = Var(_TOTALS, added.type)
        sums = provided(objective.conditions(backbone), totals + added)
        own = op.concat([_cut(sums, 0, at), _cut(sums, len(TOTALS))])
        ends = np.cumsum(sizes).tolist()
        places = zip(split.shares, sizes, ends, strict=True)
        loss = split.of([op.reshape(_cut(own, end - n, end), x.shape) for x, n, end in places])
    return _evaluation(backbone, (*objective.targets, totals), Tuple([sums, loss]))


def zero_totals(evaluate: Program) -> Array:
    """The totals of no batches, for the compiled `evaluate_routine`."""
    totals = next(x for x in reversed(evaluate.given.arguments) if x.name_hint == _TOTALS)
    return np.zeros(int(totals.shape[0]))


def _cut(vector: Expr, start: int, stop: int | None = None) -> Expr:
    size = (vector.shape[0] if stop is None else stop) - start
    return op.slice(vector, [start], [size], [1])


def _weights(backbone: Backbone) -> dict[Var, str]:
    return {var: var.name_hint for var in (*backbone.params, *backbone.states)}


def _result(backbone: Backbone) -> Expr:
    predictions = backbone.predictions
    result = predictions[0] if len(predictions) == 1 else Tuple(predictions)
    return provided(backbone.conditions, result)


def _evaluation(backbone: Backbone, others: Sequence[Var], result: Expr) -> Routine:
    """A routine of the inputs and `others` that only reads the weights."""
    weights, result = _weights(backbone), set_mode(result, False, const(_EVALUATION_KEY, "int64"))
    return Routine(Graph((*backbone.inputs, *others, *weights), result), weights)


def _changed(states: Sequence[Var], values: Sequence[Expr]) -> dict[Var, Expr]:
    """The new values of those `states` that they may differ from."""
    # Most come straight out of a batch norm, which shows without expanding the model.
    rest = {var: x for var, x in zip(states, values, strict=True) if _passed_on(x) is not var}
    simple = simplify(expand(Tuple(rest.values()))).args
    return {var: rest[var] for var, x in zip(rest, simple, strict=True) if x is not var}


def _passed_on(x: Expr) -> Expr:
    if isinstance(x, TupleItem) and isinstance(call := x.args[0], Call):
        return field(body_of(call), x.index) if isinstance(call.op, Composite) else x
    return x


def _kept_finite(state: Var, new: Expr) -> Expr:
    """`new`, checked where it differs: a running minimum may start as infinity, and stay so."""
    if not is_float(state.dtype):
        return new
    is_same = op.equal(new, state)
    checked = op.check_finite(op.where(is_same, 0, new), f"the new value of {state}")
    return op.where(is_same, state, checked)
