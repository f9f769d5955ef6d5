from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from gradsmith import grad, op
from gradsmith.backends.cpu import CPU
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.ir import Graph, Tuple, Weight
from gradsmith.ir.routine import Routine
from gradsmith.ops.composite import Composite
from gradsmith.passes.precision import TILED
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program
from gradsmith.target import host_target
from tests.runtime.deep_models import Weights, batch, planned_arena, trainer_of
from tests.training.models import backbone, classifier, cross_entropies, data, var


def rounded(x):
    return x.astype("float32").astype(ml_dtypes.bfloat16).astype("float64")


def run(body, *arrays):
    """`body(x, w)`, and the gradients of its product with `dy`, in mixed precision."""
    x, w, dy = params = tuple(var(f"a{n}", a.shape, a.dtype) for n, a in enumerate(arrays))
    y = body(x, w)
    routine = Routine(Graph(params, Tuple([y, *grad(y, [x, w], dy)])))
    return Program(routine, CompileOptions(host_target(), "bfloat16"))(Memory(), *arrays)


def normals(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize(("dtype", "read"), [("float32", rounded), ("float64", np.asarray)])
def test_float32_operands_are_rounded_and_sums_are_not(dtype, read):
    arrays = normals((37, 300), (19, 300), (37, 19), dtype=dtype)
    x, w, dy = map(read, arrays)
    found = run(lambda x, w: x @ op.permute_dims(w), *arrays)
    for actual, expected in zip(found, (x @ w.T, dy @ w, dy.T @ x), strict=True):
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)


def test_convolutions():
    import torch

    arrays = normals((2, 3, 7, 7), (5, 3, 3, 3), (2, 5, 4, 4))
    x, w, dy = (torch.tensor(rounded(each), requires_grad=True) for each in arrays)
    y = torch.nn.functional.conv2d(x, w, stride=2, padding=1)
    found = run(lambda x, w: op.nn.conv2d(x, w, strides=2, padding=1), *arrays)
    for actual, expected in zip(found, (y, *torch.autograd.grad(y, (x, w), dy)), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), rtol=1e-5, atol=1e-5)


def test_master_weights_take_steps_that_bfloat16_would_lose():
    full, mixed = classifier(), classifier(precision="bfloat16")
    start = full.export_params()
    for trainer in (full, mixed):
        trainer.lr = 1e-3
        trainer.update(*data(32))
    for name, old in start.items():
        expected, actual = (each.export_params()[name] - old for each in (full, mixed))
        assert actual.dtype == "float32"
        assert 0 < np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("dots", [False, True])
def test_a_wide_heads_loss_is_that_of_rounded_operands(dots):
    x, w = (each * 3 for each in normals((50, 40), (40, 1100)))
    labels = (x @ w).argmax(1)  # so the loss is small beside the logits, and shows any mismatch
    params = [var("x", ("n", 40)), var("w", w.shape)]
    model = backbone(params[:1], params[1:], params[0] @ params[1], weights={"w": Weight(w)})
    target = replace(host_target(), dots_bfloat16=dots)
    trainer = trainer_of(model, precision="bfloat16", target=target)
    expected = cross_entropies(rounded(x) @ rounded(w), labels).mean()
    assert "linear_logsumexp" in trainer.dump()["loops"]
    np.testing.assert_allclose(trainer.update(x, labels), expected, atol=2e-5)


def bytes_kept(activation, precision):
    """For each element of a layer's output, by how the arena grows with depth."""

    def arena(depth):
        new = Weights()
        h = x = var("x", ("n", 64))
        for _ in range(depth):
            h = activation(h @ new(64, 64))
        model = new.backbone(x, h @ new(64, 3))
        return planned_arena(trainer_of(model, precision=precision), batch(model, 8192))

    return round((arena(8) - arena(4)) / (4 * 8192 * 64))


def test_what_only_contractions_read_back_is_kept_in_half_and_nothing_twice():
    # The slope of sin reads its input, and that of tanh its output.
    assert [bytes_kept(op.sin, each) for each in ("float32", "bfloat16")] == [4 + 4, 4 + 2]
    assert [bytes_kept(op.tanh, each) for each in ("float32", "bfloat16")] == [4, 4]


def test_every_composite_with_a_kernel_stays_whole():
    assert set(TILED) == {each for each in CPU.lowerings if isinstance(each, Composite)}
