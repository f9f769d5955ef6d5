"""The scalar opcodes: what `scalars.Apply` can apply. `codegen` has the instructions for each."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.ir.dtypes import INTEGERS, numpy_dtype

_FLOATS = ("float32", "float64")
_BITS = (*INTEGERS, "bool")
NUMERIC_DTYPES = (*_FLOATS, *INTEGERS)
SCALAR_DTYPES = (*NUMERIC_DTYPES, "bool")


class Opcode(NamedTuple):
    arity: int
    dtypes: Sequence[str]  # of the operands, a condition aside
    reference: Callable[..., Any] | None = None  # on NumPy scalars, where operands alone decide
    sign: str = ""  # a script spells it with this Python operator,
    word: str = ""  # or as the call `T.<word>(...)`
    cost: int = 1  # roughly the instructions for one vector
    latent: bool = False  # a long line of dependent instructions, or a branch that vectors share


def _to_bfloat16(x: Any) -> Any:
    return numpy_dtype("bfloat16").type(x)


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else a // b


def _logical_shift(a: Any, b: Any) -> Any:
    return a.view(f"u{a.itemsize}") >> b.view(f"u{b.itemsize}")


OPCODES: Mapping[str, Opcode] = {
    "add": Opcode(2, NUMERIC_DTYPES, np.add, "+"),
    "sub": Opcode(2, NUMERIC_DTYPES, np.subtract, "-"),
    "mul": Opcode(2, NUMERIC_DTYPES, np.multiply, "*"),
    # Integers round down, give zero when divided by zero, and are spelled with `//`.
    "div": Opcode(2, NUMERIC_DTYPES, _divide, "/", cost=4),
    "neg": Opcode(1, NUMERIC_DTYPES, np.negative, "-", "neg"),
    "abs": Opcode(1, NUMERIC_DTYPES, np.abs, word="abs"),
    "min": Opcode(2, SCALAR_DTYPES, np.minimum, word="min"),  # NaN wins, as in max
    "max": Opcode(2, SCALAR_DTYPES, np.maximum, word="max"),
    "lt": Opcode(2, SCALAR_DTYPES, np.less, "<"),
    "le": Opcode(2, SCALAR_DTYPES, np.less_equal, "<="),
    "eq": Opcode(2, SCALAR_DTYPES, np.equal, "=="),
    "ne": Opcode(2, SCALAR_DTYPES, np.not_equal, "!="),
    "and": Opcode(2, _BITS, operator.and_, "&"),
    "or": Opcode(2, _BITS, operator.or_, "|"),
    "xor": Opcode(2, _BITS, operator.xor, "^"),
    "not": Opcode(1, _BITS, np.invert, "~", "invert"),
    "shl": Opcode(2, INTEGERS, np.left_shift, "<<"),
    "sar": Opcode(2, INTEGERS, np.right_shift, ">>"),
    "shr": Opcode(2, INTEGERS, _logical_shift, word="shr"),
    "fma": Opcode(3, _FLOATS, lambda a, b, c: float(a) * float(b) + float(c), word="fma"),
    "floor": Opcode(1, _FLOATS, np.floor, word="floor"),
    "ceil": Opcode(1, _FLOATS, np.ceil, word="ceil"),
    "round": Opcode(1, _FLOATS, np.rint, word="round"),  # to even
    "sqrt": Opcode(1, _FLOATS, np.sqrt, word="sqrt", cost=5),
    "exp": Opcode(1, _FLOATS, np.exp, word="exp", cost=12, latent=True),
    "expm1": Opcode(1, _FLOATS, np.expm1, word="expm1", cost=16, latent=True),
    "log": Opcode(1, _FLOATS, np.log, word="log", cost=16, latent=True),
    "log1p": Opcode(1, _FLOATS, np.log1p, word="log1p", cost=20, latent=True),
    "tanh": Opcode(1, _FLOATS, np.tanh, word="tanh", cost=20, latent=True),
    "erf": Opcode(1, _FLOATS, math.erf, word="erf", cost=20, latent=True),
    "sin": Opcode(1, _FLOATS, np.sin, word="sin", cost=30),
    "cos": Opcode(1, _FLOATS, np.cos, word="cos", cost=30),
    "pow": Opcode(2, _FLOATS, np.power, word="pow", cost=80),
    "fmod": Opcode(2, _FLOATS, np.fmod, word="fmod", cost=100),
    "round_float16": Opcode(1, ("float32",), np.float16, word="round_float16"),
    "round_bfloat16": Opcode(1, ("float32",), _to_bfloat16, word="round_bfloat16"),
    "nonnegative": Opcode(1, ("int64",), lambda x: x >= 0),
    "select": Opcode(3, SCALAR_DTYPES, lambda condition, a, b: a if condition else b),
    "guarded": Opcode(3, SCALAR_DTYPES),  # a select that evaluates only the side that it takes
    "cast": Opcode(1, SCALAR_DTYPES),
    "bitcast": Opcode(1, NUMERIC_DTYPES),
    # Only back ends make the rest, so no script spells them.
    "report": Opcode(3, SCALAR_DTYPES, latent=True),  # see `scalars.reported`
    # Adds to the third operand two products, of the bfloat16 halves of the first two.
    "dot_bfloat16": Opcode(3, ("int32", "float32")),
    **dict.fromkeys(("to_float16", "to_bfloat16"), Opcode(1, ("float32",))),  # gives the bits
    **dict.fromkeys(("from_float16", "from_bfloat16"), Opcode(1, ("int32",))),
    # One value from all the lanes of a register.
    **{f"across_{op}": Opcode(1, SCALAR_DTYPES) for op in ("add", "mul", "min", "max", "or")},
    # Calls of `codegen.math.ROUTINES`.
    "fold_angle": Opcode(2, ("float64", "int32")),
    **{f"fmod_{dtype}": Opcode(2, (dtype,)) for dtype in _FLOATS},
    **{f"sqrt_{dtype}": Opcode(1, (dtype,)) for dtype in _FLOATS},
}
