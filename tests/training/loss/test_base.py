import numpy as np
import pytest

import gradsmith as gs
from gradsmith.ir import Call, postorder
from gradsmith.ops.composite import expand
from gradsmith.passes.autodiff.reverse import gradients
from tests.ops.nn.against_torch import run

ROWS, LABELS = gs.TensorType(("n", 5)), gs.TensorType(("n",), "int64")
WEIGHTS = gs.TensorType((5,))


def ops_of(function):
    return [value.op.name for _, value in function.bindings]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_plain_losses_emit_exactly_their_ops(reduction):
    last = [] if reduction == "none" else [reduction]
    assert ops_of(gs.loss.L1Loss(reduction)(ROWS, ROWS)) == ["subtract", "abs", *last]
    assert ops_of(gs.loss.MSELoss(reduction)(ROWS, ROWS)) == ["subtract", "multiply", *last]
    x, t, w = gs.Var("x", ROWS), gs.Var("t", LABELS), gs.Var("w", WEIGHTS)
    expected = gs.op.nn.nll_loss(gs.op.nn.log_softmax(x, axis=-1), t, w, reduction, 1)
    found = gs.loss.CrossEntropyLoss(reduction, 1)(ROWS, LABELS, WEIGHTS)
    gs.assert_structural_equal(found, gs.Function([x, t, w], expected))


def test_names():
    logits = gs.Var("logits", ROWS)
    function = gs.loss.CrossEntropyLoss()(logits, LABELS, weights=WEIGHTS)
    assert [param.name_hint for param in function.params] == ["logits", "targets", "weights"]
    assert function.params[0] is not logits
    assert "cross_entropy_loss" in gs.IRModule.from_expr(function)


def test_arrays_give_the_value():
    loss, x = gs.loss.MSELoss("sum"), np.array([1, 2], "float32")
    assert loss(x, np.array([0.0, 4.0])) == 5
    assert loss(x[::-1], np.array([0, 4], "int16")) == 13
    loss.reduction = "mean"
    assert loss(x, np.array([0.0, 4.0])) == 2.5


@pytest.mark.parametrize(
    "args", [(ROWS,), (ROWS, None), (ROWS, "n"), (ROWS, np.ones(5)), (1.0, 2.0), (LABELS, LABELS)]
)
def test_anything_else_is_a_type_error(args):
    with pytest.raises(TypeError) as caught:
        gs.loss.MSELoss()(*args)
    assert isinstance(caught.value, gs.Error)


@pytest.mark.parametrize(
    "config",
    [
        {"type": "L1Loss", "reduction": "batchmean"},
        {"type": "CrossEntropyLoss", "label_smoothing": 1.5},
        {"type": "HuberLoss", "delta": 0},
        {"type": "MaskedCrossEntropyLoss", "prob_floor": -1},
    ],
)
def test_a_bad_option_is_named(config):
    with pytest.raises(ValueError, match=list(config)[1]):
        gs.loss.build(config)


def test_targets_never_stretch_the_predictions():
    with pytest.raises(ValueError, match=r"\(n,\) do not fit predictions of \(n, 1\)"):
        gs.loss.MSELoss()(gs.TensorType(("n", 1)), gs.TensorType(("n",)))


@pytest.mark.parametrize("name", [n for n in gs.loss.__all__ if n[0].isupper() and n != "Loss"])
def test_target_types_fit_and_the_count_ignores_the_predictions(name):
    loss = gs.loss.build({"type": name, "parallel_config": None})
    predictions = [
        gs.Var("x", gs.TensorType(("n", 3, 5))) for _ in range(loss.num_backbone_outputs)
    ]
    types = loss.target_types(*(each.type for each in predictions))
    targets = [gs.Var(*item) for item in types.items()]
    assert loss(*predictions, **types).ret_type == gs.TensorType(())
    _, count = loss.terms(*predictions, *targets)
    assert set(predictions).isdisjoint(postorder([count]))


def test_masked_cross_entropy_scatters_nothing():
    x, t, mask = gs.Var("x", ROWS), gs.Var("t", LABELS), gs.Var("mask", LABELS)
    loss = gs.loss.MaskedCrossEntropyLoss(1e-24)
    value = loss.finish(*loss.terms(x, t, mask))
    (gradient,) = gradients(value, [x])
    nodes = postorder([expand(gradient)])
    assert not any(isinstance(node, Call) and node.op is gs.op.scatter for node in nodes)


class Quartic(gs.loss.Loss):
    def __init__(self):
        super().__init__("quartic", 1)

    def unreduced(self, predictions, targets):
        return (predictions - targets) ** 4


class RelaxStyleQuartic(gs.loss.Loss):
    def __init__(self):
        super().__init__("quartic", 1)

    def __call__(self, predictions, targets):
        x, t = gs.Var("x", predictions), gs.Var("t", targets)
        return gs.Function([x, t], self._with_reduction((x - t) ** 4))


@pytest.mark.parametrize("loss", [Quartic(), RelaxStyleQuartic()])
def test_subclasses_get_terms(loss):
    assert loss.target_types(ROWS) == {"targets": ROWS}
    (value,) = run(lambda x, t: loss.finish(*loss.terms(x, t)), [[1.0, 2.0]], [[0.0, 0.0]])
    assert value == 8.5
