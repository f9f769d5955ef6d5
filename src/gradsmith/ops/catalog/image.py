"""`op.image`."""

from gradsmith.ops.nn.resize import resize2d

__all__ = ["resize2d"]
