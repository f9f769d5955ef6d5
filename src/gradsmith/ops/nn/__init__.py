"""The ops of neural networks, all composites."""

from gradsmith.ops.nn import (
    activations,
    attention,
    convolution,
    dropout,
    embedding,
    likelihood,
    normalization,
    pooling,
    resize,
)

__all__ = [
    "activations", "attention", "convolution", "dropout", "embedding", "likelihood",
    "normalization", "pooling", "resize",
]  # fmt: skip
