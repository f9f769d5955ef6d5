"""Arrays as script text, bit for bit, and back."""

import math
from typing import Any

import numpy as np

from gradsmith import ir
from gradsmith.errors import InvalidValueError
from gradsmith.ir import Array, Constant, TensorType
from gradsmith.ir.dtypes import as_dtype, is_float, numpy_dtype
from gradsmith.ir.module.equality import bits_of, without_repeats
from gradsmith.script.literals import spell

MOST_LISTED = 16  # elements that are written out as numbers


def const(value: Any, dtype: Any = None, shape: Any = None) -> Constant:
    """A constant tensor of a number, nested lists or an array.

    With `shape`, `value` is one number that fills it, or text: the elements' little-endian bytes
    in hexadecimal, either all of them or one that fills the shape.
    """
    if shape is None and not isinstance(value, str):
        return ir.const(value, dtype)
    return Constant(array(value, dtype, shape))


def array(value: Any, dtype: Any = None, shape: Any = None) -> Array:
    """As `const`, but a read-only NumPy array for an attribute. A filled one takes no memory."""
    if isinstance(value, str):
        if shape is None or dtype is None:
            raise InvalidValueError("a constant written in hexadecimal needs a dtype and a shape")
        data = _from_hex(value, as_dtype(dtype))
    else:
        data = ir.const(value, dtype).data
    if shape is None:
        return data
    sizes = tuple(map(int, TensorType(shape).shape))
    if data.size == math.prod(sizes):
        return data.reshape(sizes)
    if data.size != 1:
        raise InvalidValueError(f"{data.size} elements do not fill the shape {sizes}")
    try:
        return np.broadcast_to(data.reshape(()), sizes)
    except ValueError:
        raise InvalidValueError(f"the shape {sizes} is too large for an array") from None


def _from_hex(text: str, dtype: str) -> Array:
    width = numpy_dtype(dtype).itemsize
    try:
        bits = np.frombuffer(bytes.fromhex(text), f"<u{width}").astype(f"=u{width}", copy=False)
    except ValueError:
        raise InvalidValueError(f"{text!r:.40} is not {dtype} elements in hexadecimal") from None
    if dtype == "bool" and np.any(bits > 1):
        raise InvalidValueError("a bool is written as 00 or 01")
    return bits.view(numpy_dtype(dtype))


def spell_array(data: Array) -> str:
    """The arguments from which `const` or `array` makes `data`."""
    dtype, shape = as_dtype(data.dtype), data.shape
    distinct = without_repeats(data).astype(numpy_dtype(dtype), copy=False)
    bits = bits_of(distinct)
    filled = data.size > MOST_LISTED and bool(np.all(bits == bits.flat[0]))
    written = distinct.flat[:1].reshape(()) if filled else np.broadcast_to(distinct, shape)
    if 0 < written.size <= MOST_LISTED:
        numbers = _shortest(written) if is_float(dtype) else written.tolist()
        if np.array_equal(bits_of(ir.const(numbers, dtype).data), bits_of(written)):
            return f'{spell(numbers)}, "{dtype}"' + (f", shape={shape}" if filled else "")
    data_text = bits_of(written).astype(f"<u{data.itemsize}").tobytes().hex()
    return f'"{data_text}", "{dtype}", shape={shape}'


def _shortest(data: Array) -> Any:
    """Nested lists of floats with as few digits as tell the elements from their neighbours."""
    if data.ndim:
        return [_shortest(data[index, ...]) for index in range(len(data))]
    return float(str(float(data) if data.dtype.name == "bfloat16" else data[()]))
