"""The primitives. Everything else is a composite of these."""

from gradsmith.ops.primitives import (
    arithmetic,
    contraction,
    functions,
    guards,
    indexed,
    markers,
    random,
    reductions,
    slices,
    views,
)

__all__ = [
    "arithmetic", "contraction", "functions", "guards", "indexed", "markers", "random",
    "reductions", "slices", "views",
]  # fmt: skip
