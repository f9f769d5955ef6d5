"""LoRA on a Llama of 1.1B parameters: peak memory and the step, beside PEFT with bitsandbytes.

python benchmarks/large_lora.py [--folder DIR] [--systems int4,peft-nf4] [--memory-limit MB]

The weights are random, in TinyLlama's shape, and take 2.2 GB of disk. Each system has a fresh
process and empty caches, and its peak resident size counts from start to end, loading included.
All compute in float32, with adapters of rank 8 on q_proj and v_proj, and AdamW. The processes
take their steps in turns, so together they need about 12 GB. A GB is 10**9 bytes.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

SHAPES = {
    "1.1b": {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32},
    "tiny": {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 8},
}
WORDS, RANK, LR = 32000, 8, 1e-4
LAYERS = ["q_proj", "v_proj"]
# Our systems: the format of the weights, and whether --memory-limit applies.
OURS = {"int4": ("int4", True), "int4-unlimited": ("int4", False), "unquantized": (None, False)}
RIVAL = "peft-nf4"
REPORT = "report: "  # it starts the lines of a child that are not a library's


def write_model(folder: str, shape: str, layers: int) -> None:
    import torch
    import transformers

    config = transformers.LlamaConfig(
        **SHAPES[shape], num_hidden_layers=layers, num_key_value_heads=4, vocab_size=WORDS
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)


def with_gradsmith(system: str, folder: str, batch: dict, megabytes: int) -> Callable[[], float]:
    import gradsmith as gs

    quantize, is_limited = OURS[system]
    backbone = gs.from_pretrained(folder, batch, quantize=quantize)
    trainer = gs.Trainer.create(
        gs.transform.LoRA([f"*.{name}" for name in LAYERS], RANK)(backbone),
        None,
        gs.optimizer.AdamW(LR),
        memory_limit=megabytes * 10**6 if is_limited else None,
    )
    return lambda: float(trainer.update(batch))


def with_peft(folder: str, batch: dict) -> Callable[[], float]:
    import peft
    import torch
    import transformers

    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=nf4, dtype=torch.float32, device_map="cpu"
    )
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=LAYERS)
    model = peft.get_peft_model(base, config).train()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], LR)

    def step() -> float:
        optimizer.zero_grad()
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def measure(system: str, options: argparse.Namespace) -> None:
    """Take one step, and another for each line of input."""
    import torch
    import transformers  # noqa: F401 (as for start-up, its import is not timed)

    start = time.perf_counter()
    ids = torch.randint(WORDS, (1, options.tokens), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids}
    if system == RIVAL:
        step = with_peft(options.folder, batch)
    else:
        step = with_gradsmith(system, options.folder, batch, options.memory_limit)
    unit = 1 if sys.platform == "darwin" else 1024
    while True:
        loss, seconds = step(), time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
        print(REPORT + json.dumps({"peak": peak, "seconds": seconds, "loss": loss}), flush=True)
        if not sys.stdin.readline():
            return
        start = time.perf_counter()


@contextmanager
def child(task: str, folder: str) -> Iterator[subprocess.Popen]:
    command = [sys.executable, __file__, *sys.argv[1:], "--folder", folder, "--child", task]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"GRADSMITH_CACHE_DIR": cache}
        with subprocess.Popen(command, env=environment, **pipes) as process:
            yield process


def next_report(process: subprocess.Popen) -> dict[str, float]:
    for line in process.stdout:
        if line.startswith(REPORT):
            return json.loads(line.removeprefix(REPORT))
    raise SystemExit(f"{process.args[-1]} failed")


def reports_of(systems: list[str], folder: str, steps: int) -> dict[str, list[dict[str, float]]]:
    processes, reports = {}, {}
    with ExitStack() as stack:
        for system in systems:
            processes[system] = stack.enter_context(child(system, folder))
            reports[system] = [next_report(processes[system])]
        for system in systems * steps:
            processes[system].stdin.write("step\n")
            reports[system].append(next_report(processes[system]))
    return reports


def compare(systems: list[str], folder: str, steps: int) -> None:
    if not Path(folder, "config.json").exists():
        with child("write", folder) as writer:
            writer.communicate()
    print(f"{'system':16}{'peak (GB)':>10}{'first step (s)':>16}{'step (s)':>10}{'first loss':>12}")
    found = {}
    for system, (first, *later) in reports_of(systems, folder, steps).items():
        times = [each["seconds"] for each in later]
        found[system] = row = {"peak": later[-1]["peak"], "step": statistics.median(times)}
        figures = f"{row['peak']:10.2f}{first['seconds']:16.1f}{row['step']:10.2f}"
        print(f"{system:16}{figures}{first['loss']:12.4f}  ({min(times):.1f} to {max(times):.1f})")
    for system in (each for each in systems if each.startswith("int4")):
        for other in (each for each in systems if not each.startswith("int4")):
            time_, memory = (found[system][key] / found[other][key] for key in ("step", "peak"))
            print(f"{system} takes {time_:.2f}x the time of {other}, in {memory:.2f}x the memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", help="where the model is, or is written to and kept")
    parser.add_argument("--systems", default=",".join([*OURS, RIVAL]))
    parser.add_argument("--shape", choices=SHAPES, default="1.1b")
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3, help="timed, after the first")
    parser.add_argument("--memory-limit", type=int, default=1425, metavar="MB", help="for int4")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child == "write":
        write_model(options.folder, options.shape, options.layers)
    elif options.child:
        measure(options.child, options)
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(options.systems.split(","), options.folder or folder, options.steps)


if __name__ == "__main__":
    main()
