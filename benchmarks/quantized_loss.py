"""What quantizing costs a language model: its loss on a text under int8, int4 and NF4.

python benchmarks/quantized_loss.py [--model NAME] [--text FILE] [--rows 16] [--length 256]

NF4 is bitsandbytes', at 64 weights a group, on the layers that transformers gives it: the linear
ones but the head. The text is by default the language reference that comes with Python. It also
compares the gradients of the normalizations' scales with PyTorch's on the dequantized weights.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

import gradsmith as gs

NF4_GROUP = 64


def torch_model(name: str) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@torch.no_grad()
def torch_loss(name: str, batches: list[dict], nf4: bool) -> float:
    model = torch_model(name)
    for layer in model.modules() if nf4 else ():
        if isinstance(layer, torch.nn.Linear) and layer is not model.get_output_embeddings():
            codes = quantize_4bit(layer.weight, blocksize=NF4_GROUP, quant_type="nf4")
            layer.weight.copy_(dequantize_4bit(*codes))
    return float(np.mean([model(**batch).loss.item() for batch in batches]))


def our_loss(name: str, batches: list[dict], quantize: str, check: bool) -> tuple[float, str]:
    backbone = gs.from_pretrained(name, batches[0], quantize=quantize)
    rate = 1024.0  # a step this long shows the gradient far above the rounding of the weight
    trainer = gs.Trainer.create(backbone, None, gs.optimizer.SGD(rate))
    loss = trainer.evaluate(batches)["loss"]
    if not check:
        return loss, ""
    trainer.copy_to(model := torch_model(name))
    scales = {key: x for key, x in model.named_parameters() if x.ndim == 1}
    expected = torch.autograd.grad(model(**batches[0]).loss, list(scales.values()))
    trainer.update(batches[0])
    after = trainer.export_params()
    found = torch.cat([(x.detach() - torch.tensor(after[key])) / rate for key, x in scales.items()])
    error = (found - torch.cat(expected)).norm() / torch.cat(expected).norm()
    return loss, f"gradients are within {error:.1e} of PyTorch's"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--rows", type=int, default=16, help="taken evenly from the text")
    parser.add_argument("--length", type=int, default=256, help="tokens in a row")
    parser.add_argument("--no-gradients", action="store_true")
    options = parser.parse_args()
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < options.rows * options.length:
        parser.error(f"the text has only {len(tokens)} tokens")
    starts = np.linspace(0, len(tokens) - options.length, options.rows, dtype=int)
    rows = [tokens[None, start : start + options.length] for start in starts]
    batches = [{"input_ids": row, "labels": row} for row in rows]

    exact = torch_loss(options.model, batches, nf4=False)

    def show(name: str, loss: float, note: str = "") -> None:
        print(f"{name:8}{loss:8.4f}{loss / exact - 1:+9.2%}  {note}", flush=True)

    show("float32", exact)
    show("NF4", torch_loss(options.model, batches, nf4=True))
    for quantize in ("int8", "int4"):
        show(quantize, *our_loss(options.model, batches, quantize, not options.no_gradients))


if __name__ == "__main__":
    main()
