import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

ROOT = Path(__file__).parents[2]


def assert_tunes(text, out, length, options, monkeypatch, capsys):
    """The printed loss falls, and the saved model has that loss in transformers."""
    arguments = [str(text), str(out), f"--length={length}", *options]
    monkeypatch.setattr(sys, "argv", ["finetune_gpt2.py", *arguments])
    runpy.run_path(str(ROOT / "examples" / "finetune_gpt2.py"), run_name="__main__")
    line = re.search("held-out loss: (.*)", capsys.readouterr().out)[1]
    losses = [float(loss) for loss in line.split("->")]
    assert losses[-1] < losses[0] - 0.05

    tokens = torch.tensor(hf.AutoTokenizer.from_pretrained(out)(text.read_text())["input_ids"])
    rows = tokens.unfold(0, length + 1, length)
    held_out = rows[-round(len(rows) / 10) :]
    logits = hf.AutoModelForCausalLM.from_pretrained(out)(held_out[:, :-1]).logits
    loss = torch.nn.functional.cross_entropy(logits.mT, held_out[:, 1:])
    assert loss.item() == pytest.approx(losses[-1], abs=2e-3)


@pytest.mark.slow
def test_a_small_model(tmp_path, monkeypatch, capsys):
    torch.manual_seed(0)
    words = ["one", "two", "three", "four", "five"]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "one"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "small")
    sizes = {"vocab_size": 5, "n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 8}
    config = hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    hf.GPT2LMHeadModel(config).save_pretrained(tmp_path / "small")
    (text := tmp_path / "text.txt").write_text(" ".join(words * 50))
    options = [f"--model={tmp_path / 'small'}", "--lr=0.02"]
    assert_tunes(text, tmp_path / "out", 8, options, monkeypatch, capsys)


@pytest.mark.models
def test_distilgpt2(tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text.txt").write_text((ROOT / "LICENSE").read_text()[:5000])
    assert_tunes(text, tmp_path / "out", 32, ["--epochs=1"], monkeypatch, capsys)
