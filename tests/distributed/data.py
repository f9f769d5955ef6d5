"""Seeded batches, whose sizes do not divide evenly among ranks."""

import numpy as np

ROWS = 7
TOKENS = (5,)
# For each model: the shape of a row of input, and the number of classes.
SHAPES = {
    "mlp": ((70,), 11),
    "cnn": ((1, 6, 6), 11),
    "rolled": ((70,), 11),
    "gpt": (TOKENS, 37),
    "tied": (TOKENS, 1031),
    "head": ((8,), 1031),
}


def batch(name, seed, rows=ROWS):
    shape, classes = SHAPES[name]
    rng = np.random.default_rng(seed)
    if shape == TOKENS:
        return rng.integers(classes, size=(rows, 5)), rng.integers(classes, size=rows * 5)
    return rng.standard_normal((rows, *shape)), rng.integers(classes, size=rows)
