"""Elementwise ops on the bits of integers."""

import operator

import numpy as np

from gradsmith.ir.dtypes import INTEGERS, itemsize
from gradsmith.loops.scalars import Scalar, apply, select
from gradsmith.ops.primitives.arithmetic import BinaryRules, Unary, elementwise

_BITS = {"accepts": (*INTEGERS, "bool")}

bitwise_and = elementwise(
    BinaryRules, "bitwise_and", "The bits of both.", np.bitwise_and, operator.and_, None, **_BITS
)
bitwise_or = elementwise(
    BinaryRules, "bitwise_or", "The bits of either.", np.bitwise_or, operator.or_, None, **_BITS
)
bitwise_xor = elementwise(
    BinaryRules, "bitwise_xor", "The bits of just one.", np.bitwise_xor, operator.xor, None, **_BITS
)
bitwise_not = elementwise(
    Unary, "bitwise_not", "Every bit flipped.", np.invert, operator.invert, None, **_BITS
)


def _shifted(opcode: str, x: Scalar, amount: Scalar, beyond: Scalar | int) -> Scalar:
    """LLVM leaves a shift by the whole width undefined."""
    last = 8 * itemsize(x.dtype) - 1
    return select((amount & last).eq(amount), apply(opcode, x, amount & last), beyond)


def _shifted_right(x: Scalar, amount: Scalar) -> Scalar:
    if x.dtype == "uint8":
        return _shifted("shr", x, amount, 0)
    return _shifted("sar", x, amount, x >> 8 * itemsize(x.dtype) - 1)


left_shift = elementwise(
    BinaryRules,
    "left_shift",
    "`x1 << x2`. An amount that is negative or too large shifts every bit out.",
    np.left_shift,
    lambda x, amount: _shifted("shl", x, amount, 0),
    accepts=INTEGERS,
)
right_shift = elementwise(
    BinaryRules,
    "right_shift",
    "`x1 >> x2`, keeping the sign. An amount that is negative or too large shifts every bit out.",
    np.right_shift,
    _shifted_right,
    accepts=INTEGERS,
)
