"""Composites for general tensor work, under Relax's names and with NumPy's conventions."""

from gradsmith.ops.tensor import (
    creation,
    elementwise,
    indexing,
    ordering,
    products,
    shapes,
    slicing,
    statistics,
)

__all__ = [
    "creation", "elementwise", "indexing", "ordering", "products", "shapes", "slicing",
    "statistics",
]  # fmt: skip
