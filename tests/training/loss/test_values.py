"""Every loss's value and gradients, against PyTorch and MindFormers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradsmith as gs
from gradsmith.ir import apply_graph
from gradsmith.passes.autodiff.reverse import gradients
from tests.ops.nn.against_torch import assert_matches_torch, normal, run

REFERENCE = json.loads((Path(__file__).parents[2] / "data" / "losses.json").read_text())["cases"]
X, Y, WEIGHTS = normal(5, 4), normal(5, 4, seed=1), np.array([0.5, 2, 1, 3])
PROBABILITIES = np.abs(Y) / np.abs(Y).sum(1, keepdims=True)
LABELS = np.array([3, -100, 0, 1, 3])
ONE_HOT = np.eye(4, dtype="int64")[[3, 2, 0, 1, 3]]


def applied(loss):
    return lambda *params: apply_graph(loss(*params).graph(), params)


def value_and_gradient(loss, *arrays):
    def both(*params):
        value = applied(loss)(*params)
        return value, *gradients(value, params[:1])

    return run(both, *arrays)


def reduced(losses, reduction):
    return losses if reduction == "none" else getattr(losses, reduction)()


# A class, its options, PyTorch's equivalent given the reduction as `r`, and the arguments.
CASES = {
    "l1": ("L1Loss", {}, lambda x, t, w, r: reduced((x - t).abs() * w, r), (X, Y, WEIGHTS)),
    "mse": ("MSELoss", {}, lambda x, t, r: F.mse_loss(x, t, reduction=r), (X, Y)),
    "huber": ("HuberLoss", {"delta": 0.7}, lambda x, t, r: F.huber_loss(x, t, r, 0.7), (X, Y)),
    "margin": (
        "MarginRankingLoss",
        {"margin": 0.3},
        lambda a, b, t, r: F.margin_ranking_loss(a, b, t, 0.3, reduction=r),
        (X, Y, np.where(normal(5, 4, seed=2) > 0, 1, -1)),
    ),
    "bce": (
        "BCEWithLogitsLoss",
        {"weight": WEIGHTS[::-1], "pos_weight": WEIGHTS},
        lambda x, t, r: F.binary_cross_entropy_with_logits(
            x, t, torch.tensor(WEIGHTS).flip(0), reduction=r, pos_weight=torch.tensor(WEIGHTS)
        ),
        (X, PROBABILITIES),
    ),
    "kl": ("KLDivLoss", {}, lambda x, t, r: F.kl_div(x, t, reduction=r), (X, PROBABILITIES)),
    "kl of logs": (
        "KLDivLoss",
        {"log_target": True},
        lambda x, t, r: F.kl_div(x, t, reduction=r, log_target=True),
        (X, Y),
    ),
    "categorical": (
        "CategoricalCrossEntropyLoss",
        {},
        lambda x, t, w, r: reduced(-x.log_softmax(1) * t * w, r),
        (X, ONE_HOT, WEIGHTS),
    ),
    "categorical ignoring": (
        "CategoricalCrossEntropyLoss",
        {"ignore_index": 3},
        lambda x, t, r: F.cross_entropy(x, t.argmax(1), ignore_index=3, reduction=r),
        (X, ONE_HOT),
    ),
    "one example": (
        "CrossEntropyLoss",
        {},
        lambda x, t, r: F.cross_entropy(x, t, reduction=r),
        (X[0], np.array(2)),
    ),
    "sequence": (
        "CrossEntropyLoss",
        {"axis": -1, "label_smoothing": 0.1, "ignore_index": 1},
        lambda x, t, r: F.cross_entropy(x.mT, t, ignore_index=1, reduction=r, label_smoothing=0.1),
        (normal(2, 3, 4), np.array([[0, 1, 3], [2, 2, 1]])),
    ),
}


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("case", CASES)
def test_matches_pytorch(case, reduction):
    name, options, theirs, arrays = CASES[case]
    loss = getattr(gs.loss, name)(reduction, **options)
    assert_matches_torch(
        applied(loss), lambda *a: theirs(*a, reduction), *arrays, symbolic=case != "bce"
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_cross_entropy_with_class_weights_and_ignored_labels(smoothing, reduction):
    assert_matches_torch(
        applied(gs.loss.CrossEntropyLoss(reduction, label_smoothing=smoothing)),
        lambda x, t, w: F.cross_entropy(x, t, w, reduction=reduction, label_smoothing=smoothing),
        normal(5, 4, 2),
        np.stack([LABELS, LABELS[::-1]], 1),
        WEIGHTS,
        symbolic=True,
        wrt=1,
    )


def test_batchmean():
    assert_matches_torch(
        applied(gs.loss.KLDivLoss("batchmean")),
        lambda x, t: F.kl_div(x, t, reduction="batchmean"),
        X,
        ONE_HOT.astype("float64"),
        wrt=1,
    )


@pytest.mark.parametrize("case", REFERENCE, ids=lambda case: case["loss"])
def test_matches_mindformers(case):
    loss = gs.loss.build({"type": case["loss"], **case["options"]})
    arrays = [np.array(each["data"], each["dtype"]) for each in case["inputs"]]
    value, gradient = value_and_gradient(loss, *arrays)
    np.testing.assert_allclose(value, case["value"], rtol=1e-6)
    np.testing.assert_allclose(gradient, case["gradient"], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("loss", "arrays"),
    [
        (gs.loss.CrossEntropyLoss(), (X, np.full(5, -100))),
        (gs.loss.CrossEntropyLoss(label_smoothing=0.1), (X, np.full(5, -100), WEIGHTS)),
        (gs.loss.MaskedCrossEntropyLoss(), (X, np.full(5, -1), np.zeros((1, 5), "bool"))),
        (gs.loss.MaskedMSELoss(), (X[None], Y[None], np.zeros((1, 5), "int32"))),
    ],
)
def test_a_mean_of_nothing_is_zero(loss, arrays):
    value, gradient = value_and_gradient(loss, *arrays)
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize(
    ("loss", "logits", "targets", "expected"),
    [
        (gs.loss.CrossEntropyLoss(), [0, 0, -np.inf], [1], np.log(2)),
        (gs.loss.CrossEntropyLoss(), [1e4, -1e4], [1], 2e4),
        (gs.loss.CrossEntropyLoss(label_smoothing=0.1), [0, -200], [0], 10),
        (gs.loss.SoftTargetCrossEntropy(), [0, 0, -np.inf], [[0.5, 0.5, 0]], np.log(2)),
        (gs.loss.CategoricalCrossEntropyLoss("sum"), [0, 0, -np.inf], [[0, 1, 0]], np.log(2)),
        (gs.loss.BCEWithLogitsLoss("sum"), [-np.inf, 1e4], [[False, False]], 1e4),
        (gs.loss.KLDivLoss("sum"), [-np.inf, -1], [[0, 1]], 1),
    ],
)
def test_extreme_logits_stay_finite(loss, logits, targets, expected):
    value, gradient = value_and_gradient(loss, np.array([logits], "float32"), targets)
    assert value == pytest.approx(expected, rel=1e-6)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_out_of_range(label):
    labels, message = np.array([0, 1, label, 2, 3]), f"label {label} is out of range for size 4"
    with pytest.raises(IndexError, match=message):
        value_and_gradient(gs.loss.CrossEntropyLoss(), X, labels)
    with pytest.raises(IndexError, match=message):
        value_and_gradient(gs.loss.MaskedCrossEntropyLoss(), X, labels, np.ones(5))


def test_half_precision_is_computed_in_float32():
    x, zeros = np.full((2, 3), 300, "float16"), np.zeros((2, 3), "float16")
    value, gradient = value_and_gradient(gs.loss.MSELoss(), x, zeros)
    np.testing.assert_array_equal(value, np.float32(90_000), strict=True)
    np.testing.assert_array_equal(gradient, np.full((2, 3), 100, "float16"), strict=True)
    value, _ = value_and_gradient(gs.loss.L1Loss(), x, zeros)
    np.testing.assert_array_equal(value, np.float16(300), strict=True)


@pytest.mark.parametrize(
    ("loss", "arrays"),
    [
        (gs.loss.MSELoss(), (X, Y)),
        (gs.loss.KLDivLoss("batchmean"), (X, PROBABILITIES)),
        (gs.loss.CrossEntropyLoss(), (X, LABELS)),
        (gs.loss.MaskedCrossEntropyLoss(), (X, LABELS, (LABELS > 0) * 0.5)),
        (gs.loss.MaskedMSELoss(), (X[:, None], Y[:, None], LABELS[:, None] > 0)),
    ],
)
def test_terms_of_unequal_batches_add_up_to_the_whole(loss, arrays):
    def pooled(*params):
        first, second = loss.terms(*params[::2]), loss.terms(*params[1::2])
        return loss.finish(first[0] + second[0], first[1] + second[1])

    parts = [part for each in arrays for part in (each[:2], each[2:])]
    np.testing.assert_allclose(run(pooled, *parts), run(applied(loss), *arrays), rtol=1e-12)
