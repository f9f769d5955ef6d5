"""Checking the options that a loss is made with."""

import math
from typing import Any

from gradsmith.errors import Error, InvalidValueError
from gradsmith.ops.attributes import Converter, real


def option(name: str, convert: Converter, value: Any) -> Any:
    """`value` through one of the converters of ops' attributes; an error names the option."""
    try:
        return convert(value, None)
    except Error as error:
        error.message = f"{name}: {error.message}"
        raise


def positive(value: Any, _: Any = None) -> float:
    if not 0 < real(value) < math.inf:
        raise InvalidValueError(f"expected a positive number, not {value}")
    return float(value)
