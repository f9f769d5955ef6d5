"""The kernel families. Importing one registers its lowering in `lower.stages.FAMILIES`."""

from gradsmith.lower.kernels import checks, contraction, loop_functions, rows, scatter

__all__ = ["checks", "contraction", "loop_functions", "rows", "scatter"]
