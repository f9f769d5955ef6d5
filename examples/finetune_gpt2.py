"""Tune distilgpt2 on a text file with LoRA, and save a model that transformers loads.

pip install "gradsmith[torch]" transformers
python examples/finetune_gpt2.py book.txt tuned-model
"""

import argparse
from pathlib import Path

import numpy as np

import gradsmith as gs

try:
    import torch  # noqa: F401 (transformers imports without it, and fails later)
    from transformers import AutoModelForCausalLM, AutoTokenizer
except ImportError as error:
    raise SystemExit(f'{error}; pip install "gradsmith[torch]" transformers') from None

HELD_OUT = 0.1


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file to learn from")
    parser.add_argument("out", type=Path, nargs="?", default="tuned-gpt2", help="a new folder")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, or its folder")
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--length", type=positive, default=64, help="tokens in each row")
    parser.add_argument("--batch-size", type=positive, default=4)
    parser.add_argument("--rank", type=positive, default=8)
    parser.add_argument("--lr", type=float, default=1e-3)
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists already; name another folder for the tuned model")
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")

    # Each token's target is the next one. The end of the text is held out.
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = np.array(tokenizer(text, verbose=False)["input_ids"], np.int64)
    rows = (len(tokens) - 1) // options.length
    if rows < 2:
        parser.error(f"the text has {len(tokens)} tokens, too few for two rows of {options.length}")
    inputs, targets = (tokens[at:][: rows * options.length].reshape(rows, -1) for at in (0, 1))
    split = rows - max(1, round(rows * HELD_OUT))
    held_out = inputs[split:], targets[split:]

    model = AutoModelForCausalLM.from_pretrained(options.model).train()
    lora = gs.transform.LoRA(["*.c_attn", "*.c_proj", "*.c_fc"], options.rank, 2 * options.rank)
    trainer = gs.Trainer.create(
        lora(gs.from_torch(model, {"input_ids": inputs[:1]})),
        gs.loss.CrossEntropyLoss(axis=-1),
        gs.optimizer.AdamW(options.lr),
        clip_norm=1.0,
    )

    before = trainer.evaluate(*held_out, batch_size=options.batch_size)["loss"]
    history = trainer.fit(
        inputs[:split],
        targets[:split],
        epochs=options.epochs,
        batch_size=options.batch_size,
        validation=held_out,
    )
    print("held-out loss:", " -> ".join(f"{loss:.3f}" for loss in [before, *history["val_loss"]]))

    trainer.copy_to(model)
    model.save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)
    print(f"saved to {options.out}; load it with AutoModelForCausalLM.from_pretrained")


if __name__ == "__main__":
    main()
