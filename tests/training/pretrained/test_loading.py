import copy
import os
import pickle
import shutil

import numpy as np
import peft
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers

import gradsmith as gs
from gradsmith.runtime.mapped import sources_of
from gradsmith.training.quantize import cache
from tests.training.pretrained.models import assert_same_logits, loaded, tokens, write_llama

LORA = gs.transform.LoRA(["*.q_proj", "*.down_proj"], rank=4, alpha=6)


def trainer_of(module):
    return gs.Trainer.create(LORA(module), None, gs.optimizer.Adam(0.02))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("base"), shard="100KB")
    return folder, gs.from_pretrained(folder, tokens())


def test_frozen_weights_stay_in_their_files_and_their_dtype(base):
    folder, module = base
    assert all(sources_of(weight.array) for weight in module.weights.values())
    assert module.weights["model.embed_tokens.weight"].aliases == ("lm_head.weight",)
    trainer = trainer_of(module)
    table = trainer._engine.memory.view("model.embed_tokens.weight")
    assert table.dtype.name == "bfloat16"
    assert np.shares_memory(table, module.weights["model.embed_tokens.weight"].array)
    for batch in (tokens(1, 12), tokens(3, 2)):
        assert_same_logits(trainer, loaded(folder), batch)


@pytest.mark.slow
def test_quantized_training_matches_pytorch_and_copies_and_exports(base, tmp_path):
    folder, batch = base[0], tokens(2, 11)
    trainer = trainer_of(gs.from_pretrained(folder, tokens(), quantize="int4"))
    trainer.update(batch)
    trainer.copy_to(model := loaded(folder))
    expected = model(**batch).loss.item()
    others = copy.deepcopy(trainer), pickle.loads(pickle.dumps(trainer))
    losses = [float(each.update(batch)) for each in (trainer, *others)]
    assert losses == [pytest.approx(expected, rel=1e-5)] * 3
    trainer.export_library(tmp_path)
    assert (tmp_path / "model.frozen").stat().st_size < 0.6 * sum(
        file.stat().st_size for file in folder.glob("*.safetensors")
    )
    trainer.load(tmp_path / "model.state")


