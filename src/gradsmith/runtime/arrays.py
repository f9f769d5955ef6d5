"""Arrays on their way in and out."""

import ctypes
from typing import Any

import numpy as np

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.ir import Array, TensorType
from gradsmith.ir.dtypes import is_float, numpy_dtype


class Result(np.ndarray[Any, Any]):
    """A NumPy array that also answers `.numpy()`."""

    def numpy(self) -> Array:
        return self.view(np.ndarray)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        plain = array.view(np.ndarray)
        return plain[()] if plain.ndim == 0 else plain

    def __repr__(self) -> str:
        return repr(self.numpy())


def as_array(value: Any, name: str = "the value") -> Array:
    """`value`, which has DLPack or the array protocol or is a nested list, as a NumPy array."""
    try:
        if hasattr(value, "detach"):  # a PyTorch tensor refuses while it tracks gradients
            value = value.detach()
            if "bfloat16" in str(value.dtype):
                return np.asarray(value.float()).astype(numpy_dtype("bfloat16"))
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            value = np.from_dlpack(value)
        data = np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InvalidValueError(f"{name} is not a regular array of numbers: {error}") from None
    if data.dtype.kind not in "biuf" and data.dtype.name != "bfloat16":
        raise InvalidTypeError(f"{name} must be an array of real numbers, not {value!r:.60}")
    return data


def address_of(data: Array) -> int:
    """`data.ctypes.data`, ten times sooner: NumPy's C ABI puts it right after the header."""
    return ctypes.c_size_t.from_address(id(data) + object.__basicsize__).value


def array(data: Any, device: Any = None) -> Result:
    """A copy of `data` as an array."""
    return np.array(as_array(data), order="C").view(Result)


def as_argument(value: Any, type_: TensorType, name: str) -> Array:
    """`value` as an aligned, row-major array of the type's dtype. Integers must be exact."""
    data, dtype = as_array(value, name), numpy_dtype(type_.dtype)
    if data.dtype == dtype:
        return np.require(data, requirements=("C", "A"))
    with np.errstate(all="ignore"):
        converted = data.astype(dtype, order="C")
    if is_float(type_.dtype):
        return converted
    wrong = converted != data
    if type_.dtype == "int64" and data.dtype.kind not in "biu":
        # ARM saturates 2 ** 63 to one less, which equals it again as a float.
        wrong |= data >= np.float64(2**63)
    if wrong.any():
        raise InvalidTypeError(f"{name} must hold {type_.dtype} values, but has {data[wrong][0]}")
    return converted
