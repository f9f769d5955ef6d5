"""Mixtures of experts, and LLaVA, as transformers builds them: losses and updates."""

import copy

import numpy as np
import pytest
import torch
import transformers as hf

import gradsmith as gs
from tests.capture.twins import descend, same_as_eager

SIZES = {
    "vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False,
    "initializer_range": 0.3,
}  # fmt: skip
EXPERTS = {
    "Mixtral": {"num_local_experts": 4, "output_router_logits": True},
    "Qwen3Moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 8},
    "GptOss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 8,
        "sliding_window": 3,
    },
}
IMAGE_TOKEN, PATCHES = 31, 4


def text(rows, length):
    ids, mask = (
        torch.randint(IMAGE_TOKEN, (rows, length)),
        torch.ones(rows, length, dtype=torch.long),
    )
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def text_and_images(rows, length):
    batch = text(rows, length + PATCHES)
    for row in range(rows):
        places = slice(row % 2, row % 2 + PATCHES)
        batch["input_ids"][row, places], batch["labels"][row, places] = IMAGE_TOKEN, -100
    return batch | {"pixel_values": torch.randn(rows, 3, 8, 8)}


def built(name, experts=None):
    if name == "Llava":
        vision = hf.CLIPVisionConfig(
            hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2,
            image_size=8, patch_size=4,
        )  # fmt: skip
        config = hf.LlavaConfig(
            vision_config=vision, text_config=hf.LlamaConfig(**SIZES), image_token_index=IMAGE_TOKEN
        )
        return hf.LlavaForConditionalGeneration(config), text_and_images
    chosen = {"experts_implementation": experts} if experts else {}
    config = getattr(hf, f"{name}Config")(**SIZES, **EXPERTS[name], **chosen)
    return getattr(hf, f"{name}ForCausalLM")(config), text


SHAPES = [(3, 6), (2, 9), (1, 5)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "experts"),
    [("Mixtral", "eager"), ("Qwen3Moe", None), ("GptOss", None), ("Llava", None)],
)
def test_imported(name, experts):
    model, batch = built(name, experts)
    dynamic = {key: {1: "length"} for key in text(1, 3)}
    backbone = gs.from_torch(model, batch(2, 5), dynamic)
    trainer = gs.Trainer.create(backbone, None, gs.optimizer.SGD(0.1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for shape in SHAPES:
        data = batch(*shape)
        expected = descend(optimizer, model(**data).loss).item()
        assert trainer.update(data, ()) == pytest.approx(expected, rel=1e-4)
    trainer.copy_to(trained := copy.deepcopy(model))
    for ours, theirs in zip(trained.parameters(), model.parameters(), strict=True):
        np.testing.assert_allclose(ours.detach(), theirs.detach(), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Mixtral", "Llava"])
def test_jitted(name):
    def script(jit):
        model, batch = built(name)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = jit(lambda data: descend(optimizer, model(**data).loss))
        for shape in [(3, 6), (2, 9), (4, 5)]:
            yield step(batch(*shape)), model

    # LLaVA's loop over images is Python's own: each count is a trace.
    assert same_as_eager(script) <= (3 if name == "Llava" else 2)
