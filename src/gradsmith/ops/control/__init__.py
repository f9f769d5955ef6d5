"""Loops and branches."""

from gradsmith.ops.control.definitions import Scan, cond, scan, while_loop
from gradsmith.ops.control.gradient import scan_gradient

__all__ = ["Scan", "cond", "scan", "scan_gradient", "while_loop"]
