"""Families of transformers train as they are built, with labels and padding, at changing sizes."""

import copy

import numpy as np
import pytest
import torch
import transformers as hf

import gradsmith as gs
from tests.frontends.torch.test_architectures import ENCODER, TEXT, VOCABULARY

pytestmark = [pytest.mark.families, pytest.mark.filterwarnings("ignore")]
SIZES = [(3, 7), (2, 9), (1, 4)]
RATE = 0.1


def mask(rows, length, hidden=2):
    kept = torch.ones(rows, length, dtype=torch.int64)
    kept[1:, -hidden:] = 0
    return kept


def text(rows, length):
    ids, kept = torch.randint(3, VOCABULARY, (rows, length)), mask(rows, length)
    return {"input_ids": ids, "attention_mask": kept, "labels": ids.masked_fill(kept == 0, -100)}


def captions(rows, length):
    images = {"pixel_values": torch.randn(rows, 3, 8, 8), "return_loss": True}
    return {key: value for key, value in text(rows, length).items() if key != "labels"} | images


def segments(rows, length):
    labels = torch.randint(3, (rows, 4 * length, 16))
    labels[:, -2:] = 255
    return {"pixel_values": torch.randn(rows, 3, 4 * length, 16), "labels": labels}


def speech(rows, length):
    labels = torch.randint(1, 6, (rows, length // 2)).masked_fill(
        mask(rows, length // 2, 1) == 0, -100
    )
    sound = {
        "input_values": torch.randn(rows, 9 * length),
        "attention_mask": mask(rows, 9 * length, 9),
    }
    return sound | {"labels": labels}


def along(*names, **others):
    return {name: {1: "length"} for name in names} | others


def without_dropout(config):
    for name in config.to_dict():
        if "drop" in name and isinstance(getattr(config, name), float):
            setattr(config, name, 0.0)
    return config


def deberta():
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
    config = hf.DebertaV2Config(**TEXT, **relative, max_position_embeddings=16)
    return hf.DebertaV2ForMaskedLM(without_dropout(config))


def clip():
    vision = {**ENCODER, "image_size": 8, "patch_size": 4}
    words = {**TEXT, "bos_token_id": 0, "eos_token_id": 2}
    return hf.CLIPModel(hf.CLIPConfig(text_config=words, vision_config=vision, projection_dim=8))


def segformer():
    config = hf.SegformerConfig(
        num_encoder_blocks=2, depths=[1, 1], sr_ratios=[2, 1], hidden_sizes=[4, 8],
        patch_sizes=[7, 3], strides=[4, 2], num_attention_heads=[1, 2], mlp_ratios=[2, 2],
        decoder_hidden_size=8, num_labels=3,
    )  # fmt: skip
    return hf.SegformerForSemanticSegmentation(without_dropout(config))


def wav2vec2():
    config = hf.Wav2Vec2Config(
        **ENCODER, vocab_size=6, conv_dim=(4, 4), conv_stride=(2, 2), conv_kernel=(4, 3),
        num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, mask_time_prob=0.0,
        ctc_loss_reduction="mean",
    )  # fmt: skip
    return hf.Wav2Vec2ForCTC(without_dropout(config))


def bloom():
    return hf.BloomForCausalLM(
        hf.BloomConfig(vocab_size=VOCABULARY, hidden_size=16, n_layer=1, n_head=4)
    )


def mamba():
    config = hf.MambaConfig(vocab_size=VOCABULARY, hidden_size=8, state_size=4, num_hidden_layers=1)
    return hf.MambaForCausalLM(config)


WORDS = along("input_ids", "attention_mask", "labels")
FAMILIES = {
    bloom: (text, WORDS),
    deberta: (text, WORDS),
    mamba: (text, WORDS),
    clip: (captions, along("input_ids", "attention_mask")),
    segformer: (segments, {"pixel_values": {2: "height"}, "labels": {1: "height"}}),
    wav2vec2: (speech, along("input_values", "attention_mask", labels={1: "letters"})),
}


def training_step(model):
    optimizer = torch.optim.SGD(model.parameters(), RATE)

    def step(batch):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def assert_trains_alike(model, step, weights, batches):
    before, eager = copy.deepcopy(model.state_dict()), training_step(model)
    for batch in batches:
        assert step(batch) == pytest.approx(eager(batch), rel=2e-4, abs=1e-6)
    found = weights()
    for name, expected in model.state_dict().items():
        moved = float((expected - before[name]).abs().max())
        np.testing.assert_allclose(found[name], expected, 1e-6, 1e-3 * moved + 1e-6, err_msg=name)


@pytest.mark.parametrize("make", FAMILIES)
def test_with_a_trainer(make):
    model, (batch, dynamic) = make(), FAMILIES[make]
    backbone = gs.from_torch(model, batch(*SIZES[0]), dynamic)
    trainer = gs.Trainer.create(backbone, None, gs.optimizer.SGD(RATE))
    assert_trains_alike(
        model,
        lambda batch: trainer.update({k: v for k, v in batch.items() if torch.is_tensor(v)}, ()),
        lambda: trainer.export_params() | trainer.export_states(),
        [batch(*sizes) for sizes in SIZES],
    )


@pytest.mark.parametrize("make", [wav2vec2])
def test_with_jit(make):
    model, batches = make(), [FAMILIES[make][0](*sizes) for sizes in SIZES[:2]]
    twin = copy.deepcopy(model)
    assert_trains_alike(model, gs.jit(training_step(twin)), twin.state_dict, batches)
