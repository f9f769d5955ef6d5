"""Functions and modules: the graph as it is printed, built, verified and compared."""
