"""The kernel families. Importing one registers its lowering in `lower.nests.stages.FAMILIES`."""

from gradsmith.backends.cpu import checks, collectives, loop_functions, rows, scatter
from gradsmith.backends.cpu.attention import forward as attention
from gradsmith.backends.cpu.cross_entropy import lowering as logits
from gradsmith.backends.cpu.gemm import lowering as products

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
