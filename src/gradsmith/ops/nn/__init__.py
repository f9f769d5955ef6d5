"""The ops of neural networks, all composites."""

from gradsmith.ops.nn import (
    activations,
    attention,
    convolution,
    dropout,
    embedding,
    likelihood,
    linear_logsumexp,
    normalization,
    pooling,
    resize,
)

__all__ = [
    "activations", "attention", "convolution", "dropout", "embedding", "likelihood",
    "linear_logsumexp", "normalization", "pooling", "resize",
]  # fmt: skip
