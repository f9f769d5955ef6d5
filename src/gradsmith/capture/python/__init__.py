"""The Python side of a trace: what the function reads, what it changes, and the guards on both."""
