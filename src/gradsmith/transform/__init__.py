"""The public passes. Each is called on a module and returns a new one."""

from gradsmith.passes.autodiff.reverse import Gradient
from gradsmith.relax.legalize.legalize_ops import LegalizeOps
from gradsmith.training.lora import LoRA
from gradsmith.training.quantize.transform import Quantize
from gradsmith.transform.sequential import Sequential

__all__ = ["Gradient", "LegalizeOps", "LoRA", "Quantize", "Sequential"]
