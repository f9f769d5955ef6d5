"""compare.py with a `gpt` of odd sizes, which nothing was tuned for.

python benchmarks/odd_sizes.py --workloads gpt
"""

import compare
import torch
from workloads import GPT, WORKLOADS, Workload

WORKLOADS["gpt"] = Workload(
    lambda: GPT(vocab=256, context=177, width=160, heads=4, depth=4),
    lambda: (torch.randint(256, (5, 177)), torch.randint(256, (5 * 177,))),
    "ce", "adamw", 1e-3,
)  # fmt: skip

if __name__ == "__main__":
    compare.main()
