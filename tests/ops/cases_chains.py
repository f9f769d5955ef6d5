"""Rows for the ops that `recognise_chains` introduces."""

from scipy import special

import gradsmith as gs
from tests.ops.table import Case

nn = gs.op.nn


def backward(dy, x, weight, bias):
    logits = x @ weight.T + bias
    slopes = dy[:, None] * special.softmax(logits, 1)
    return [special.logsumexp(logits, 1), slopes @ weight, slopes.T @ x, slopes.sum(0)]


CASES = [
    Case(
        nn.linear_logsumexp,
        ["f32[n, k]", "f32[m, k]"],
        expect=lambda x, weight: special.logsumexp(x @ weight.T, 1),
    ),
    Case(
        nn.linear_logsumexp_backward,
        ["f32[n]", "f32[n, 5]", "f32[m + 1, 5]", "f32[m + 1]"],
        expect=backward,
    ),
]
