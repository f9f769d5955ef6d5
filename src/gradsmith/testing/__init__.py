"""Checks for users' own ops, gradient rules and models."""

from gradsmith.testing.comparison import assert_allclose
from gradsmith.testing.differences import check_grad
from gradsmith.testing.reference import interpret

__all__ = ["assert_allclose", "check_grad", "interpret"]
