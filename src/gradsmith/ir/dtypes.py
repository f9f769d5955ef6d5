"""Element types, which are named by strings throughout."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsmith.errors import InvalidTypeError

HALVES = ("float16", "bfloat16")
FLOATS = ("float32", "float64", *HALVES)
INTEGERS = ("uint8", "int8", "int32", "int64")
BYTES = ("uint8", "int8")
DTYPES = (*FLOATS, *INTEGERS, "bool")


def as_dtype(value: Any) -> str:
    """The name of `value`, which is a name already or anything that NumPy takes as a dtype."""
    try:
        name = value if value is None or isinstance(value, str) else np.dtype(value).name
    except (TypeError, ValueError):
        name = repr(value)
    if name not in DTYPES:
        raise InvalidTypeError(f"the dtype {name} is not one of {', '.join(DTYPES)}")
    if name == "bfloat16":
        numpy_dtype(name)  # NumPy knows the name only from then on
    return str(name)


@cache
def numpy_dtype(dtype: str) -> np.dtype[Any]:
    if dtype != "bfloat16":
        return np.dtype(dtype)
    import ml_dtypes  # only when needed: loading it takes longer than loading all the rest

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def finfo(dtype: str) -> Any:
    if dtype != "bfloat16":
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def itemsize(dtype: str) -> int:
    return 2 if dtype in HALVES else numpy_dtype(dtype).itemsize


def is_float(dtype: str) -> bool:
    return dtype in FLOATS


def is_integer(dtype: str) -> bool:
    return dtype in INTEGERS


def compute_dtype(dtype: str) -> str:
    """The dtype that arithmetic on `dtype` is done in: half precision is only storage."""
    return "float32" if dtype in HALVES else dtype


def limits(dtype: str) -> tuple[float, float]:
    """The least and the greatest value of `dtype`."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype == "bool":
        return False, True
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def truncated(x: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Floats as integers, toward zero. Bytes wrap, wider integers saturate, and NaN becomes 0."""
    if dtype in BYTES:  # a float beyond int64 is a multiple of 256
        return np.where(np.abs(x) < 2.0**63, x, 0).astype(np.int64).astype(dtype)
    low, high = limits(dtype)
    inside = np.where((x > low) & (x < high), x, 0).astype(dtype)
    return np.where(x <= low, low, np.where(x >= high, high, inside))


def is_subnormal(value: float, dtype: str) -> bool:
    """Whether arithmetic on `dtype` that flushes denormals would take `value` for zero."""
    return is_float(dtype) and 0 < abs(value) < (2.0**-1022 if dtype == "float64" else 2.0**-126)
