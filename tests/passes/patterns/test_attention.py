import math

import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith.driver.pipeline import run_passes
from gradsmith.frontends.onnx.idioms import recognised
from gradsmith.ir import Call, Origin, TensorType, Tuple, located, postorder, symbol
from gradsmith.ir.graph import flatten
from gradsmith.passes.autodiff.reverse import gradients
from gradsmith.passes.mode import set_mode
from gradsmith.passes.patterns.attention import recognise_attention
from gradsmith.passes.patterns.cross_entropy import recognise_cross_entropy
from tests.runtime.deep_models import planned_arena

op, INF, LOWEST = gs.op, math.inf, float(np.finfo("float32").min)
n, i, j = map(symbol, "nij")
rng, ARRAYS = np.random.default_rng(0), {}


def given(name, shape, array=None):
    sizes = [{n: 3, i: 5, j: 7}.get(size, size) for size in shape]
    array = rng.standard_normal(sizes) if array is None else np.reshape(array, sizes)
    var = gs.Var(name, TensorType(shape, array.dtype))
    ARRAYS[var] = array
    return var


q, k, v = given("q", (n, 2, i, 4)), given("k", (n, 2, j, 4)), given("v", (n, 2, j, 3))
bias, heat = given("bias", (2, i, j)), given("heat", (2, 1, 1))
padding = given("padding", (n, 1, 1, j), np.arange(7) >= np.array([[7], [4], [1]]))
# It hides the first keys of one sequence and all of another's, so some rows see nothing.
left_padding = given("left_padding", (n, 1, 1, j), np.arange(7) < np.array([[0], [2], [7]]))
scattered = given("scattered", (i, j), rng.random((5, 7)) < np.array([[0, 0.3, 0.5, 1, 0.3]]).T)
TRAINED = [q, k, v, heat]

rows, columns = op.expand_dims(op.arange(i), 1), op.arange(j)
future = columns > rows


