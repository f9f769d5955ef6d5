"""Comparing results."""

from typing import Any

import numpy as np

from gradsmith.ir import Array
from gradsmith.ir.dtypes import HALVES


def assert_allclose(actual: Any, desired: Any, rtol: float = 1e-7, atol: float = 1e-7) -> None:
    """Raise AssertionError unless `|actual - desired| <= atol + rtol * |desired|` throughout.

    Shapes must be equal, not just broadcast. NaN equals NaN, and tuples compare field by field.
    """
    _compare(actual, desired, rtol, atol, "the result")


def _compare(actual: Any, desired: Any, rtol: float, atol: float, name: str) -> None:
    if isinstance(actual, tuple) and isinstance(desired, tuple | list):
        if len(actual) != len(desired):
            raise AssertionError(f"{name} has {len(actual)} fields, not {len(desired)}")
        for index, (field, wanted) in enumerate(zip(actual, desired, strict=True)):
            _compare(field, wanted, rtol, atol, f"field {index} of {name}")
        return
    actual, desired = _as_array(actual), _as_array(desired)
    if actual.shape != desired.shape:
        raise AssertionError(f"{name} has the shape {actual.shape}, not {desired.shape}")
    if not np.array_equal(actual, desired):
        np.testing.assert_allclose(actual, desired, rtol, atol, err_msg=f"in {name}")


def _as_array(value: Any) -> Array:
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name in HALVES else array
