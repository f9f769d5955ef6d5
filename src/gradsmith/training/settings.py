"""Checking the numbers that configure a run, wherever they enter."""

import math
import operator
from typing import Any

from gradsmith.errors import InvalidTypeError, InvalidValueError

_BELOW_ONE = {"beta1", "beta2"}
_POSITIVE = {"clip_norm"}
_NOT_NEGATIVE = {
    "lr", "lr_scale", "lr_decay", "weight_decay", "momentum", "eps", "alpha",
    "initial_accumulator_value", *_BELOW_ONE,
}  # fmt: skip


def as_hyperparameter(name: str, value: Any) -> float:
    """`value` as a finite float, within the range that the usual meaning of `name` allows."""
    try:
        number = float(None if isinstance(value, str | bytes) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise InvalidTypeError(f"{name} must be a number, not {value!r:.80}") from None
    kind = name.rpartition("/")[2]
    if not math.isfinite(number):
        wanted = "finite"
    elif kind in _NOT_NEGATIVE and number < 0:
        wanted = "at least 0"
    elif kind in _POSITIVE and number <= 0:
        wanted = "above 0"
    elif kind in _BELOW_ONE and number >= 1:
        wanted = "below 1"
    else:
        return number
    raise InvalidValueError(f"{name} must be {wanted}, not {value}")


def as_count(name: str, value: Any, least: int = 1) -> int:
    """`value` as an integer from `least` up to what int64 holds."""
    try:
        count = operator.index(value)
    except TypeError:
        raise InvalidTypeError(f"{name} must be an integer, not {value!r:.80}") from None
    if not least <= count < 1 << 63:
        raise InvalidValueError(f"{name} must be at least {least} and below 2**63, not {count}")
    return count
