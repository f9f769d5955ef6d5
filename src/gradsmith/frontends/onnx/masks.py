"""Telling masks from weights, which a file stores alike."""

from collections.abc import Mapping, Sequence

import numpy as np

from gradsmith.ir import Array, Call, Constant, Expr
from gradsmith.ir.subgraph import bodies_of
from gradsmith.ops import op
from gradsmith.ops.definition import Kind, kind_of

# No learned value comes near this. A tensor that does is a mask, and weight decay would spoil it.
_MASK_MAGNITUDE = 1e30
_LAYERS_WEIGHTS = ("gamma", "beta", "weight", "kernel", "bias")  # as ops name their operands
_PRODUCTS = (op.matmul, op.linear, op.einsum)


def is_additive_mask(array: Array) -> bool:
    with np.errstate(invalid="ignore"):
        return array.size != 0 and not float(np.abs(array).max()) < _MASK_MAGNITUDE


def is_binary_mask(x: Expr, array: Array, users: Mapping[Expr, Sequence[Expr]]) -> bool:
    """Whether `x` holds both zeros and ones, nothing else, and is no layer's weight or bias.

    Some of those start so: an identity matrix, or an LSTM's bias with ones for the forget gate.
    """
    if array.size == 0 or array.flat[0] not in (0, 1):
        return False
    ones = np.count_nonzero(array == 1)
    if not 0 < ones < array.size or ones != np.count_nonzero(array):
        return False
    is_identity = array.ndim == 2 and np.array_equal(array, np.eye(*array.shape))
    pending, seen = [x], {x}
    while pending:
        value = pending.pop()
        for user in users.get(value, ()):
            if bodies := bodies_of(user).values():  # whose parameters are the last operands
                pairs = (zip(user.args[::-1], b.params[::-1], strict=False) for b in bodies)
                pending += [param for each in pairs for arg, param in each if arg is value]
            elif _rearranges(user, value):
                pending += {user} - seen
                seen.add(user)
            elif isinstance(user, Call) and _learns(user, value, is_identity):
                return False
    return True


def _is_alone(user: Expr, x: Expr) -> bool:
    return all(arg is x or isinstance(arg, Constant) for arg in user.args)


def _rearranges(user: Expr, x: Expr) -> bool:
    if isinstance(user, Call) and kind_of(user) is Kind.ELEMENTWISE:
        return user.op is op.astype
    return _is_alone(user, x)


def _learns(call: Call, x: Expr, is_identity: bool) -> bool:
    """Whether `call` takes `x` as a weight or a bias."""
    if call.op is op.add:
        return not _is_alone(call, x)
    roles = {name for name, operand in call.operands().items() if operand is x}
    if call.op in _PRODUCTS and "bias" not in roles:  # others select or pool, as a graph's edges do
        return is_identity
    return call.op is not op.nn.attention and not roles.isdisjoint(_LAYERS_WEIGHTS)
