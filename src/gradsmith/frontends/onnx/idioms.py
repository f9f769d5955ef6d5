"""Layers that exporters spell out in small ops, put back together.

Whole, they have steadier and cheaper gradients, and passes can see what they are.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from gradsmith.ir import Call, Constant, Expr
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ir.types import same_type
from gradsmith.ops import op
from gradsmith.ops.primitives.arithmetic import as_dtype_of


def log_softmax(x: Expr, axis: int) -> Any:
    """`nn.log_softmax` for training. Its predictions also keep the digits of a result near 0.

    ONNX asks for those, and `log(sum(...))` loses them when the sum rounds to 1.
    """
    if x.shape[axis] == 0:
        return x
    wide = as_dtype_of(x, compute_dtype(x.dtype))
    shifted = wide - op.stop_gradient(op.max(wide, axis, True))
    is_maximum = op.equal(shifted, 0).astype(wide.dtype)
    ties = op.sum(is_maximum, axis, True) - 1
    excess = op.sum(op.exp(shifted) - is_maximum, axis, True) + ties
    exact = as_dtype_of(shifted - op.log1p(excess), x.dtype)
    return op.nn.by_mode(op.nn.log_softmax(x, axis), exact)


def _operands(x: Expr, of: Any) -> Sequence[Expr]:
    return x.args if isinstance(x, Call) and x.op is of else ()


def _either_way(x: Expr, of: Any) -> Iterator[tuple[Expr, Expr]]:
    if operands := _operands(x, of):
        yield from ((operands[0], operands[1]), (operands[1], operands[0]))


def _number(x: Expr) -> float:
    """The value of a constant of one element, or NaN."""
    return float(x.data.item()) if isinstance(x, Constant) and x.data.size == 1 else math.nan


def _reduced(x: Expr, by: Any) -> tuple[Expr, tuple[int, ...]] | None:
    """The operand and the axes of a reduction that keeps its axes."""
    if isinstance(x, Call) and x.op is by and x.attrs.keepdims:
        return x.args[0], x.attrs.axis
    return None


def _spelled_log_softmax(y: Expr) -> Any:
    """`s - log(sum(exp(s)))`."""
    match _operands(y, op.subtract):
        case [scores, total] if logged := _operands(total, op.log):
            match _reduced(logged[0], op.sum):
                case exponentials, (axis,) if scores in _operands(exponentials, op.exp):
                    return log_softmax(scores, axis)
    return None


def _root_mean_square(root: Expr, x: Expr) -> tuple[tuple[int, ...], float] | None:
    """The axes and the epsilon, if `root` is `sqrt(mean(x ** 2) + epsilon)`."""
    for variance in _operands(root, op.sqrt):
        for mean, epsilon in _either_way(variance, op.add):
            if _number(epsilon) >= 0 and (reduced := _reduced(mean, op.mean)):
                squares, axes = reduced
                powered = _operands(squares, op.power)
                if tuple(_operands(squares, op.multiply)) == (x, x) or (
                    powered and powered[0] is x and _number(powered[1]) == 2
                ):
                    return axes, _number(epsilon)
    return None


def _quotients(y: Expr) -> Iterator[Sequence[Expr]]:
    """The ways to read `y` as `a / b`, of which one is `a * (1 / b)`."""
    if operands := _operands(y, op.divide):
        yield operands
    for top, factor in _either_way(y, op.multiply):
        if (inverse := _operands(factor, op.divide)) and _number(inverse[0]) == 1:
            yield top, inverse[1]


def _spelled_normalization(y: Expr) -> Any:
    """`d / sqrt(mean(d ** 2) + epsilon)`, where `d` may be `x - mean(x)`."""
    for deviations, root in _quotients(y):
        if found := _root_mean_square(root, deviations):
            axes, epsilon = found
            match _operands(deviations, op.subtract):
                case [x, mean] if _reduced(mean, op.mean) == (x, axes):
                    return op.nn.normalize(x, axes, epsilon)
            return op.nn.normalize(deviations, axes, epsilon, center=False)
    return None


def _factors(y: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
    for pair, c in _either_way(y, op.multiply):
        for a, b in _either_way(pair, op.multiply):
            yield from ((a, b, c), (a, c, b), (c, a, b))


def _spelled_gelu(y: Expr) -> Any:
    """`0.5 * x * (1 + erf(x / sqrt(2)))`, with its factors in any order."""
    for half, x, shifted in _factors(y):
        for one, error in _either_way(shifted, op.add):
            if (_number(half), _number(one)) == (0.5, 1) and (inner := _operands(error, op.erf)):
                scales = [_number(b) for a, b in _either_way(inner[0], op.multiply) if a is x]
                match _operands(inner[0], op.divide):
                    case [top, bottom] if top is x and _number(bottom):
                        scales.append(1 / _number(bottom))
                rounding = 1e-15 if y.dtype == "float64" else 1e-7
                if any(abs(scale - math.sqrt(0.5)) < rounding for scale in scales):
                    return op.nn.gelu(x)
    return None


def _spelled_silu(y: Expr) -> Any:
    """`x * sigmoid(x)`."""
    gated = (x for x, gate in _either_way(y, op.multiply) if x in _operands(gate, op.sigmoid))
    return next(map(op.nn.silu, gated), None)


def _guarded_softmax(y: Expr) -> Any:
    """`where(condition, 0, softmax(s))`, which is how attention zeroes a wholly masked row.

    That row's softmax is NaN. The value hides it, but a gradient would carry it into the weights.
    """
    if not (operands := _operands(y, op.where)) or _number(operands[1]) != 0:
        return None
    condition, zero, probabilities = operands
    (softmax,) = _operands(probabilities, op.astype) or [probabilities]
    if not isinstance(softmax, Call) or softmax.op is not op.nn.softmax:
        return None
    (scores,), axis = softmax.args, softmax.attrs.axis
    masked = op.equal(op.max(scores, axis, True), -math.inf)
    finite = op.nn.softmax(op.where(masked, 0, scores), axis)
    same = as_dtype_of(op.where(masked, math.nan, finite), y.dtype)
    tests_itself = probabilities in _operands(condition, op.isnan)
    return op.where(op.isnan(same) if tests_itself else condition, zero, same)


_FINDERS = (
    _spelled_log_softmax, _spelled_normalization, _spelled_gelu, _spelled_silu, _guarded_softmax,
)  # fmt: skip


def recognised(y: Expr) -> Expr:
    """`y` in a better form, if it is the end of a layer that was spelled out."""
    for find in _FINDERS:
        whole: Expr | None = find(y)
        if whole is not None and same_type(whole.type, y.type):
            return whole
    return y
