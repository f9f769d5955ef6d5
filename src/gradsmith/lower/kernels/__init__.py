"""The kernel families. Importing one registers its lowering in `lower.stages.FAMILIES`."""

from gradsmith.lower.kernels import (
    attention,
    checks,
    collectives,
    contraction,
    logits,
    loop_functions,
    rows,
    scatter,
)

__all__ = [
    "attention",
    "checks",
    "collectives",
    "contraction",
    "logits",
    "loop_functions",
    "rows",
    "scatter",
]
