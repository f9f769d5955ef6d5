"""Fine-tune DistilBERT with transformers' Trainer: eagerly, with Inductor, and with our backend.

python benchmarks/transformers_trainer.py [--steps 16] [--backends eager,inductor,gradsmith]

Each runs in a fresh process, ours with an empty PATH and so with no C++ compiler. A batch is 16
sentences of 8 to 64 made-up tokens, padded to the longest. Dropout is off, so that losses can be
compared. The figure is the median step after the first four, which compile.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np

MODEL, ROWS, WARM_STEPS = "distilbert/distilbert-base-uncased", 16, 4


def measure(backend: str, steps: int, folder: str) -> dict[str, Any]:
    import torch
    import transformers as hf

    torch.manual_seed(0)
    no_dropout = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
    model = hf.AutoModelForSequenceClassification.from_pretrained(MODEL, **no_dropout)
    rows = [torch.randint(1000, 20000, (n,)) for n in torch.randint(8, 65, (ROWS * steps,))]
    ends = [time.perf_counter()]

    def collate(batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids[:, 0] % 2}

    class Clock(hf.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

    arguments = hf.TrainingArguments(
        folder, per_device_train_batch_size=ROWS, max_steps=steps, learning_rate=2e-5,
        logging_steps=1, save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True,
        remove_unused_columns=False, torch_compile_backend=None if backend == "eager" else backend,
    )  # fmt: skip
    trainer = hf.Trainer(model, arguments, collate, rows, callbacks=[Clock()])
    trainer.train()
    times = np.diff(ends).tolist()
    return {
        "step": statistics.median(times[WARM_STEPS:]),
        "first": sum(times[:WARM_STEPS]),
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--backends", default="eager,inductor,gradsmith")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(args.child[0], args.steps, args.child[1])))
        return
    print(f"{'backend':12}{'step s':>9}{'first s':>9}  greatest difference from the first's losses")
    expected = None
    for backend in args.backends.split(","):
        with tempfile.TemporaryDirectory() as cache:
            env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "GRADSMITH_CACHE_DIR": cache}
            env |= {"PATH": cache} if backend == "gradsmith" else {}
            command = [sys.executable, __file__, f"--steps={args.steps}", "--child", backend, cache]
            done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        found = json.loads(done.stdout.splitlines()[-1])
        expected = expected or found["losses"]
        gap = np.abs(np.subtract(found["losses"], expected)).max()
        print(f"{backend:12}{found['step']:9.3f}{found['first']:9.1f}  {gap:.1e}", flush=True)


if __name__ == "__main__":
    main()
