"""Connectionist temporal classification."""

from typing import Any

from gradsmith.frontends.torch.converters.registry import Site, as_tensor, converts, nn, op
from gradsmith.ir import Dim, Expr
from gradsmith.ir.dims import dim_min
from gradsmith.ir.dims.bounds import upper_bound
from gradsmith.ops.nn.common import along
from gradsmith.ops.tensor.shapes import reshaped
from gradsmith.ops.tensor.slicing import padded


def _lengths(given: Any, rows: Dim) -> Expr:
    if not isinstance(given, Expr):
        given = op.stack([as_tensor(each, "int64") for each in given])
    return reshaped(as_tensor(given, "int64"), (rows,))


def _in_rows(targets: Expr, lengths: Expr, width: Dim) -> Expr:
    """`targets`, which lie end to end, with the first `width` of each in a row."""
    total = targets.shape[0]
    ends = op.check_index(op.cumsum(lengths), total + 1, what="sum of the target lengths")
    places = along(ends - lengths, 0, 2) + op.iota(width)
    return op.gather(padded(targets, [0], [0, 1]), [places])


@converts("ctc_loss")
def ctc_loss(
    site: Site, log_probs: Expr, targets: Expr, heard: Any, spelled: Any, *rest: Any
) -> Expr:
    blank, reduction, zero_infinity = rest
    if log_probs.ndim == 2:
        log_probs, targets = op.expand_dims(log_probs, 1), op.flatten(targets)
    frames, rows, _ = log_probs.shape
    heard, spelled = _lengths(heard, rows), _lengths(spelled, rows)
    kept = spelled
    if targets.ndim == 1:
        # A target of more labels than there are frames has no alignment, however many more.
        width = dim_min(upper_bound(targets.shape[0]), frames + 1)
        targets, kept = _in_rows(targets, spelled, width), op.minimum(spelled, frames + 1)
    targets = reshaped(as_tensor(targets, "int64"), (rows, targets.shape[1]))
    losses = nn.ctc_loss(log_probs, targets, heard, kept, blank)
    # PyTorch's gradient has the term that log_softmax would add, which that then takes out again.
    mass = op.sum(
        op.where(along(op.iota(frames), 0, 3) < along(heard, 0, 2), op.exp(log_probs), 0), (0, 2)
    )
    losses = losses + (mass - op.stop_gradient(mass))
    losses = op.where(op.isinf(losses), 0, losses) if zero_infinity else losses
    if reduction == 1:
        return op.mean(losses / op.maximum(spelled, 1).astype(losses.dtype))
    return op.sum(losses) if reduction else reshaped(losses, site.shape)