def test_the_quantized_form_is_cached_until_it_is_damaged(base, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADSMITH_CACHE_DIR", str(tmp_path))
    encoded, encode = [], cache.encode
    monkeypatch.setattr(cache, "encode", lambda *args: encoded.append(args) or encode(*args))

    def codes():
        encoded.clear()
        array = (
            gs.transform.Quantize("int8")(base[1]).weights["model.embed_tokens.weight.codes"].array
        )
        assert sources_of(array)
        return array.tobytes(), len(encoded)

    first, count = codes()
    assert count == 8 and codes() == (first, 0)
    (entry,) = (tmp_path / "weights").iterdir()
    damaged = b"damage" + entry.read_bytes()[6:]
    entry.unlink()
    entry.write_bytes(damaged)
    assert codes() == (first, 8)
    monkeypatch.setenv("GRADSMITH_WEIGHT_CACHE_MB", "0")
    assert codes() == (first, 8)


@pytest.mark.slow
def test_a_checkpoint_knows_its_base_by_hash(tmp_path):
    folder, small, whole = write_llama(tmp_path / "base"), tmp_path / "small", tmp_path / "whole"
    trainer = trainer_of(gs.from_pretrained(folder, tokens()))
    trainer.update(tokens())
    trainer.save(small)
    trainer.save(whole, self_contained=True)
    assert all(
        "lora" in n or n.startswith("gradsmith/") for n in safetensors.numpy.load_file(small)
    )
    assert whole.stat().st_size > (folder / "model.safetensors").stat().st_size

    moved = shutil.move(folder, tmp_path / "moved")
    with pytest.raises(gs.Error, match="there is no folder"):
        gs.from_pretrained(folder, tokens())
    trainer.save(tmp_path / "orphan")  # its base may be gone for good
    assert (tmp_path / "orphan").stat().st_size == whole.stat().st_size
    resumed = trainer_of(gs.from_pretrained(moved, tokens()))
    resumed.load(small)
    expected = trainer.update(tokens())
    assert resumed.update(tokens()) == expected

    other = trainer_of(gs.from_pretrained(write_llama(tmp_path / "other", seed=1), tokens()))
    before = other.export_params()
    for load in (other.load, other.load_params):
        with pytest.raises(gs.Error, match=r"leaves out the frozen weights.*other values in model"):
            load(small)
    assert all(np.array_equal(x, before[name]) for name, x in other.export_params().items())
    other.load(whole)
    assert other.update(tokens()) == expected
    assert loaded(tmp_path / "other").lm_head.weight[0, 0] == float(before["lm_head.weight"][0, 0])


@pytest.mark.slow
def test_old_names_mixed_dtypes_and_a_new_head(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, vocab_size=1056)
    transformers.BertForMaskedLM(config).save_pretrained(base := tmp_path / "base")
    tensors = safetensors.torch.load_file(base / "model.safetensors")
    tensors = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma"): x.half()
        if x.ndim > 1
        else x + 0.01 * torch.randn_like(x)
        for name, x in tensors.items()
    }
    os.remove(base / "model.safetensors")
    safetensors.torch.save_file(tensors, base / "model.safetensors")
    kind = transformers.AutoModelForSequenceClassification
    batch = tokens() | {
        "attention_mask": torch.ones(2, 9, dtype=int),
        "labels": torch.tensor([2, 0]),
    }
    module = gs.from_pretrained(base, batch, model_class=kind, num_labels=3)
    trainer = gs.Trainer.create(
        gs.transform.LoRA(["*.query", "*.word_embeddings", "*.value"])(module),
        None,
        gs.optimizer.Adam(0.02),
        trainable=["*.lora_*", "classifier.*", "*.value.bias"],
    )
    for _ in range(2):
        trainer.update(batch)
    trainer.save_pretrained(tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(loaded(base, kind, num_labels=3), tmp_path / "adapter")
    assert_same_logits(trainer, model, batch)


@pytest.mark.slow
def test_an_encoder_and_a_decoder_each_have_a_length(tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, vocab_size=1056, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    trainer = gs.Trainer.create(gs.from_pretrained(tmp_path, tokens()), None, gs.optimizer.SGD(0))
    batch = tokens(3, 7) | {"labels": tokens(3, 4)["labels"]}
    expected = loaded(tmp_path, transformers.AutoModelForSeq2SeqLM)(**batch).loss.item()
    assert trainer.evaluate([batch])["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_experts_that_are_stacked_on_loading_are_saved_apart_again(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 1056}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 3}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    model.bfloat16().save_pretrained(tmp_path / "base")
    module = gs.from_pretrained(tmp_path / "base", tokens(), quantize="int8")
    assert "model.layers.0.mlp.experts.down_proj.codes" in module.weights
    trainer = gs.Trainer.create(module, None, gs.optimizer.SGD(0))
    trainer.save_pretrained(tmp_path / "saved")
    assert_same_logits(trainer, loaded(tmp_path / "saved"), tokens(seed=1))


def test_mistakes_are_named(base, tmp_path):
    folder = shutil.copytree(base[0], tmp_path / "copy")
    with pytest.raises(gs.Error, match="no setting num_lables"):
        gs.from_pretrained(folder, tokens(), num_lables=3)
    with pytest.raises(gs.Error, match="model class of transformers"):
        gs.from_pretrained(folder, tokens(), model_class=torch.nn.Linear)
    shard = min(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(gs.Error, match=f"{shard.name} is truncated"):
        gs.from_pretrained(folder, tokens())
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(gs.Error, match=r"has no model\.safetensors"):
        gs.from_pretrained(folder, tokens())
    with pytest.raises(gs.Error, match=r"has no config\.json"):
        gs.from_pretrained(tmp_path, tokens())
