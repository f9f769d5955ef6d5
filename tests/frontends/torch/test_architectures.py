"""Small random configurations of well-known families, at sizes other than the example's."""

import pytest
import torch
import transformers as hf
from torch import nn

import gradsmith as gs
from tests.frontends.torch.agreement import assert_close, check, run

VOCABULARY = 23
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
ENCODER |= {"intermediate_size": 12}
TEXT = {**ENCODER, "vocab_size": VOCABULARY}
DECODER = {**TEXT, "num_key_value_heads": 2, "use_cache": False}


def tokens(rows, extra=0):
    return torch.randint(3, VOCABULARY, (rows, 2 * rows - 1 + extra))


def padded(rows):
    mask = torch.ones_like(ids := tokens(rows))
    mask[1:, -1:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def labelled(rows):
    return {**padded(rows), "labels": tokens(rows, 1)}


def pixels(rows):
    return {"pixel_values": torch.randn(rows, 3, 16, 16)}


def sequences(*names, **others):
    return {name: {1: "seq"} for name in names} | {k: {1: v} for k, v in others.items()}


def gpt2(**options):
    quiet = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop", "bos_token_id"), 0)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": VOCABULARY, "n_positions": 9}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **quiet, eos_token_id=0, **options))


def test_gpt2_with_its_own_loss():
    def inputs(rows):
        return dict.fromkeys(("input_ids", "labels"), tokens(rows, 1))

    module = check(gpt2(use_cache=False), inputs, dynamic=sequences("input_ids", "labels"))
    assert module.weights["transformer.wte.weight"].aliases == ("lm_head.weight",)


def test_gpt2_leaves_its_cache_out_and_its_attention_is_causal():
    model, ids = gpt2().eval(), tokens(3)
    module = gs.from_torch(model, tokens(2), sequences("input_ids"))
    (logits,) = run(module, ids)
    assert_close(logits, model(ids).logits, "logits", 2e-5)
    assert 'causal_mask="TopLeft"' in module.script()


TEXT_MODELS = {
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT)),
    "roberta": lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(**TEXT)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)),
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=4)),
}


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_with_padding(name):
    check(TEXT_MODELS[name]().eval(), padded, dynamic=sequences("input_ids", "attention_mask"))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=VOCABULARY, **sizes, decoder_start_token_id=0, use_cache=False)
    return hf.T5ForConditionalGeneration(config).eval()


def bart():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = hf.BartConfig(vocab_size=VOCABULARY, d_model=8, **both, dropout=0.0, use_cache=False)
    return hf.BartForConditionalGeneration(config)


@pytest.mark.parametrize("make", [t5, bart])
def test_encoder_decoder(make):
    dynamic = sequences("input_ids", "attention_mask", labels="target")
    check(make(), labelled, dynamic=dynamic)


def test_resnet_trains_its_batch_norms():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
    model = hf.ResNetForImageClassification(config).double()
    module = check(model, lambda n: (pixels(n)["pixel_values"].double(),), tolerance=1e-8)
    assert module.attrs["state_num"] == 3 * sum(type(m) is nn.BatchNorm2d for m in model.modules())


IMAGE_MODELS = {
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**ENCODER, image_size=16, patch_size=8)
    ),
    "convnext": lambda: hf.ConvNextForImageClassification(
        hf.ConvNextConfig(num_stages=2, hidden_sizes=[4, 8], depths=[1, 1])
    ),
    "mobilenet": lambda: hf.MobileNetV1ForImageClassification(
        hf.MobileNetV1Config(depth_multiplier=0.01, initializer_range=0.4)
    ),
}


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_images(name):
    check(IMAGE_MODELS[name]().eval(), pixels)


@pytest.mark.parametrize("batch_first", [True, False])
def test_transformer_encoder_layer(batch_first):
    def inputs(rows):
        x, hidden = torch.randn(rows, 2 * rows - 1, 8), padded(rows)["attention_mask"] == 0
        return {"src": x if batch_first else x.transpose(0, 1), "src_key_padding_mask": hidden}

    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=batch_first)
    axes = {1: "seq"} if batch_first else {0: "seq", 1: "batch"}
    check(layer, inputs, dynamic={"src": axes, "src_key_padding_mask": {1: "seq"}})
