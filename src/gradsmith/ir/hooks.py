"""The few conveniences that point upward. The package that owns each one fills it in on import."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradsmith.ir.dims.polynomial import Dim

# ir.dims: `a // b` on dimensions, which needs the atoms that are built on polynomials.
floor_divide: Callable[["Dim", "Dim"], "Dim"]

# ops: calls the op of that name, for `x + y` and its kin.
call_op: Callable[..., Any]


def script(node: Any) -> str:
    """The text of a module or a function. The printer is loaded only when it is wanted."""
    text: str = import_module("gradsmith.script.printer").to_script(node)
    return text
