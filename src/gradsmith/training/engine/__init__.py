"""A step with memory to run in."""
