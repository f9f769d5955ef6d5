"""A loss summed over parts has the value and the gradient of the untouched graph on all rows."""

from itertools import pairwise

import numpy as np
import pytest

from gradsmith import grad, op
from gradsmith.errors import UnsupportedError
from gradsmith.ir import Tuple, const, symbol
from gradsmith.ir.dims import symbols_of
from gradsmith.ops.interpreter import evaluate
from gradsmith.passes.autodiff.expand import expand_gradients
from gradsmith.passes.autodiff.reverse import gradients
from gradsmith.passes.loss_terms.decompose import decompose_loss
from gradsmith.passes.mode import set_mode
from gradsmith.training.step.accumulation import Accumulation
from tests.training.models import var

RNG = np.random.default_rng(0)
X, T, W = RNG.normal(size=(12, 3)), RNG.normal(size=(12, 5)), RNG.normal(size=(3, 5))
Y = np.array([-100, -100, -100, -100, 0, -100, 2, -100, 4, 1, 3, 1])  # the first part has none
MASK = (Y >= 0)[:, None] * (RNG.random((12, 5)) < 0.8).astype(float)
CLASS_WEIGHTS = const([1, 2, 3, 4, 5], "float64")


class Batch:
    def __init__(self, rows):
        self.x, self.t, self.m = (
            var(name, (rows, size), "float64") for name, size in zip("xtm", (3, 5, 5), strict=True)
        )
        self.y, self.w = var("y", (rows,), "int64"), var("w", (3, 5), "float64")
        self.arguments, self.p = (self.x, self.t, self.m, self.y), self.x @ self.w
        self.e = op.square(self.p - self.t)
        self.n = op.dim_value(self.x.shape[0], "float64")
        self.masked, self.count = op.sum(self.e * self.m), op.sum(self.m)

    def nll(self, **options):
        return op.nn.nll_loss(op.nn.log_softmax(self.p), self.y, **options)

    def shares(self):
        """How often each column is the largest, as a mixture of experts counts its routes."""
        zeros, ones = op.zeros((5,), "float64"), op.ones(self.y.shape, "float64")
        return op.scatter(zeros, [op.argmax(self.p, 1)], ones) / self.n

    def run(self, root, rows=slice(None), known=()):
        arrays = dict(zip(self.arguments, (X[rows], T[rows], MASK[rows], Y[rows]), strict=True))
        sizes = dict.fromkeys(symbols_of(self.x.shape), len(X[rows]))
        return evaluate(expand_gradients(root), {**arrays, self.w: W, **dict(known)}, sizes)


EXACT = {
    "sum": lambda b: op.sum(b.e) * 0.3,
    "mean": lambda b: op.mean(b.e),
    "mean of columns": lambda b: op.sum(op.mean(b.e, 0)),
    "sum over rows": lambda b: op.sum(b.e) / b.n / 2,
    "dense cross entropy": lambda b: op.nn.cross_entropy_with_logits(op.nn.log_softmax(b.p), b.m),
    "masked": lambda b: b.masked / b.count,
    "clamped": lambda b: b.masked / op.maximum(op.sum(b.m), 10),
    "epsilon": lambda b: (b.masked + op.sum(b.p * b.m)) / (b.count + 1),
    "two over one count": lambda b: b.masked / (op.sum(b.m) + 1) - op.sum(b.p) / (op.sum(b.m) + 1),
    "ratio of means": lambda b: op.mean(b.e * b.m) / op.mean(b.m),
    "divided inside": lambda b: op.sum(b.e * (b.m / (b.count + 1e-8))),
    "mean divided inside": lambda b: op.mean(op.sum(b.e * (b.m / (op.mean(b.m) + 0.1)), 1)),
    "dot product": lambda b: op.flatten(b.e) @ op.flatten(b.m) / b.count,
    "integer count": lambda b: b.masked / op.sum((b.m > 0).astype("int64")).astype("float64"),
    "guarded": lambda b: op.where(op.any(b.m > 0), b.masked / b.count, 0),
    "ignored labels": lambda b: 2 * b.nll(),
    "class weights": lambda b: b.nll(weights=CLASS_WEIGHTS),
    "summed labels": lambda b: b.nll(reduction="sum"),
    "by mode": lambda b: op.nn.by_mode(b.nll(), b.nll() * 1),
    "two means": lambda b: op.mean(b.e) + op.mean(op.sum(op.abs(b.p), 1)),
    "mean and penalty": lambda b: b.nll() + 0.1 * op.sum(b.w * b.w),
    "sum and penalty": lambda b: op.sum(b.e) + op.sum(op.abs(b.w)),
    "learned scale": lambda b: b.nll() * op.exp(-op.mean(b.w)) + op.mean(b.w),
    "sum and mean": lambda b: op.sum(b.e) + b.nll(),
    "stacked": lambda b: op.sum(op.stack([op.sum(b.e), b.nll(), op.sum(b.p)])),
    "gradient penalty": lambda b: op.mean(op.square(grad(op.sum(b.e), b.x))),
    "root of a mean": lambda b: op.sqrt(op.mean(b.e) + 1e-8),
    "dice": lambda b: 1 - 2 * op.sum(op.sigmoid(b.p) * b.m) / (op.sum(op.sigmoid(b.p)) + b.count),
}  # fmt: skip
# Evaluation is exact for these too, but their gradients are weighted by the labels.
SEVERAL_COUNTS = {
    "labels and rows": lambda b: b.nll() + op.mean(b.e),
    "balance": lambda b: b.nll() + op.sum(b.shares() * op.mean(op.nn.softmax(b.p), 0)),
}
NO_SUMS = {"maximum": lambda b: op.max(b.e) * b.nll()}


