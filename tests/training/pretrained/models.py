"""Tiny models with random weights, in folders as transformers writes them."""

import numpy as np
import torch
import transformers

WORDS = 1056  # enough for the head to be fused with its loss


def write_llama(folder, dtype=torch.bfloat16, seed=0, shard="1GB", **changes):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": WORDS}
    sizes |= {"tie_word_embeddings": True, "initializer_range": 0.1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | changes))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return folder


def loaded(folder, kind=transformers.AutoModelForCausalLM, **changes):
    return kind.from_pretrained(folder, dtype=torch.float32, **changes)


def tokens(rows=2, length=9, seed=0):
    ids = torch.from_numpy(np.random.default_rng(seed).integers(3, WORDS, (rows, length)))
    return {"input_ids": ids, "labels": ids.clone()}


def assert_same_logits(trainer, model, batch):
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    expected = model.eval()(**inputs).logits.detach()
    np.testing.assert_allclose(trainer.predict(inputs), expected, atol=2e-5, rtol=1e-4)
