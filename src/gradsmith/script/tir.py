"""`T`: the words for dimensions and for loop functions."""

from gradsmith.script.forms import int64

__all__ = ["int64"]
