"""Sizes that depend on data, through the interpreter and through every kind of kernel."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import gradsmith as gs
from gradsmith import op
from gradsmith.errors import ShapeError
from gradsmith.ir import Weight
from tests.ops.running import both_runners, compiled, function_of, tensor

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def masks(rows):
    """None, one, some and all of the rows."""
    one = np.arange(rows) == rows // 2
    return [np.zeros(rows, bool), one, RNG.random(rows) < 0.6, np.ones(rows, bool)]


X, MASK = tensor("n", 5), tensor("n", dtype="bool", name="mask")


@both_runners
def test_a_selection_is_returned_at_its_own_size(runner):
    chosen = op.masked_select(X, MASK)
    run = function_of(runner, [X, MASK], (chosen, (op.permute_dims(chosen), op.sum(X))))
    for rows in (0, 1, 37):
        for mask in masks(rows):
            x = floats(rows, 5)
            plain, (transposed, total) = run(x, mask)
            np.testing.assert_array_equal(plain, x[mask], strict=True)
            np.testing.assert_array_equal(transposed, x[mask].T, strict=True)
            np.testing.assert_allclose(total, x.sum(), atol=1e-4)


def test_a_count_is_any_extent_of_a_product_and_its_gradients():
    weight, head = tensor(5, 40, name="weight"), tensor(1100, 40, name="head")
    labels = tensor("n", dtype="int64", name="labels")
    rows = op.flatnonzero(MASK)
    hidden = op.tanh(op.take(X, rows, 0) @ weight)
    scores = op.nn.log_softmax(op.linear(hidden, head))
    loss = op.nn.nll_loss(scores, op.take(labels, rows), reduction="sum")
    loss += op.sum(op.square(hidden @ op.permute_dims(hidden))) / 1000
    params = [X, weight, head, labels, MASK]
    run = function_of(compiled, params, (loss, gs.grad(loss, params[:3])))
    for size in (3, 450):
        arrays = floats(size, 5), floats(5, 40), floats(1100, 40) / 4, RNG.integers(0, 1100, size)
        for mask in masks(size):
            x, w, h = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays[:3])
            kept = torch.tanh(x[mask] @ w)
            expected = F.cross_entropy(kept @ h.T, torch.tensor(arrays[3][mask]), reduction="sum")
            expected = expected + (kept @ kept.T).square().sum() / 1000
            value, gradients = run(*arrays, mask)
            np.testing.assert_allclose(value, expected.item(), rtol=1e-5)
            slopes = torch.autograd.grad(expected, (x, w, h))
            for actual, desired in zip(gradients, slopes, strict=True):
                np.testing.assert_allclose(actual, desired, atol=2e-5 * max(desired.abs().max(), 1))


@both_runners
def test_a_selection_of_a_selection(runner):
    first = op.masked_select(X, MASK)
    run = function_of(runner, [X, MASK], op.masked_select(first, first > 0))
    for mask in masks(9):
        x = floats(9, 5)
        np.testing.assert_array_equal(run(x, mask), x[mask][x[mask] > 0])


@both_runners
def test_only_the_size_is_used(runner):
    ones = op.sum(op.ones_like(op.masked_select(X, MASK)))
    run = function_of(runner, [X, MASK], (ones, gs.grad(ones * op.sum(X), X)))
    count, gradient = run(floats(4, 5), np.array([1, 0, 1, 1], bool))
    assert count == 15 and (gradient == 15).all()


@both_runners
def test_a_condition_on_a_count_is_tested_at_run_time(runner):
    chosen = op.masked_select(X, MASK)
    pairs = op.reshape(chosen, (chosen.shape[0] // 2, 10))
    run, x = function_of(runner, [X, MASK], op.max(pairs, 0)), floats(4, 5)
    np.testing.assert_array_equal(run(x, np.ones(4, bool)), x.reshape(2, 10).max(0))
    with pytest.raises(ShapeError, match="15 elements against 10"):
        run(x, np.array([1, 0, 1, 1], bool))
    with pytest.raises(ShapeError, match="has no maximum"):
        run(x, np.zeros(4, bool))


@both_runners
def test_one_name_is_one_size(runner):
    other = tensor("n", dtype="bool", name="other")
    both = op.masked_select(X, MASK, "k") + op.masked_select(X, other, "k")
    run, x = function_of(runner, [X, MASK, other], both), floats(3, 5)
    first = np.array([1, 1, 0], bool)
    np.testing.assert_array_equal(run(x, first, first[::-1]), x[:2] + x[1:])
    with pytest.raises(gs.Error, match="k is defined twice"):
        run(x, first, ~first)


@both_runners
def test_bad_counts_are_errors(runner):
    count, values = tensor(dtype="int64", name="count"), tensor("m", 5, name="values")
    run = function_of(runner, [count], op.bounded_range(count, 3))
    for bad in (-1, 4):
        with pytest.raises(IndexError, match=f"count {bad} is out of range"):
            run(np.int64(bad))
    run, x = (
        function_of(runner, [X, MASK, values], op.masked_scatter(X, MASK, values)),
        floats(3, 5),
    )
    np.testing.assert_array_equal(run(x, np.zeros(3, bool), floats(0, 5)), x)
    with pytest.raises(ValueError, match="more places than there are values"):
        run(x, np.ones(3, bool), floats(2, 5))


def test_a_count_is_a_loops_length_and_a_size_in_its_body():
    chosen = op.masked_select(X, MASK)

    def body(total, row):
        return total + row * op.slice(chosen, (1, 0), (1, 5), (1, 1)), None

    total, _ = op.scan(body, op.zeros((1, 5), "float32"), chosen)
    run, x = function_of(compiled, [X, MASK], total), floats(4, 5)
    np.testing.assert_allclose(
        run(x, np.array([1, 0, 1, 1], bool)), [x[[0, 2, 3]].sum(0) * x[2]], 1e-5
    )
    with pytest.raises(ShapeError, match="do not fit"):
        run(x, np.array([1, 0, 0, 0], bool))


SCRIPT = """
@I.ir_module
class Module:
    @R.function
    def positive_mean(x: R.Tensor(("n",))):
        chosen = R.masked_select(x, x > 0, defines="k")
        return R.sum(chosen) / R.dim_value(chosen.shape[0], "float32")

    @R.function
    def main(x: R.Tensor(("n",))):
        cls = Module
        negative = R.flatnonzero(x < 0, defines="negative")
        count = R.dim_value(negative.shape[0], "float32")
        return cls.positive_mean(x), cls.positive_mean(-x), count, R.nonzero(x > 2)
