"""The training loop, and evaluation over a data set."""
