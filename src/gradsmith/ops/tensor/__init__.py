"""Composites on tensors at large: arithmetic, reductions, shapes, indexing and products."""
