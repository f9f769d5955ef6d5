"""The converters, by family. Importing this package fills `node.CONVERTERS`."""

from gradsmith.frontends.onnx.converters import (  # noqa: F401
    attention,
    bits,
    control,
    elementwise,
    fourier,
    indexing,
    layers,
    loops,
    recurrent,
    reductions,
    sampling,
    sequences,
    shapes,
    slicing,
    windows,
)
