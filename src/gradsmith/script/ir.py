"""`I`: the words for modules."""

from gradsmith.script.decorators import ir_module
from gradsmith.script.forms import module_attrs

__all__ = ["ir_module", "module_attrs"]
