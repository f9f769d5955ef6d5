"""Text to IR and back: `from gradsmith.script import I, R, T`."""

from gradsmith.script import ir, relax, tir
from gradsmith.script.decorators import ir_module
from gradsmith.script.parser import parse

I, R, T = ir, relax, tir

__all__ = ["I", "R", "T", "ir", "ir_module", "parse", "relax", "tir"]
