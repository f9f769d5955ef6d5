import re

import numpy as np
import pytest

import gradsmith as gs
from gradsmith import op
from gradsmith.driver.pipeline import CompileOptions, run_passes
from gradsmith.ir import Tuple
from gradsmith.ir.graph import is_call
from gradsmith.ir.routine import Routine
from gradsmith.ops.composite import expand
from gradsmith.passes.loops.optimize import optimize_loops
from gradsmith.passes.loops.rows import split_for_threads
from gradsmith.passes.simplify import simplify
from gradsmith.target import host_target
from tests.ops.running import compiled, function_of, tensor
from tests.passes.loops.models import batch, final_scans, lstm, scans_in, torch_losses, trainer_of
from tests.training.models import assert_close, everything

BATCHES = [batch(13, 9), batch(1, 1), batch(60, 4), batch(5, 30)]


def count(call, which):
    return sum(is_call(node, which) for node in call.attrs.body.order)


def optimized(*results):
    return scans_in(optimize_loops(simplify(expand(Tuple(results)))))


def test_a_recurrent_model_trains_as_in_pytorch():
    trainer = trainer_of()
    losses = [trainer.update(*each) for each in BATCHES]
    np.testing.assert_allclose(losses, torch_losses(BATCHES), rtol=1e-5)

    before, (ids, labels) = everything(trainer), batch(13, 9)
    ids[3, 7] = 50
    with pytest.raises(IndexError, match="50 is out of range"):
        trainer.update(ids, labels)
    assert_close(everything(trainer), before)


@pytest.mark.parametrize("options", [{}, {"precision": "bfloat16"}], ids=str)
def test_only_the_recurrent_product_stays_in_each_loop(options):
    forward, backward = final_scans(trainer_of(lstm(dropout=0.1), **options))
    assert [count(each, op.contract) for each in (forward, backward)] == [1, 1]
    assert [count(backward, each) for each in (op.tanh, op.exp, op.sum, op.scatter)] == [0] * 4
    assert all(split_for_threads(each) for each in (forward, backward))


def test_products_in_a_body_are_rounded_under_mixed_precision():
    loss = trainer_of(precision="bfloat16").update(*BATCHES[0])
    assert 1e-6 < abs(loss - torch_losses(BATCHES[:1])[0]) < 1e-2


@pytest.mark.slow
def test_under_a_limit_loops_keep_only_their_carries():
    arrays, free = batch(24, 100), trainer_of()
    with pytest.raises(MemoryError) as caught:
        trainer_of(memory_limit=1).update(*arrays)
    limit = int(re.search(r"at least (\d+) bytes", str(caught.value))[1])
    lean = trainer_of(memory_limit=limit)
    losses = [[each.update(*arrays) for _ in range(2)] for each in (lean, free)]
    np.testing.assert_allclose(losses, [torch_losses([arrays] * 2)] * 2, rtol=1e-5)
    assert lean._engine.memory.scratch.nbytes < limit < free._engine.memory.scratch.nbytes / 2


def test_a_clock_gets_a_loop_of_its_own_so_that_rows_stand_alone():
    x = tensor("n", 8)
    (end, time), _ = op.scan(
        lambda c, _: ((op.sin(c[0] * c[1]), c[1] + 0.5), None), (x, 1.0), length=9
    )
    clock, rows = optimized(end, time)
    assert split_for_threads(rows).size == x.shape[0] and not split_for_threads(clock)


def test_rows_that_meet_are_not_shared_out():
    x = tensor(40, 40)
    for step in (lambda c: c - op.mean(c, (0, 1)), lambda c: op.tanh(c @ c), op.permute_dims):
        (loop,) = optimized(op.scan(lambda c, _, step=step: (step(c), None), x, length=3)[0])
        assert split_for_threads(loop) is None


def test_a_branch_keeps_its_work():
    x, w = tensor(3, 3), tensor(3, 3, name="w")
    taken, _ = optimized(op.cond(op.sum(x) > 0, lambda: x @ op.exp(w), lambda: x))
    assert count(taken, op.contract) == count(taken, op.exp) == 1


@pytest.mark.slow
def test_attention_in_a_body_is_recognised():
    x = tensor(2, 2, 40, 8)

    def step(h, _):
        return op.nn.softmax(h @ op.permute_dims(h, (0, 1, 3, 2)) * 0.3, -1) @ h, None

    loss = op.sum(op.sin(op.scan(step, x, length=2)[0]))
    module = gs.IRModule.from_expr(gs.Function([x], gs.grad(loss, x)))
    data = np.random.default_rng(0).normal(size=x.shape).astype("float32")
    expected = gs.testing.interpret(module, "main", data)
    np.testing.assert_allclose(compiled(module, "main")(data), expected, atol=1e-4)
    routine = run_passes(Routine(module.graph("main")), CompileOptions(host_target()))
    assert [count(each, op.nn.attention_forward) for each in scans_in(routine.roots)] == [1, 0]


def test_a_loop_runs_over_sizes_that_depend_on_data():
    x, w = tensor("n", 3), tensor(3, 3, name="w")
    rows = op.masked_select(x, op.sum(x, 1) > 0)
    along = op.scan(lambda h, row: (op.tanh(h @ w + row), None), op.zeros((3,), "float32"), rows)[0]
    across = op.scan(lambda h, _: (op.tanh(h @ w), None), rows, length=2)[0]
    loss = op.sum(along) + op.sum(across)
    function = gs.Function([x, w], [loss, *gs.grad(loss, [x, w])])
    args = [np.random.default_rng(0).normal(size=(n, 3)).astype("float32") for n in (21, 3)]
    found = function_of(compiled, [x, w], function.graph().result)(*args)
    for actual, desired in zip(found, gs.testing.interpret(function, *args), strict=True):
        np.testing.assert_allclose(actual, desired, rtol=1e-4, atol=1e-5)
    with pytest.raises(gs.Error, match="cannot arise inside a loop"):
        op.cond(True, lambda: op.sum(op.masked_select(x, x > 0)), lambda: op.sum(x))


@pytest.mark.slow
def test_a_loop_can_be_accumulated_and_profiled():
    trainer, (ids, labels) = trainer_of(accumulate=2), BATCHES[0]
    for part in (slice(4), slice(4, None)):
        trainer.update(ids[part], labels[part])
    loss = trainer.evaluate(ids, labels)["loss"]
    np.testing.assert_allclose(loss, torch_losses([BATCHES[0]] * 2)[1], rtol=1e-5)
    assert [each.name for each in trainer_of().profile(ids, labels).kernels].count("loop") == 2


@pytest.mark.slow
def test_a_weight_inside_a_loop_takes_an_adapter():
    trainer = trainer_of(gs.transform.LoRA(["u"], rank=2)(lstm()))
    first, second = (trainer.update(*BATCHES[0]) for _ in range(2))
    np.testing.assert_allclose(first, torch_losses(BATCHES[:1])[0], rtol=1e-5)
    assert second < first
