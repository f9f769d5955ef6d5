"""Each op in one place: its type rule, reference, gradient, and lowering or body.

Importing this package registers every built-in op. `op` reaches them by name.
"""

from gradsmith.ops import call_tir, collectives, gradient, nn, primitives, tensor
from gradsmith.ops.namespace import op

__all__ = ["call_tir", "collectives", "gradient", "nn", "op", "primitives", "tensor"]
