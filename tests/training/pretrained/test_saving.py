import peft
import pytest
import torch
import transformers

import gradsmith as gs
from tests.training.pretrained.models import assert_same_logits, loaded, tokens, write_llama


def trained(module):
    trainer = gs.Trainer.create(module, None, gs.optimizer.Adam(0.02))
    for _ in range(2):
        trainer.update(tokens())
    return trainer


@pytest.mark.slow
def test_transformers_loads_a_model_that_was_trained_whole(tmp_path):
    base = write_llama(tmp_path / "base")
    trainer = trained(gs.from_pretrained(base, tokens()))
    assert {x.dtype.name for x in trainer.export_params().values()} == {"float32"}
    trainer.save_pretrained(tmp_path / "tuned")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_logits(trainer, model, tokens(seed=1))


@pytest.mark.slow
def test_adapters_of_transposed_layers_and_of_a_tied_table(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=1056, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(base := tmp_path / "base")
    lora = gs.transform.LoRA(["*.c_attn", "*.wte"], rank=3, alpha=4.5)
    trainer = trained(lora(gs.from_torch(loaded(base), tokens())))
    trainer.save_pretrained(tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(loaded(base), tmp_path / "adapter")
    assert_same_logits(trainer, adapted, tokens(seed=1))
    trainer.save_pretrained(tmp_path / "merged", merge=True)
    assert_same_logits(trainer, loaded(tmp_path / "merged"), tokens(seed=1))
    for folder, merge in ((base, False), (tmp_path / "adapter", True)):
        with pytest.raises(gs.Error, match="cannot share a folder"):
            trainer.save_pretrained(folder, merge=merge)


def test_another_kind_of_model_is_sent_to_copy_to(tmp_path):
    module = gs.from_torch(torch.nn.Linear(2, 2).eval(), torch.ones(2, 2))
    trainer = gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.SGD(0.1))
    with pytest.raises(gs.Error, match="copy_to"):
        trainer.save_pretrained(tmp_path)
