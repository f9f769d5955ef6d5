"""The scalar ops that a target has no instruction for, in terms of those that it has.

Nothing here calls a maths library, and all but the `ROUTINES` work on whole vectors.
"""

from collections.abc import Callable

from gradsmith.codegen.math import exponential, logarithm, rounding, routines, trigonometric
from gradsmith.codegen.math.routines import ROUTINES
from gradsmith.loops.scalars import Apply, Scalar
from gradsmith.target import BFLOAT16_DOTS, Target

__all__ = ["ROUTINES", "expand"]

_EXPANSIONS: dict[str, Callable[..., Scalar]] = {
    "exp": exponential.exp,
    "expm1": exponential.expm1,
    "tanh": exponential.tanh,
    "erf": exponential.erf,
    "log": logarithm.log,
    "log1p": logarithm.log1p,
    "pow": logarithm.power,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "fmod": routines.fmod,
    "sqrt": routines.sqrt,
    "fma": lambda a, b, c: a * b + c,
    "floor": rounding.floor,
    "ceil": rounding.ceil,
    "round": rounding.round_to_even,
    "from_bfloat16": rounding.from_bfloat16,
    "to_bfloat16": rounding.to_bfloat16,
    "round_bfloat16": rounding.round_bfloat16,
    "dot_bfloat16": rounding.dot_bfloat16,
    "from_float16": rounding.from_float16,
    "to_float16": rounding.to_float16,
    "round_float16": rounding.round_float16,
}


def _is_instruction(node: Apply, target: Target) -> bool:
    match node.op:
        case "fma":
            return node.dtype in target.fma
        case "sqrt":
            return node.dtype in target.sqrt
        case "floor" | "ceil" | "round":
            return node.dtype in target.rounding
        case "from_float16" | "to_float16":
            return target.converts_float16
        case "dot_bfloat16":
            feature, width = BFLOAT16_DOTS.get(target.architecture, ("", 0))
            return width == target.vector_bytes and feature in target.features.split(",")
    return False


def expand(node: Apply, target: Target) -> Scalar | None:
    """`node` in simpler ops, which may need expanding in turn, or None if it is an instruction."""
    expansion = _EXPANSIONS.get(node.op)
    return None if expansion is None or _is_instruction(node, target) else expansion(*node.args)
