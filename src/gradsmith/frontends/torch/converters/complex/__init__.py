"""ATen ops on complex tensors, each of which is a real one with a last axis of size 2.

A converter here gets a `Complex` for each complex operand, and gives pairs for a complex result.
"""

from gradsmith.frontends.torch.converters.complex import arithmetic, fourier, moves
from gradsmith.frontends.torch.converters.complex.pairs import COMPLEX_CONVERTERS, Complex

__all__ = ["COMPLEX_CONVERTERS", "Complex", "arithmetic", "fourier", "moves"]
