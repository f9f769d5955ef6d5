"""Compiling functions, loading them and calling them in this process."""
