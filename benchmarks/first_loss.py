"""Seconds to the first loss of LoRA on a model of SmolLM2-135M's shape, by each way in.

python benchmarks/first_loss.py [--ways from_pretrained,from_torch,jit] [--layers 30,90]

Each figure is a fresh process. A cold one has an empty cache, which a warm one finds filled.
The clock starts after `import torch, transformers, peft`. It covers importing gradsmith, tracing,
compiling and one step on two rows of `--tokens`. Only `from_pretrained` also reads the weights.
"""

import argparse
import compileall
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import peft
import torch
import transformers as hf

VOCABULARY, RANK = 49152, 8
SEQUENCES = {"input_ids": {1: "seq"}, "labels": {1: "seq"}}
Batch = dict[str, torch.Tensor]


def llama(layers: int) -> hf.LlamaForCausalLM:
    config = hf.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=576, intermediate_size=1536, num_hidden_layers=layers,
        num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    return hf.LlamaForCausalLM(config)


def with_adapters(folder: str) -> torch.nn.Module:
    adapters = peft.LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(hf.LlamaForCausalLM.from_pretrained(folder), adapters).train()


def by_from_pretrained(folder: str, batch: Batch) -> Callable[[], float]:
    def first_loss() -> float:
        import gradsmith as gs

        backbone = gs.transform.LoRA(["*_proj"], RANK)(gs.from_pretrained(folder, batch, SEQUENCES))
        return float(gs.Trainer.create(backbone, None, gs.optimizer.AdamW(1e-4)).update(batch))

    return first_loss


def by_from_torch(folder: str, batch: Batch) -> Callable[[], float]:
    model = with_adapters(folder)

    def first_loss() -> float:
        import gradsmith as gs

        backbone = gs.from_torch(model, batch, SEQUENCES)
        return float(gs.Trainer.create(backbone, None, gs.optimizer.AdamW(1e-4)).update(batch))

    return first_loss


def by_jit(folder: str, batch: Batch) -> Callable[[], float]:
    model = with_adapters(folder)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)

    def step(batch: Batch) -> float:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    def first_loss() -> float:
        import gradsmith as gs

        return gs.jit(step)(batch)

    return first_loss


WAYS = {"from_pretrained": by_from_pretrained, "from_torch": by_from_torch, "jit": by_jit}


def measure(way: str, folder: str, tokens: str) -> None:
    torch.manual_seed(0)
    ids = torch.randint(VOCABULARY, (2, int(tokens)))
    first_loss = WAYS[way](folder, {"input_ids": ids, "labels": ids.clone()})
    start = time.perf_counter()
    loss = first_loss()
    print(time.perf_counter() - start, loss)


def cold_and_warm(way: str, folder: str, tokens: str) -> list[list[float]]:
    """The seconds and the loss of each."""
    command = [sys.executable, __file__, "--child", way, folder, tokens]
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"GRADSMITH_CACHE_DIR": cache}
        runs = [subprocess.check_output(command, env=env) for _ in range(2)]
    return [[float(word) for word in each.split()[-2:]] for each in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ways", default=",".join(WAYS))
    parser.add_argument("--layers", default="30,90")
    parser.add_argument("--tokens", default="64")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    hf.logging.disable_progress_bar()
    if args.child:
        return measure(*args.child)

    # Installing does this, but not for a checkout.
    compileall.compile_dir(os.path.dirname(importlib.util.find_spec("gradsmith").origin), quiet=1)
    print(f"{'way':17}{'layers':>6}{'cold s':>9}{'warm s':>9}{'loss':>9}  cold, against the first")
    first: dict[str, float] = {}
    for layers in map(int, args.layers.split(",")):
        with tempfile.TemporaryDirectory() as folder:
            llama(layers).save_pretrained(folder)
            for way in args.ways.split(","):
                (cold, loss), (warm, again) = cold_and_warm(way, folder, args.tokens)
                if again != loss:
                    raise SystemExit(f"{way}: the loss is {loss} cold, but {again} warm")
                ratio = cold / first.setdefault(way, cold)
                print(
                    f"{way:17}{layers:6}{cold:9.1f}{warm:9.1f}{loss:9.4f}  {ratio:.2f}x", flush=True
                )


if __name__ == "__main__":
    main()
