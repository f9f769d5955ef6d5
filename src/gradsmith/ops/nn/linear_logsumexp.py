"""The logsumexp of a linear layer's rows: the costly part of a cross entropy over many classes.

The bodies define the values. The back end has tiled kernels, in which the logits never exist.
"""

from gradsmith.errors import ShapeError
from gradsmith.ir import Call, Expr
from gradsmith.ir.types import same_shape
from gradsmith.ops.attributes import Flag
from gradsmith.ops.composite import composite
from gradsmith.ops.nn.common import never_empty
from gradsmith.ops.primitive import Gradients, common_dtype
from gradsmith.ops.primitives.contraction import contract
from gradsmith.ops.primitives.reductions import reduce_sum
from gradsmith.ops.primitives.slices import slice_
from gradsmith.ops.tensor.statistics import logsumexp


def _operand(x: Expr, rounded: bool) -> Expr:
    return x.astype("bfloat16").astype(x.dtype) if rounded else x


def _logits(x: Expr, weight: Expr, bias: Expr | None, rounded: bool) -> Expr:
    dtypes = ("float32",) if rounded else ("float32", "float64")
    common_dtype([each for each in (x, weight, bias) if each is not None], dtypes)
    logits = contract(_operand(x, rounded), _operand(weight, rounded), "rd,cd->rc")
    if bias is not None and not same_shape(bias.shape, weight.shape[:1]):
        raise ShapeError(f"the bias {bias.type} must have an entry for each row of {weight.type}")
    return logits if bias is None else logits + bias


@composite("nn.linear_logsumexp")
def linear_logsumexp(
    x: Expr, weight: Expr, bias: Expr | None = None, rounded: Flag = False, keep: Flag = False
) -> Expr:
    """`logsumexp(x @ weight.T + bias, axis=1)`, for `x` (rows, d) and `weight` (classes, d).

    With `rounded`, the products of both passes take their operands in bfloat16. With `keep`, a
    backward pass that has to wait for this value finds the logits stored.
    """
    return logsumexp(never_empty(_logits(x, weight, bias, rounded)), 1)


@composite("nn.linear_logsumexp_backward")
def linear_logsumexp_backward(
    dy: Expr, x: Expr, weight: Expr, bias: Expr | None = None, rounded: Flag = False
) -> tuple[Expr, Expr, Expr, Expr]:
    """`(y, dx, dweight, dbias)`: the value of `nn.linear_logsumexp` and its gradients."""
    if not same_shape(dy.shape, x.shape[:1]):
        raise ShapeError(f"dy, {dy.type}, must have an entry for each row of {x.type}")
    return _backward(dy, _logits(x, weight, bias, rounded), x, weight, rounded)


@composite("internal.linear_logsumexp_and_logits")
def logsumexp_and_logits(
    x: Expr, weight: Expr, bias: Expr | None = None, rounded: Flag = False
) -> tuple[Expr, Expr]:
    """`(y, logits)`. A backend lays the logits out as it likes: only the op below reads them."""
    logits = _logits(x, weight, bias, rounded)
    return logsumexp(never_empty(logits), 1), logits


@composite("internal.linear_logsumexp_backward_from_logits")
def backward_from_logits(
    dy: Expr, logits: Expr, x: Expr, weight: Expr, rounded: Flag = False
) -> tuple[Expr, Expr, Expr, Expr]:
    """`nn.linear_logsumexp_backward`, without the product that gave `logits`."""
    return _backward(dy, logits, x, weight, rounded)


def _backward(
    dy: Expr, logits: Expr, x: Expr, weight: Expr, rounded: bool
) -> tuple[Expr, Expr, Expr, Expr]:
    y = logsumexp(never_empty(logits), 1)
    assert logsumexp.gradient_rule is not None and isinstance(y, Call)
    (padded,) = logsumexp.gradient_rule(y, dy)
    dlogits = slice_(padded, (0, 0), (x.shape[0], weight.shape[0]), (1, 1))
    dlogits, x, weight = (_operand(each, rounded) for each in (dlogits, x, weight))
    dx, dweight = contract(dlogits, weight, "rc,cd->rd"), contract(dlogits, x, "rc,rd->cd")
    return y, dx, dweight, reduce_sum(dlogits, 0)


@linear_logsumexp.gradient
def _gradient(
    dy: Expr, y: Expr, x: Expr, weight: Expr, bias: Expr | None, rounded: bool, keep: bool
) -> Gradients:
    _, *gradients = linear_logsumexp_backward(dy, x, weight, bias, rounded)
    return gradients
