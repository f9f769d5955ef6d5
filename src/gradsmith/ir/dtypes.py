"""Element types, which are named by strings throughout."""

from typing import Any

import ml_dtypes
import numpy as np

from gradsmith.errors import InvalidTypeError

HALVES = ("float16", "bfloat16")
FLOATS = ("float32", "float64", *HALVES)
INTEGERS = ("uint8", "int8", "int32", "int64")
DTYPES = (*FLOATS, *INTEGERS, "bool")

_NUMPY = {name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in DTYPES}


def as_dtype(value: Any) -> str:
    """The name of `value`, which is a name already or anything that NumPy takes as a dtype."""
    try:
        name = value if value is None or isinstance(value, str) else np.dtype(value).name
    except (TypeError, ValueError):
        name = repr(value)
    if name not in _NUMPY:
        raise InvalidTypeError(f"the dtype {name} is not one of {', '.join(DTYPES)}")
    return str(name)


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return _NUMPY[dtype]


def itemsize(dtype: str) -> int:
    return _NUMPY[dtype].itemsize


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
