"""The public passes. Each is called on a module and returns a new one."""

from gradsmith.passes.gradient import Gradient
from gradsmith.transform.sequential import Sequential

__all__ = ["Gradient", "Sequential"]
