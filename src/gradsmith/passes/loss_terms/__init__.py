"""Rewriting a loss as a function of totals that add up over the parts of a batch."""
