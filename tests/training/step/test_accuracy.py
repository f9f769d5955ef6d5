import numpy as np
import pytest

import gradsmith as gs
from gradsmith import op
from gradsmith.ir import Tuple, symbol
from gradsmith.ir.dims import symbols_of
from gradsmith.ops.interpreter import evaluate
from gradsmith.training.step.accuracy import count_correct
from gradsmith.training.step.backbone import read_backbone
from gradsmith.training.step.objective import make_objective
from tests.training.models import backbone, var

SCORES = (
    np.random.default_rng(0).normal(size=(4, 3, 3)).astype("float32")
)  # no shape tells the axis


def on_axis_1(p, labels):
    return op.nn.nll_loss(op.nn.log_softmax(p, 1), labels)


def transposed(p, labels):
    return on_axis_1(op.permute_dims(p, (0, 2, 1)), labels)


@pytest.mark.parametrize(
    ("loss", "axis"),
    [
        (gs.loss.CrossEntropyLoss(), 1),
        (gs.loss.CrossEntropyLoss(axis=-1), 2),
        (gs.loss.CategoricalCrossEntropyLoss(), 2),
        (gs.loss.CategoricalCrossEntropyLoss(ignore_index=255), 1),
        (gs.loss.SoftTargetCrossEntropy(), 2),
        (gs.loss.MaskedCrossEntropyLoss(), 2),
        (on_axis_1, 1),
        (transposed, 2),
    ],
)
def test_accuracy_uses_the_class_axis_of_the_loss(loss, axis):
    x = var("x", ("n", 3, 3))
    parts = read_backbone(backbone([x], [], x * 1))
    objective = make_objective(parts, loss)
    labels = SCORES.argmax(axis)
    labels[0, 0] = (labels[0, 0] + 1) % 3
    if objective.targets[0].ndim == 3:
        labels = np.moveaxis(np.eye(3, dtype="float32")[labels], -1, axis)
    arrays = dict(
        zip((x, *objective.targets), (SCORES, labels, np.ones((4, 3), "float32")), strict=False)
    )
    sizes = dict.fromkeys(symbols_of([symbol("n")]), 4)
    counts = evaluate(Tuple(count_correct(objective, parts)), arrays, sizes)
    assert list(counts) == [11, 12]