"""


@both_runners
def test_each_call_of_a_function_has_counts_of_its_own(runner):
    module = gs.parse(SCRIPT)
    gs.assert_structural_equal(gs.parse(module.script()), module)
    *numbers, large = runner(module, "main")(np.array([1, -4, 2, 3], np.float32))
    assert numbers == [2, 4, 1] and large.tolist() == [[3]]


def masked_regression():
    x, y, w = tensor("n", 5), tensor("n", name="y"), tensor(5, name="w")
    errors = op.masked_select(op.square(op.tanh(x @ w) - y), y > 0)
    function = gs.Function([x, y, w], op.mean(errors), name="backbone")
    weights = {"w": Weight(np.linspace(-1, 1, 5, dtype=np.float32))}
    return gs.IRModule({"backbone": function}, {"param_num": 1, "state_num": 0}, weights)


@pytest.mark.parametrize("options", [{}, {"memory_limit": 10**6}], ids=["plain", "limited"])
def test_accumulating_a_mean_over_a_selection_gives_that_of_the_whole_batch(options):
    trainer = gs.Trainer.create(
        masked_regression(), None, gs.optimizer.SGD(1.0), accumulate=3, **options
    )
    x, y = floats(8, 5), np.array([1, -1, -1, -1, -1, 2, 3, 4], np.float32)
    w = torch.linspace(-1, 1, 5, requires_grad=True)
    expected = (torch.tanh(torch.tensor(x) @ w) - torch.tensor(y))[y > 0].square().mean()
    expected.backward()
    for rows in (slice(0, 2), slice(2, 5), slice(5, 8)):  # the second part selects nothing
        trainer.update((x[rows], y[rows]), ())
    np.testing.assert_allclose(trainer.export_params()["w"], (w - w.grad).detach(), atol=1e-6)
