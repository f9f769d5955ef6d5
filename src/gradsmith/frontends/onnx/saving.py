"""Writing a model back out with new weights."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto

from gradsmith.errors import InvalidTypeError, InvalidValueError, ShapeError
from gradsmith.files import PathLike, replacing, writable
from gradsmith.frontends.onnx.copies import store_apart
from gradsmith.frontends.onnx.loading import ModelOrPath, load_model
from gradsmith.frontends.onnx.protos import dtype_of, initializers_of, tensors_of
from gradsmith.ir.dtypes import is_float, numpy_dtype
from gradsmith.names import listed

# Protobuf cannot write a message of 2 GiB. This leaves room for the graph.
_MOST_INLINE_BYTES = (1 << 31) - (1 << 27)
_PAGE = 4096
_VALUE_FIELDS = ("float_data", "double_data", "int32_data", "int64_data")


def save_model(source: ModelOrPath, weights: Any, destination: PathLike) -> None:
    if not isinstance(weights, Mapping):
        raise InvalidTypeError(
            f"the weights are a trainer or a dict of arrays, not {type(weights).__name__}"
        )
    path = writable(destination, follow_link=False)
    model = load_model(source)
    if isinstance(source, ModelProto):
        model = ModelProto()
        model.CopyFrom(source)
    store_apart(model, weights)
    initializers = initializers_of(model)
    if unknown := [repr(name) for name in weights if name not in initializers]:
        raise InvalidValueError(
            f"the model has no initializer named {listed(unknown, 5)}",
            hint="pass the model that was imported, and merge any adapters first",
        )
    for name, value in weights.items():
        _assign(initializers[name], value)
    if sum(len(tensor.raw_data) for tensor in tensors_of(model)) > _MOST_INLINE_BYTES:
        _move_data_out(model, path)
    _write(path, [model.SerializeToString()])


def _assign(tensor: TensorProto, value: Any) -> None:
    dtype = dtype_of(tensor.data_type)
    try:
        array = np.asarray(value)
        with np.errstate(all="ignore"):
            converted = array.astype(numpy_dtype(dtype))
        # Floats may round, but not overflow.
        kept = (
            np.isfinite(converted) == np.isfinite(array) if is_float(dtype) else converted == array
        )
    except (TypeError, ValueError):
        raise InvalidTypeError(f"{tensor.name} must be an array, not {value!r:.80}") from None
    if array.shape != tuple(tensor.dims):
        raise ShapeError(
            f"{tensor.name} must have the shape {tuple(tensor.dims)}, but has {array.shape}"
        )
    if array.dtype.kind == "c" or not np.all(kept):
        raise InvalidValueError(f"{tensor.name} is {dtype}, which cannot hold its new values")
    for field in _VALUE_FIELDS:
        tensor.ClearField(field)  # type: ignore[arg-type,unused-ignore]
    little_endian = converted if np.little_endian else converted.byteswap()
    tensor.raw_data = little_endian.tobytes()


def _move_data_out(model: ModelProto, path: Path) -> None:
    """Write the large tensors beside `path`.

    The file is named after its contents, so that a model already at `path` keeps its own data
    until it is replaced.
    """
    large = [tensor for tensor in tensors_of(model) if len(tensor.raw_data) >= _PAGE]
    digest = hashlib.sha256()
    for tensor in large:
        digest.update(tensor.raw_data)
    name = f"{path.name}.{digest.hexdigest()[:16]}.data"

    def pieces() -> Iterable[bytes]:
        offset = 0
        for tensor in large:
            data = tensor.raw_data
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in (("location", name), ("offset", offset), ("length", len(data))):
                tensor.external_data.add(key=key, value=str(value))
            padding = bytes(-len(data) % _PAGE)  # so that a runtime can map each tensor
            offset += len(data) + len(padding)
            yield from (data, padding)

    _write(path.parent / name, pieces())


def _write(path: Path, pieces: Iterable[bytes]) -> None:
    # A link is replaced and not followed: it may lead to a hub cache's copy of the original.
    with replacing(path, follow_link=False) as temporary, temporary.open("wb") as file:
        file.writelines(pieces)
