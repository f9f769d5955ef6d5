"""The gradient of a draw from a gamma distribution by its concentration."""

import numpy as np

from gradsmith.ir import Expr, const
from gradsmith.ops.attributes import Operand
from gradsmith.ops.composite import composite
from gradsmith.ops.primitives.arithmetic import absolute, where
from gradsmith.ops.primitives.functions import exp, expm1, sqrt
from gradsmith.ops.primitives.reductions import reduce_sum
from gradsmith.ops.tensor.shapes import expand_dims
from gradsmith.ops.tensor.special import digamma

# The trapezoid rule over (0, inf), after the substitution s = exp(t - exp(-t)).
_SPACING = 0.25
_GRID = np.arange(-3.5, 20, _SPACING)
_NODES = np.exp(_GRID - np.exp(-_GRID))
_WEIGHTS = _SPACING * _NODES * (1 + np.exp(-_GRID))


@composite("internal.log_gamma_draw")
def log_gamma_draw(logarithm: Operand, concentration: Operand) -> Expr:
    """`logarithm`, that of a float64 draw, which moves with `concentration` at a fixed quantile."""
    return logarithm


@log_gamma_draw.gradient
def _implicit(dy: Expr, y: Expr, logarithm: Expr, concentration: Expr) -> tuple[None, Expr]:
    """Implicit reparameterization (Figurnov et al., 2018): the derivative of the distribution
    function, over the density. It is an integral in s = log(t / x), over the tail that falls."""
    log_x, alpha = expand_dims(y, -1), expand_dims(concentration, -1)
    x = exp(log_x)
    width = 1 / (1 + absolute(x - alpha) + sqrt(x))
    scale = where(x > alpha + 1, width, -width)
    s = scale * const(_NODES, "float64")
    terms = exp(alpha * s - x * expm1(s)) * (log_x - digamma(alpha) + s)
    return None, dy * reduce_sum(terms * scale * const(_WEIGHTS, "float64"), -1)
