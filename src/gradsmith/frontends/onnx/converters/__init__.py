"""The converters, by family. Importing this package fills `node.CONVERTERS`."""

from gradsmith.frontends.onnx.converters import (
    attention,
    bits,
    control,
    elementwise,
    fourier,
    indexing,
    layers,
    recurrent,
    reductions,
    sampling,
    shapes,
    slicing,
    windows,
)

__all__ = [
    "attention", "bits", "control", "elementwise", "fourier", "indexing", "layers", "recurrent",
    "reductions", "sampling", "shapes", "slicing", "windows",
]  # fmt: skip
