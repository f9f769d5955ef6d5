"""The kernels of each kind of machine."""
