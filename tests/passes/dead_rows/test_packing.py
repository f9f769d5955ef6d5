import random

import numpy as np
import pytest
import torch
import transformers as hf

import gradsmith as gs
from gradsmith.driver.pipeline import run_passes
from gradsmith.ir import Tuple, postorder
from gradsmith.ir.dims import Symbol, counts_of
from gradsmith.ir.graph import is_call
from gradsmith.ops.interpreter import evaluate
from gradsmith.passes.autodiff.expand import expand_gradients
from gradsmith.passes.dead_rows.packing import skip_dead_rows
from tests.capture.twins import descend, same_as_eager
from tests.passes.dead_rows.models import SIZES, TokenModel


def products(root):
    """How many contractions run on chosen rows, and how many on all."""
    calls = [node for node in postorder([root]) if is_call(node, gs.op.contract)]
    packed = sum(bool(counts_of(d for arg in call.args for d in arg.shape)) for call in calls)
    return packed, len(calls) - packed


def check(seed, compiled):
    model, rng = TokenModel(random.Random(seed)), np.random.default_rng(seed)
    skipping = skip_dead_rows(model.result, least_intensity=0)
    plain, packed = expand_gradients(model.result), expand_gradients(skipping)
    if compiled:
        module = gs.IRModule.from_expr(gs.Function(model.params, packed))
        run = gs.VirtualMachine(gs.compile(module), gs.cpu())["main"]
    sizes = {Symbol(name): size for name, size in SIZES.items()}
    for share in (0.5, 0, 1):
        values = model.values(rng, share)
        found = run(*map(values.get, model.params)) if compiled else evaluate(packed, values, sizes)
        for ours, theirs in zip(found, evaluate(plain, values, sizes), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-9, 1e-9, err_msg=f"seed {seed}")
    return products(skipping)[0] > 0


def test_losses_and_gradients_are_those_of_all_rows():
    assert sum(check(seed, compiled=seed < 2) for seed in range(12)) > 6


@pytest.mark.slow
def test_many_models():
    assert sum(check(seed, compiled=seed % 20 == 0) for seed in range(100, 200)) > 50


def test_a_result_that_is_seen_keeps_all_its_rows():
    model = TokenModel(random.Random(0))
    hidden = [node for node in postorder([model.result]) if is_call(node, gs.op.matmul)]
    root = Tuple([model.result, *hidden])
    assert skip_dead_rows(root, least_intensity=0) is root


def fine_tune(kind, config, make_labels):
    """Returns the graph of the step, which must match eager mode's."""
    steps = []

    def script(jit):
        model = kind(config)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        steps.append(jit(lambda batch: descend(optimizer, model(**batch).loss)))
        for lengths in ([3, 7, 1], [7, 2, 4, 7]):
            mask = (torch.arange(7) < torch.tensor(lengths)[:, None]).long()
            ids = torch.randint(1, 30, mask.shape) * mask
            yield steps[-1]({"input_ids": ids, "attention_mask": mask, "labels": make_labels(ids)})
        yield model

    same_as_eager(script)
    program = steps[-1]._variants[0].program
    return run_passes(program.routine, program.options, "rows").roots


SHAPE = {"hidden_size": 192, "intermediate_size": 768, "num_hidden_layers": 2}


def test_an_encoder_skips_its_padding():
    config = hf.BertConfig(
        vocab_size=30, num_attention_heads=2, problem_type="single_label_classification",
        hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **SHAPE,
    )  # fmt: skip
    root = fine_tune(hf.BertForSequenceClassification, config, lambda ids: ids[:, 0] % 2)
    assert products(root) == (12, 2)  # all but the pooler and the classifier


@pytest.mark.slow
def test_a_decoder_skips_its_padding():
    config = hf.LlamaConfig(
        vocab_size=1100, num_attention_heads=4, num_key_value_heads=2, use_cache=False, **SHAPE
    )
    root = fine_tune(hf.LlamaForCausalLM, config, lambda ids: ids.masked_fill(ids < 9, -100))
    assert products(root) == (14, 0)


def test_a_profile_counts_only_the_work_on_live_rows():
    first, second = torch.randn(8, 2048), torch.randn(2048, 3)
    step = gs.jit(lambda x, mask: (x @ first @ second * mask[..., None]).sum())
    profile = step.profile(torch.randn(4, 5, 8), torch.arange(20).reshape(4, 5) < 7)
    flops = sum(each.flops for each in profile.kernels if each.name == "contraction")
    assert flops == 2 * 7 * 2048 * (8 + 3)


@pytest.mark.parametrize("rows", [0, 1])
def test_a_slice_of_one_row_leaves_the_sum_before_it_whole(rows):
    n = gs.ir.symbol("n")
    x, w = (gs.Var(name, gs.TensorType((4, 4))) for name in "xw")
    kept = gs.Var("kept", gs.TensorType((n, 1), "bool"))
    total = gs.op.sum(x @ w, 0, keepdims=True)
    result = gs.op.where(kept, gs.op.slice(total, (0, 0), (n, 4), (1, 1)), 0.0)
    ones = np.ones((4, 4), "float32")
    values = {x: ones, w: ones, kept: np.ones((rows, 1), bool)}
    found = evaluate(skip_dead_rows(result, least_intensity=0), values, {Symbol("n"): rows})
    np.testing.assert_array_equal(found, np.full((rows, 4), 16))
