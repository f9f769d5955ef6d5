"""`op.random`."""

from gradsmith.ops.primitives.random import fold_in
from gradsmith.ops.primitives.random import random_uniform as uniform

__all__ = ["fold_in", "uniform"]
