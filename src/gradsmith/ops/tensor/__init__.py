"""Composites for general tensor work, under Relax's names and with NumPy's conventions."""
