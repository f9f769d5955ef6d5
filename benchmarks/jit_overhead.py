"""What a call of a jitted step costs in Python.

python benchmarks/jit_overhead.py

It times whole calls on the `tiny` workload's model, and the guards alone beside the step of `bert`.
"""

import statistics
import timeit
from collections.abc import Callable
from typing import Any

import torch
from programs import bert, descend
from workloads import WORKLOADS, instantiate

import gradsmith as gs


def seconds(call: Callable[[], Any], number: int, rounds: int = 15) -> float:
    call()
    return statistics.median(timeit.repeat(call, number=number, repeat=rounds)) / number


def main() -> None:
    model, ((x, y), *_) = instantiate(WORKLOADS["tiny"])
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    @gs.jit
    def tiny(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return descend(optimizer, torch.nn.functional.mse_loss(model(x), y, reduction="sum"))

    tiny(x, y)
    print(f"tiny  a call takes {seconds(lambda: tiny(x, y), 5000) * 1e6:.1f} us")

    program = bert()
    step, batch = gs.jit(program.step), program.batch(0)
    step(*batch)
    whole = seconds(lambda: step(*batch), 1, rounds=5)
    guards = seconds(lambda: step._variants[0].bind((program.step, *batch)), 1)
    print(f"bert  the guards take {guards * 1e3:.2f} ms, {guards / whole:.2%} of a step")


if __name__ == "__main__":
    main()