def swapped(x):
    return op.permute_dims(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def attend(edit=lambda s: s, after=lambda p: p, q=q, k=k, v=v):
    return after(op.nn.softmax(edit(q @ swapped(k)))) @ v


def hiding(mask, fill=-INF):
    return lambda s: op.where(mask, fill, s)


def added(mask, level=-INF):
    return op.where(mask, gs.const(level, "float64"), 0)


def corner(matrix):
    return op.slice(gs.const(matrix), (0, 0), (i, j), (1, 1))


def folded(x):
    return op.reshape(x, (2 * n, *x.shape[2:]))


def unfolded(x):
    return op.reshape(x, (n, 2, *x.shape[1:]))


def head(x):
    return op.slice(x, (0, 0, 0, 0), (n, 1, *x.shape[2:]), (1, 1, 1, 1))


def dropout(p):
    return op.nn.dropout(p, 0.4)[0]


FOLDED = {x.name_hint: folded(x) for x in (q, k, v)}
ONE_HEAD = {x.name_hint: op.squeeze(head(x), 1) for x in (q, k, v)}
GROUPED = {
    "q": op.stack([q, q * q], 2),
    "k": op.expand_dims(k, 2),
    "v": op.expand_dims(v, 2),
}
keys_first = op.nn.softmax(op.einsum([k, q], "bhjd,bhid->jbih") + gs.const(0.5, "float64"), 0)

DENSE = {
    "bare": attend(),
    "scaled": attend(lambda s: 3 * s / op.sqrt(gs.const(4, "float64")), q=q * 0.7),
    "temperature": attend(lambda s: s / heat + bias),
    "biases": attend(lambda s: (bias + s - added(padding, 1e4)) * 0.5 + bias),
    "added_lowest": attend(lambda s: s + added(left_padding, LOWEST)),
    "padding": attend(hiding(padding)),
    "visible": attend(lambda s: op.where(op.logical_not(padding), s + bias, -INF)),
    "finite_fill": attend(lambda s: hiding(left_padding, -1e9)(s) / 2),
    "scattered": attend(hiding(scattered, LOWEST), dropout),
    "two_fills": attend(lambda s: hiding(left_padding, -1e9)(hiding(future)(s))),
    "future_and_padding": attend(hiding(future | left_padding, -1e9)),
    "past": attend(hiding(columns < rows)),
    "late_start": attend(hiding(columns >= rows, -1e9)),
    "almost_causal": attend(hiding(corner(~np.tri(9, dtype=bool) | np.eye(9, k=-3, dtype=bool)))),
    "mild_triangle": attend(lambda s: s + added(future, -2)),
    "dropout": attend(after=dropout),
    "one_head": attend(after=dropout, **ONE_HEAD),
    "shared_keys": attend(k=head(k), v=head(v)),
    "grouped": attend(hiding(op.expand_dims(padding, 1)), dropout, **GROUPED),
    "folded": attend(lambda s: folded(unfolded(s) + added(padding)), dropout, **FOLDED),
    "keys_first": op.einsum([v, keys_first], "bhjd,jbih->dibh"),
    "transposed": op.nn.softmax(swapped(k @ swapped(q)) + bias) @ v,
}
CAUSAL = {
    "indices": (attend(hiding(future), dropout), 0),
    "cached": (attend(lambda s: op.where(columns - (j - i) <= rows, s, -INF)), j - i),
    "tril": (attend(lambda s: hiding(op.equal(op.tril(op.ones_like(s)), 0), -1e9)(s)), 0),
    "triu": (attend(lambda s: s + op.triu(op.full((i, j), -INF, "float64"), 2) + bias), 1),
    "constant": (attend(hiding(op.equal(corner(np.tri(9)), 0), LOWEST)), 0),
    "added_constant": (attend(lambda s: s + corner((1 - np.tri(8, 9, 2)) * LOWEST)), 2),
    "with_padding": (attend(hiding(future | padding)), 0),
}


def recognised_in_training(y):
    return recognise_attention(Tuple([y, gs.grad(op.sum(flatten(y)[0]), TRAINED)])).args[0]


def tiled_calls(root):
    calls = (node for node in postorder([root]) if isinstance(node, Call))
    return [call for call in calls if call.op is op.nn.attention_forward]


def in_training(out):
    return set_mode(out, True, op.random.fold_in(1, 2))


def interpreted(root, **changed):
    arrays = [changed.get(var.name_hint, array) for var, array in ARRAYS.items()]
    return gs.testing.interpret(gs.Function(list(ARRAYS), root), *arrays)


def checked_call(out):
    """The one tiled call that `out` becomes, having compared values and gradients."""
    plain = in_training(out)
    tiled = recognised_in_training(plain)
    steps = (Tuple([y, *gradients(op.sum(op.sin(y)), TRAINED)]) for y in (tiled, plain))
    for actual, expected in zip(*map(interpreted, steps), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-10, equal_nan=False)
    assert not any(getattr(node, "op", None) is op.nn.softmax for node in postorder([tiled]))
    (call,) = tiled_calls(tiled)
    return call


@pytest.mark.parametrize("name", DENSE)
def test_values_and_gradients_stay(name):
    assert checked_call(DENSE[name]).attrs.diagonal is None


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_mask_becomes_a_diagonal(name):
    out, diagonal = CAUSAL[name]
    assert checked_call(out).attrs.diagonal == diagonal


def test_a_mask_stays_small_when_heads_are_folded():
    (call,) = tiled_calls(recognise_attention(DENSE["folded"]))
    assert call.operands()["bias"].shape == padding.shape


@pytest.mark.parametrize(
    "edit", [hiding(left_padding), hiding(columns >= rows), lambda s: s + added(scattered)]
)
def test_a_row_of_minus_infinity_is_still_nan(edit):
    plain = attend(edit)
    tiled, expected = recognise_attention(plain), interpreted(plain)
    assert tiled_calls(tiled)
    assert 0 < np.isnan(expected).mean() < 1
    np.testing.assert_allclose(interpreted(tiled), expected, rtol=1e-9)


@pytest.mark.parametrize("garbage", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("fill", [-INF, -1e9])
@pytest.mark.parametrize("mask", [padding, future, op.where(padding, padding, columns > 2 * rows)])
def test_a_hidden_key_may_hold_anything(mask, fill, garbage):
    keys = ARRAYS[k].copy()
    keys[1:, :, 5:] = garbage
    tiled = recognise_attention(plain := attend(hiding(mask, fill)))
    assert tiled_calls(tiled)
    steps = (Tuple([y, *gradients(op.sum(op.sin(y)), [k, v])]) for y in (tiled, plain))
    for actual, expected in zip(*(interpreted(step, k=keys) for step in steps), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-10, equal_nan=False)


def test_a_finite_fill_beside_a_bias_is_tiled_only_without_gradients():
    plain = attend(lambda s: hiding(future, LOWEST)(s) + added(left_padding, LOWEST))
    assert not tiled_calls(recognised_in_training(plain))
    tiled = recognise_attention(plain)
    assert tiled_calls(tiled)
    np.testing.assert_allclose(interpreted(tiled), interpreted(plain), rtol=1e-9)


def test_a_constant_mask_still_limits_the_length():
    tiled = recognise_attention(attend(hiding(corner(~np.tri(6, dtype=bool)))))
    assert tiled_calls(tiled)[0].attrs.diagonal == 0
    with pytest.raises(gs.Error, match="positions 0 to 6 do not fit in an axis of size 6"):
        interpreted(tiled)


def sized(batch=4, queries=16, keys=16, features=8, dtype="float32"):
    shapes = {"q": queries, "k": keys, "v": keys}
    return attend(
        **{
            name: gs.Var(name, TensorType((batch, size, features), dtype))
            for name, size in shapes.items()
        }
    )


scores = q @ swapped(k)
weights = op.nn.softmax(scores)
dropped, kept = op.nn.dropout(weights, 0.5)
LEFT_ALONE = {
    "no_softmax": op.tanh(scores) @ v,
    "scores_used": Tuple([weights @ v, op.sum(scores)]),
    "weights_used": Tuple([weights @ v, weights]),
    "dropout_mask_used": Tuple([dropped @ v, kept]),
    "dropout_in_another_order": attend(after=lambda p: swapped(dropout(swapped(p)))),
    "trained_bias": attend(lambda s: s + bias * heat),
    "mild_fill": attend(hiding(padding, -1e4)),
    "fill_scaled_to_mild": attend(lambda s: hiding(padding, -1e9)(s) * 1e-9),
    "fill_from_data": attend(hiding(padding, bias)),
    "negated_mask": attend(lambda s: hiding(padding)(s) * -1),
    "negated": attend(lambda s: bias - s),
    "squared": attend(lambda s: s * s),
    "factor_by_key": attend(lambda s: s * bias),
    "capped": attend(op.tanh),
    "weights_edited": attend(after=hiding(padding, 0)),
    "softmax_over_queries": op.nn.softmax(scores, 2) @ v,
    "rows_regrouped": attend(lambda s: op.reshape(op.reshape(s, (n, 2, j, i)) * 2, s.shape)),
    "bias_adds_an_axis": attend(lambda s: s + op.stack([added(padding)] * 2)),
    "half": sized(dtype="float16"),
    "few_tasks": sized(batch=1),
    "one_query": sized(queries=1),
    "few_keys": sized(keys=4),
    "wide": sized(features=512),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_left_alone(name):
    plain = in_training(LEFT_ALONE[name])
    assert not tiled_calls(recognised_in_training(plain))


def test_fixed_sizes_that_suit_the_kernels_are_tiled():
    assert tiled_calls(recognise_attention(sized()))


def test_stacked_layers_keep_their_names():
    @gs.composite
    def spelled_out(x, keys):
        return attend(q=x, k=keys, v=keys)

    plain = q
    for layer in ("first", "second"):
        with located(Origin(layer=layer)):
            plain = spelled_out(plain, k)
    tiled = recognise_attention(plain)
    assert [call.origin.layer for call in tiled_calls(tiled)] == ["first", "second"]
    assert all(node.origin.layer for node in postorder([tiled]) if isinstance(node, Call))
    np.testing.assert_allclose(interpreted(tiled), interpreted(plain), rtol=1e-9)


def test_a_wide_head_is_still_recognised_afterwards():
    head_weight = gs.Var("head", TensorType((1024, 3), "float64"))
    logits = op.linear(op.reshape(attend(after=dropout), (-1, 3)), head_weight)
    labels, loss = (
        gs.Var("labels", TensorType(logits.shape[:1], "int64")),
        gs.loss.CrossEntropyLoss(),
    )
    root = in_training(loss.finish(*loss.terms(logits, labels)))
    ops = {
        getattr(node, "op", None)
        for node in postorder([recognise_cross_entropy(recognise_attention(root))])
    }
    assert {op.nn.attention_forward, op.nn.linear_logsumexp} <= ops


def test_the_guard_that_onnx_exports_put_around_a_softmax():
    def guarded(p):
        return recognised(op.where(op.isnan(p), 0, p))

    checked_call(plain := attend(lambda s: s + added(left_padding), guarded))
    queries = ARRAYS[q].copy()
    queries[0, 0, 0] = np.nan
    actual, expected = (interpreted(y, q=queries) for y in (recognise_attention(plain), plain))
    np.testing.assert_allclose(actual, expected, rtol=1e-9, equal_nan=False)


class Attention(torch.nn.Module):
    """Two heads over `memory`, whose scores `edit(self, scores, mask)` masks."""

    def __init__(self, edit, persistent=True):
        super().__init__()
        self.edit, self.q, self.kv = edit, torch.nn.Linear(8, 8), torch.nn.Linear(8, 16)
        self.register_buffer("tril", torch.ones(1, 1, 32, 32).tril(), persistent)

    def forward(self, x, memory, mask):
        parts = (self.q(x), *self.kv(memory).split(8, 2))
        q, k, v = (part.unflatten(2, (2, 4)).transpose(1, 2) for part in parts)
        scores = self.edit(self, q @ k.transpose(-2, -1) * (1 / math.sqrt(k.size(-1))), mask)
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


def nano_gpt(model, scores, mask):
    length = scores.size(-1)
    return scores.masked_fill(model.tril[:, :, :length, :length] == 0, -INF)


def bert(model, scores, mask):
    return scores + (1 - mask[:, None, None, :]) * LOWEST


def cross(model, scores, mask):
    return scores.masked_fill(mask[:, None, None, :] == 0, -1e9)


@pytest.mark.parametrize(
    ("edit", "persistent", "keys", "diagonal"),
    [
        (nano_gpt, True, 17, None),  # a checkpoint may replace the buffer
        (nano_gpt, False, 17, 0),
        (bert, True, 17, None),
        (cross, True, 23, None),
    ],
)
def test_a_training_step_agrees_with_pytorch(edit, persistent, keys, diagonal):
    torch.manual_seed(0)
    model, target = Attention(edit, persistent), torch.randn(3, 17, 8)
    mask = (torch.arange(keys) < torch.tensor([[keys], [9], [0]])).float()
    inputs = (torch.randn(3, 17, 8), torch.randn(3, keys, 8), mask)
    trainer = gs.Trainer.create(
        gs.from_torch(model, inputs), gs.loss.MSELoss("sum"), gs.optimizer.SGD(1.0)
    )
    program = trainer._engine.train
    (call,) = tiled_calls(run_passes(program.routine, program.options, "patterns").graph.result)
    assert call.attrs.diagonal == diagonal
    loss = ((model(*inputs) - target) ** 2).sum()
    loss.backward()
    assert float(trainer.update(inputs, target)) == pytest.approx(loss.item(), 1e-5)
    updated = trainer.export_params()
    for name, param in model.named_parameters():
        expected = (param - param.grad).detach()
        np.testing.assert_allclose(updated[name], expected, rtol=1e-4, atol=1e-4)


def test_a_trainer_needs_memory_linear_in_the_sequence():
    x, w = gs.Var("x", TensorType((n, 4, i, 8))), gs.Var("w", TensorType((8, 8)))
    mask = gs.Var("mask", TensorType((n, 1, 1, i), "bool"))
    out = attend(hiding(mask | (op.arange(i) > rows)), dropout, q=x @ w, k=x, v=x)
    module = gs.IRModule({"backbone": gs.Function([x, mask, w], out)})
    module = module.with_attr("param_num", 1).with_attr("state_num", 0)
    trainer = gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.SGD(0.1))

    def batch(length):
        x = np.random.default_rng(0).standard_normal((1, 4, length, 8), "float32")
        return x, np.arange(length).reshape(1, 1, 1, -1) > 20, x

    short, long = (planned_arena(trainer, batch(length)) for length in (512, 4096))
    assert long <= 8 * short < 8 * 4 * (4 * 512 * 512)  # the bytes of the short scores
    *inputs, target = batch(30)
    before = trainer.evaluate(inputs, target)
    for _ in range(5):
        trainer.update(inputs, target)
    assert trainer.evaluate(inputs, target)["loss"] < before["loss"]
