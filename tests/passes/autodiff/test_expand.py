"""`grad` nodes, against PyTorch and against derivatives worked out by hand."""

import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith import op
from gradsmith.ir import Call, Tuple, postorder
from gradsmith.ir.module.module import apply_graph
from gradsmith.passes.autodiff import expand
from gradsmith.passes.autodiff.expand import expand_gradients, reached
from gradsmith.passes.mode import set_mode
from gradsmith.passes.patterns.attention import recognise_attention
from gradsmith.passes.patterns.cross_entropy import recognise_cross_entropy

x, z = (gs.Var(name, gs.TensorType((3,), "float64")) for name in "xz")
X = np.array([0.5, -1.0, 2.0])


def at_x(value):
    return gs.testing.interpret(gs.Function([x], value), X)


def ops_in(root):
    return {node.op for node in postorder([root]) if isinstance(node, Call)}


def drawn(*shapes):
    arrays = [np.random.default_rng(n).standard_normal(shape) for n, shape in enumerate(shapes)]
    params = [gs.Var(f"p{n}", gs.TensorType(shape, "float64")) for n, shape in enumerate(shapes)]
    return params, arrays, [torch.tensor(each, requires_grad=True) for each in arrays]


def test_any_order_and_differentiable_seeds():
    third = gs.grad(op.sum(gs.grad(op.sum(gs.grad(op.sum(op.sin(x)), x)), x)), x)
    seeded = gs.grad(op.sum(gs.grad([x * x, op.sum(x)], x, [x, None])), x)
    np.testing.assert_allclose(at_x([third, seeded]), [-np.cos(X), 4 * X])


def test_one_of_wrt_may_depend_on_another():
    h = x * x
    found = gs.grad(op.sum(h * x), [x, h, x * x])
    np.testing.assert_allclose(at_x(found), [3 * X**2, X, 0 * X])


@gs.composite
def by_first(a, b):
    return gs.grad(op.sum(a * b * b), a)


@gs.composite
def same_twice(a):
    return a, a


def test_no_pass_merges_wrt_with_another_value():
    inlined = apply_graph(gs.Function([x, z], gs.grad(op.sum(x * z * z), x)).graph(), [x, x])
    pair, kept = same_twice(x), op.nn.dropout(x, 0.5)
    field = gs.grad(op.sum(pair[0] * pair[1] * x), pair[0])
    inferred = set_mode(gs.grad(op.sum(kept[0] * x * x), kept[0]), training=False)
    np.testing.assert_allclose(at_x([inlined, by_first(x, x), field, inferred]), [X**2] * 4)
    np.testing.assert_allclose(at_x(gs.grad(op.sum(by_first(x, x)), x)), 2 * X)


def test_a_second_gradient_by_a_checkpointed_value():
    h = op.sin(op.grad.start_checkpoint(x))
    first = gs.grad(op.sum(op.grad.end_checkpoint(h * h)), x)
    np.testing.assert_allclose(at_x(gs.grad(op.sum(first), h)), 2 * np.cos(X))


def test_a_rule_may_take_a_gradient():
    @gs.composite
    def steep(a):
        return a

    gs.register_gradient(steep)(lambda call, dy: [gs.grad(op.sin(*call.args), *call.args, dy)])
    np.testing.assert_allclose(at_x(gs.grad(op.sum(steep(x)), x)), np.cos(X))


def test_a_sequence_of_gradients_does_not_walk_its_history(monkeypatch):
    walked, backpropagate, w = [], expand.backpropagate, x
    monkeypatch.setattr(
        expand, "backpropagate", lambda *args: walked.append(len(args[0])) or backpropagate(*args)
    )
    for _ in range(20):
        w = w - 0.25 * gs.grad(op.sum(w * w), w)
    np.testing.assert_allclose(at_x(w), X / 2**20)
    assert walked[-1] == walked[2]


def test_reached_leaves_out_what_a_rule_cuts_off():
    assert reached(op.sum(x + op.floor(z) + op.stop_gradient(z)), [x, z]) == [x]


