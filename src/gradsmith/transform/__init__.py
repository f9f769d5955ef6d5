"""The public passes. Each is called on a module and returns a new one."""

from gradsmith.lower.legalize import LegalizeOps
from gradsmith.passes.gradient import Gradient
from gradsmith.passes.lora import LoRA
from gradsmith.transform.sequential import Sequential

__all__ = ["Gradient", "LegalizeOps", "LoRA", "Sequential"]
