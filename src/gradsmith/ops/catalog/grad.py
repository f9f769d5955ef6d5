"""`op.grad`."""

from gradsmith.ops.custom_gradient import custom, placeholder
from gradsmith.ops.gradient import vjp, watch
from gradsmith.ops.primitives.markers import end_checkpoint, recompute, start_checkpoint
from gradsmith.ops.tensor.indexing import take_backward
from gradsmith.ops.tensor.ordering import after

__all__ = [
    "after", "custom", "end_checkpoint", "placeholder", "recompute", "start_checkpoint",
    "take_backward", "vjp", "watch",
]  # fmt: skip