def test_a_script_round_trips_legalizes_and_differentiates():
    h = x * x
    module = gs.IRModule.from_expr(gs.Function([x], op.sum(gs.grad(op.sum(h * h), h))))
    parsed = gs.parse(module.script())
    gs.assert_structural_equal(parsed, module)
    legal, adjoint = gs.transform.LegalizeOps()(parsed), gs.transform.Gradient("main")(parsed)
    np.testing.assert_allclose(gs.testing.interpret(legal, "main", X), 2 * X @ X)
    np.testing.assert_allclose(gs.testing.interpret(adjoint, "main_adjoint", X)[1], [4 * X])


def attend(m, softmax, transposed, q, k, v):
    return m.sum(m.sin(softmax(q @ transposed(k), -1) @ v))


@pytest.mark.parametrize("pattern", ["attention", "cross_entropy"])
def test_a_gradient_penalty_through_a_tiled_op(pattern):
    if pattern == "attention":
        params, arrays, tensors = drawn(*[(4, 16, 2)] * 3)
        y = attend(op, op.nn.softmax, lambda k: op.permute_dims(k, [0, 2, 1]), *params)
        theirs = attend(torch, torch.softmax, lambda k: k.mT, *tensors)
        recognise, backward = recognise_attention, op.nn.attention_backward
    else:
        params, arrays, tensors = drawn((3, 2), (2, 1024))
        y = op.sum(op.sin(op.logsumexp(params[0] @ params[1], 1)))
        theirs = (tensors[0] @ tensors[1]).logsumexp(1).sin().sum()
        recognise, backward = recognise_cross_entropy, op.nn.linear_logsumexp_backward
    first = gs.grad(y, params[0])
    assert backward in ops_in(expand_gradients(recognise(first)))
    second = recognise(gs.grad(op.sum(first * first), params))
    (first,) = torch.autograd.grad(theirs, tensors[0], create_graph=True)
    expected = torch.autograd.grad(first.square().sum(), tensors)
    found = gs.testing.interpret(gs.Function(params, second), *arrays)
    for ours, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-9, atol=1e-11)


def test_patterns_keep_a_value_that_a_gradient_is_by():
    (q, k, v, w), _, _ = drawn((4, 16, 2), (4, 2, 16), (4, 16, 2), (2, 1024))
    scores, logits = q @ k, q @ w
    y = op.sum(op.nn.softmax(scores) @ v) + op.sum(op.logsumexp(logits, 2))
    root = Tuple([gs.grad(y, [scores, logits])])
    assert recognise_cross_entropy(recognise_attention(root)) is root


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((x, x), "only a scalar"),
        ((x, x, op.sum(x)), "its seed is"),
        (([x, x], x, [x]), "2 outputs have 1 seeds"),
        ((op.sum(x), x.astype("int32")), "only floats"),
        ((op.sum(x), "x"), "values of the graph"),
        ((op.sum(x), gs.const(1.0)), "a constant"),
    ],
)
def test_bad_arguments(args, message):
    with pytest.raises(gs.Error, match=message):
        gs.grad(*args)


@pytest.mark.parametrize("parts", [1, 2])
def test_a_trainer_with_gradients_in_its_backbone_and_its_loss(parts):
    (_, w), (rows, start), (their_rows, weight) = drawn((4, 3), (3, 2))
    inputs = gs.Var("inputs", gs.TensorType(("n", 3), "float64"))
    backbone = gs.Function([inputs, w], gs.grad(op.sum(op.tanh(inputs @ w)), inputs))
    module = gs.IRModule({"backbone": backbone}, {"param_num": 1, "state_num": 0})

    def loss(force, target):
        penalty = gs.grad(op.sum(op.sin(force - target)), force)
        return op.mean(penalty * penalty)

    trainer = gs.Trainer.create(module, loss, gs.optimizer.SGD(1.0), accumulate=parts)
    trainer.load_params({"p1": start})
    energy = (their_rows @ weight).tanh().sum()
    (force,) = torch.autograd.grad(energy, their_rows, create_graph=True)
    expected = (force - torch.tensor(rows)).cos().square().mean()
    expected.backward()
    np.testing.assert_allclose(trainer.predict(rows), force.detach())
    assert trainer.evaluate(rows, rows, batch_size=3)["loss"] == pytest.approx(expected.item())
    for part in np.split(rows, parts):
        trainer.update(part, part)
    np.testing.assert_allclose(trainer.export_params()["p1"], start - weight.grad.numpy())
