"""ATen ops in terms of ours. An op that is not here is decomposed by PyTorch into ones that are."""

from gradsmith.frontends.torch.converters import (
    attention,
    bags,
    creation,
    ctc,
    elementwise,
    indexing,
    layers,
    linalg,
    losses,
    ordering,
    products,
    quantization,
    random,
    recurrent,
    reductions,
    selection,
    special,
    views,
    windows,
)
from gradsmith.frontends.torch.converters.registry import Site, converter_for

__all__ = [
    "Site", "attention", "bags", "converter_for", "creation", "ctc", "elementwise", "indexing",
    "layers", "linalg", "losses", "ordering", "products", "quantization", "random", "recurrent",
    "reductions", "selection", "special", "views", "windows",
]  # fmt: skip
