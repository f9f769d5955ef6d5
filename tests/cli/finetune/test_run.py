import json
import signal

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import gradsmith as gs
from gradsmith.cli import main
from gradsmith.training.fit.progress import ProgressDisplay
from tests.cli.finetune.tokenizer import by_characters
from tests.training.pretrained.models import loaded, write_llama


def write_data(path, count):
    def chat(n):
        turns = {"user": f"What follows {n}?", "assistant": f"Ahoy! It is {n + 1}, matey."}
        return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}

    path.write_text("\n".join(json.dumps(chat(n * n)) for n in range(count)))
    return path


@pytest.fixture
def finetune(capsys):
    def run(*args, status=0):
        found = main(["finetune", *map(str, args), "--json"])
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else json.loads(out)

    return run


@pytest.fixture
def tiny(tmp_path):
    by_characters().save_pretrained(write_llama(tmp_path / "base"))
    return tmp_path / "base", write_data(tmp_path / "data.jsonl", 14)


def assert_peft_gives_our_logits(model, adapter, tolerance):
    ids = np.arange(5, 25).reshape(2, 10)
    layers = json.loads((adapter / "adapter_config.json").read_text())["target_modules"]
    backbone = gs.from_pretrained(model, {"input_ids": ids[:, :8], "labels": ids[:, :8]})
    trainer = gs.Trainer.create(
        gs.transform.LoRA(layers, 8, 16)(backbone), None, gs.optimizer.SGD(0)
    )
    trainer.load_params(adapter / "checkpoint.safetensors")
    # In float32, PyTorch's own rounding over 30 layers would take most of the tolerance.
    tuned = peft.PeftModel.from_pretrained(loaded(model), adapter).double()
    expected = tuned(input_ids=torch.from_numpy(ids)).logits.detach()
    np.testing.assert_allclose(trainer.predict({"input_ids": ids}), expected, atol=tolerance)
    with tuned.disable_adapter():
        assert (tuned(input_ids=torch.from_numpy(ids)).logits - expected).abs().max() > 0.1


def test_the_held_out_loss_falls_and_peft_loads_the_adapter(tiny, tmp_path, finetune):
    adapter = tmp_path / "adapter"
    result = finetune(*tiny, "-o", adapter, "--epochs", 3, "--lr", 0.02, "--sample-tokens", 4)
    assert result["steps"] == 12 and result["val_loss"] < result["base_val_loss"] - 1
    assert result["prompt"].endswith("?<end>[a]") and len(result["sample"]) <= 4
    assert_peft_gives_our_logits(tiny[0], adapter, 1e-4)
    assert "is not empty" in finetune(*tiny, "-o", adapter, status=1)
    assert "rank = 8" in finetune(*tiny, "-o", adapter, "--resume", "--rank", 4, status=1)
    assert "holds a model" in finetune(*tiny, "-o", tiny[0], "--force", status=1)


@pytest.mark.slow
def test_a_run_that_is_interrupted_ends_as_one_that_is_not(tiny, tmp_path, finetune, monkeypatch):
    options = ["--epochs", 2, "--lr", 0.02, "--quantize", "int4", "--batch-size", 3]
    options += ["--accumulate", 2, "--sample-tokens", 0]
    finetune(*tiny, "-o", tmp_path / "whole", *options)

    def interrupt(display, batch, *_):
        if (display._epoch, batch) == (2, 3):
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(ProgressDisplay, "batch", interrupt)
        assert "--resume" in finetune(*tiny, "-o", tmp_path / "parts", *options, status=130)
    assert finetune(*tiny, "-o", tmp_path / "parts", "--resume", "--sample-tokens", 0)["steps"] == 6
    whole, parts = (
        safetensors.numpy.load_file(tmp_path / name / "adapter_model.safetensors")
        for name in ("whole", "parts")
    )
    assert all(np.array_equal(whole[name], parts[name]) for name in whole)


def test_a_model_that_is_not_causal_is_refused(tmp_path, finetune):
    transformers.BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(tmp_path / "bert")
    data = write_data(tmp_path / "data.jsonl", 3)
    assert "not a causal" in finetune(tmp_path / "bert", data, "-o", tmp_path / "out", status=1)


@pytest.mark.models
def test_smollm2_learns_a_manner_of_speaking(tmp_path, finetune):
    model, data = "HuggingFaceTB/SmolLM2-135M-Instruct", write_data(tmp_path / "data.jsonl", 44)
    result = finetune(model, data, "-o", tmp_path / "adapter", "--lr", 1e-3, "--holdout", 0.1)
    assert result["val_loss"] < result["base_val_loss"] / 2
    assert result["sample"].startswith("Ahoy")
    assert_peft_gives_our_logits(model, tmp_path / "adapter", 2e-3)
