"""The order of stages, and their fusion into kernels."""
