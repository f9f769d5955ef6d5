"""Every client of the compiler gets the same passes."""

import numpy as np
import pytest

import gradsmith as gs
from gradsmith import op
from gradsmith.driver.pipeline import PASSES
from gradsmith.ir import Weight
from tests.training.models import backbone, var

TOKENS, CLASSES = 2048, 32768


def spelled_out_attention():
    x, w = var("x", (2, 2, TOKENS, 16)), var("w", (16, 16))
    h = x @ w
    scores = op.nn.softmax(h @ op.permute_dims(h, (0, 1, 3, 2)) * 0.25, -1)
    target = var("target", x.shape)
    return x, w, scores @ h, gs.loss.MSELoss(), target, 4 * TOKENS * TOKENS * 4


def wide_head():
    x, w = var("x", (TOKENS, 16)), var("w", (16, CLASSES))
    labels = var("labels", (TOKENS,), "int64")
    return x, w, x @ w, gs.loss.CrossEntropyLoss(), labels, TOKENS * CLASSES * 4


@pytest.mark.parametrize("case", [spelled_out_attention, wide_head])
def test_a_compiled_function_plans_the_memory_of_a_trainer(case):
    x, w, output, loss, target, square = case()
    weights = {"w": Weight(np.zeros(w.shape, "float32"))}
    trainer = gs.Trainer.create(backbone([x], [w], output, (), weights), loss, gs.optimizer.SGD(1))
    trained = trainer._engine.train.scratch_bytes(x.shape, target.shape)

    value = loss._expression(output, target)
    function = gs.compile(gs.Function([x, w, target], [value, *gs.grad(value, [w])]))
    planned = function.program("main").scratch_bytes(x.shape, w.shape, target.shape)
    assert planned < square / 4
    assert abs(planned - trained) <= w.type.nbytes + 4096  # a trainer's gradient is no result


def test_a_dump_has_every_pass():
    x = var("x", ("n",))
    dump = gs.compile(gs.Function([x], gs.grad(op.sum(op.tanh(x)), [x]))).program("main").dumps()
    assert list(dump) == ["input", *PASSES, "loops", "llvm", "assembly"]
