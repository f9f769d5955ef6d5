"""The kernel families. Importing one registers its lowering in `lower.stages.FAMILIES`."""

from gradsmith.lower.kernels import (
    attention,
    checks,
    collectives,
    logits,
    loop_functions,
    products,
    rows,
    scatter,
)

__all__ = [
    "attention",
    "checks",
    "collectives",
    "logits",
    "loop_functions",
    "products",
    "rows",
    "scatter",
]
