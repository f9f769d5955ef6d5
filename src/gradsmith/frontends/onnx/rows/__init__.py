"""Turning a graph for one row into a graph for a batch, in which each row gets what it got alone.

Exporters write the sizes of their example into constants, so nothing says which 1 is the batch.
"""