def parts_of(rows):
    ends = [0, 4, 8, 12] if rows == 4 else [0, 3, 8, 12]
    return [slice(start, stop) for start, stop in pairwise(ends)]


def value_by_parts(loss, rows):
    b = Batch(rows)
    split = decompose_loss(loss(b), b.arguments, [b.w], [b.w], training=False)
    shares = [b.run(Tuple(split.shares.values()), part) for part in parts_of(rows)]
    return b.run(split.of([const(sum(each)) for each in zip(*shares, strict=True)]))


def gradient_by_parts(loss, rows):
    b = Batch(rows)
    split = decompose_loss(loss(b), b.arguments, [b.w], [b.w], training=True)
    shares = set_mode(Tuple(split.shares.values()), True).args
    assert all(np.isfinite(b.run(split.of(shares), part)) for part in parts_of(rows))
    sums = Accumulation(split, shares, [b.w])
    added = sums.added
    totals = {
        name: const(sum(b.run(x, part) for part in parts_of(rows))) for name, x in added.items()
    }
    return b.run(sums.gradients(totals)[0])


def whole(loss, rows=slice(None)):
    b = Batch("n")
    value = set_mode(loss(b), True)
    return b.run(Tuple([value, *gradients(value, [b.w])]), rows)


@pytest.mark.parametrize("rows", ["n", 4])
@pytest.mark.parametrize("name", EXACT)
def test_parts_equal_one_large_batch(name, rows):
    value, gradient = whole(EXACT[name])
    np.testing.assert_allclose(value_by_parts(EXACT[name], rows), value, 1e-10)
    np.testing.assert_allclose(gradient_by_parts(EXACT[name], rows), gradient, 1e-10, 1e-12)


@pytest.mark.parametrize("name", [*SEVERAL_COUNTS, *NO_SUMS])
def test_other_losses_are_weighted_by_the_counted_labels(name):
    loss, parts = (SEVERAL_COUNTS | NO_SUMS)[name], parts_of("n")
    values, slopes = zip(*(whole(loss, part) for part in parts), strict=True)
    weights = [(Y[part] >= 0).sum() for part in parts]
    value = np.average(values, 0, weights) if name in NO_SUMS else whole(loss)[0]
    np.testing.assert_allclose(value_by_parts(loss, "n"), value, 1e-10)
    np.testing.assert_allclose(gradient_by_parts(loss, "n"), np.average(slopes, 0, weights), 1e-10)


@pytest.mark.parametrize("name", ["mean", "epsilon", "two means", "mean and penalty", "sum"])
def test_a_common_loss_takes_one_backward_pass_and_one_count(name):
    b = Batch("n")
    split = decompose_loss(EXACT[name](b), b.arguments, [b.w], [b.w], training=True)
    sums = Accumulation(split, list(split.shares.values()), [b.w])
    assert [entry.name.split("/")[-1] for entry in sums.entries()] == ["calls", "count", "w"]


def test_a_mean_counts_tokens_when_the_length_varies():
    x, w = var("x", ("n", "length")), var("w", ())
    split = decompose_loss(op.mean(x * w), [x], [w], [w], training=False)
    symbols = symbols_of([symbol("n"), symbol("length")])
    shares = [
        evaluate(
            Tuple(split.shares.values()),
            {x: part, w: np.float32(1)},
            dict(zip(symbols, part.shape, strict=True)),
        )
        for part in (np.ones((2, 1), "float32"), np.zeros((2, 4), "float32"))
    ]
    assert evaluate(split.of([const(a + b) for a, b in zip(*shares, strict=True)])) == 0.2


@pytest.mark.parametrize("rows", ["n", 4])
@pytest.mark.parametrize("inner", ["mean", "masked", "ignored labels", "root of a mean"])
def test_a_gradient_of_a_mean_by_the_rows_is_refused(inner, rows):
    b = Batch(rows)
    penalty = op.mean(op.square(grad(EXACT[inner](b), b.x)))
    with pytest.raises(UnsupportedError, match="gradient of the sum"):
        decompose_loss(penalty, b.arguments, [b.w], [b.w], training=False)
