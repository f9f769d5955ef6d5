"""Skipping the rows that cannot matter: padding, ignored labels, and what a slice drops.

It is liveness analysis (Kildall, 1973) on the rows of tensors, with masks known at run time.
"""
