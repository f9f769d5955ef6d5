"""Recognising chains of ops whose large intermediate need never exist."""

from gradsmith.ir import Expr


def recognise_chains(root: Expr) -> Expr:
    return root
