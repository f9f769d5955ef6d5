"""Connectionist temporal classification (Graves et al., 2006)."""

import math

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Expr
from gradsmith.ir.dims import provably_equal
from gradsmith.ir.types import same_shape
from gradsmith.ops.attributes import Flag, Int, Operand
from gradsmith.ops.composite import composite
from gradsmith.ops.control import scan
from gradsmith.ops.nn.common import along, floating
from gradsmith.ops.primitives.arithmetic import as_dtype_of, equal, not_equal, where
from gradsmith.ops.primitives.indexed import gather
from gradsmith.ops.primitives.markers import check_index
from gradsmith.ops.primitives.views import broadcast_to, iota, reshape
from gradsmith.ops.tensor.creation import full
from gradsmith.ops.tensor.shapes import required, stack
from gradsmith.ops.tensor.slicing import padded
from gradsmith.ops.tensor.statistics import logsumexp


def _check_shapes(log_probs: Expr, targets: Expr, *lengths: Expr) -> None:
    if log_probs.ndim != 3:
        raise ShapeError(f"log_probs must be (time, batch, classes), not {log_probs.type}")
    rows = log_probs.shape[1]
    if targets.ndim != 2 or not provably_equal(targets.shape[0], rows):
        raise ShapeError(f"targets must have a row for each of {rows}, but are {targets.type}")
    for each in lengths:
        if not same_shape(each.shape, (rows,)):
            raise ShapeError(f"there must be a length for each of {rows}, not {each.type}")


@composite("nn.ctc_loss")
def ctc_loss(
    log_probs: Operand,
    targets: Operand,
    input_lengths: Operand,
    target_lengths: Operand,
    blank: Int = 0,
    zero_infinity: Flag = False,
) -> Expr:
    """For each row of the padded `targets`, minus the log probability of all its alignments with
    `log_probs`, which are (time, batch, classes). With none, it is infinite or, if asked, zero."""
    _check_shapes(log_probs, targets, input_lengths, target_lengths)
    (frames, rows, classes), width, dtype = log_probs.shape, targets.shape[1], floating(log_probs)
    if blank < 0:
        raise InvalidValueError(f"blank must be a class, not {blank}")
    log_probs = required(log_probs, classes - 1 - blank, "blank is not among {} classes", classes)
    heard = along(check_index(input_lengths, frames + 1, what="input length"), 0, 2)
    spelled = along(check_index(target_lengths, width + 1, what="target length"), 0, 2)
    labels = check_index(where(iota(width) < spelled, targets, blank), classes, what="label")

    # The states are the labels, with a blank before each and after the last.
    pairs = stack([full(labels.shape, blank, "int64"), labels], -1)
    symbols = padded(reshape(pairs, (rows, 2 * width)), [1], [0, 1], blank)
    may_skip, state = not_equal(symbols, padded(symbols, [1], [2, -2], blank)), iota(2 * width + 1)
    time = along(iota(frames), 0, 3)
    scores = gather(log_probs, [time, along(iota(rows), 0, 2), symbols])

    def advance(alpha: Expr, frame: tuple[Expr, Expr]) -> tuple[Expr, None]:
        score, is_live = frame
        before, skipped = (padded(alpha, [1], [n, -n], -math.inf) for n in (1, 2))
        arrivals = logsumexp(stack([alpha, before, where(may_skip, skipped, -math.inf)]), 0)
        return where(is_live, arrivals + score, alpha), None

    # In float64, since the gradient is made of differences between these long sums.
    start = broadcast_to(where(equal(state, 0), 0.0, -math.inf).astype("float64"), symbols.shape)
    alpha, _ = scan(advance, start, (as_dtype_of(scores, "float64"), time < heard))
    is_final = equal(state, 2 * spelled) | equal(state, 2 * spelled - 1)
    losses = -logsumexp(where(is_final, alpha, -math.inf), 1)
    return as_dtype_of(
        where(equal(losses, math.inf), 0, losses) if zero_infinity else losses, dtype
    )
