"""Loading a model and its external data. A model file is not trusted to name other files."""

import os
from pathlib import Path, PureWindowsPath
from typing import TypeAlias

from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
from onnx import ModelProto, TensorProto

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.frontends.onnx.protos import tensors_of

ModelOrPath: TypeAlias = ModelProto | bytes | str | os.PathLike[str]

_DAMAGED = "it may be truncated or corrupt, or a Git LFS pointer; fetch or export it again"


def load_model(source: ModelOrPath) -> ModelProto:
    """The model with all its tensors in memory. A `ModelProto` is returned as it is."""
    path = None
    if isinstance(source, ModelProto):
        model, name = source, "the model"
    elif isinstance(source, bytes):
        model = _parse(source, name := "the data")
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        try:
            contents = path.read_bytes()
        except (OSError, ValueError) as error:
            raise InvalidValueError(f"cannot read the model {path}: {error}") from None
        model = _parse(contents, name := str(path))
    else:
        raise InvalidTypeError(
            f"expected a path, bytes or an onnx.ModelProto, not {type(source).__name__}"
        )
    # A file that is cut between two fields still parses.
    for part, present in (("graph", model.HasField("graph")), ("opset", model.opset_import)):
        if not present:
            raise InvalidValueError(
                f"{name} is not a whole ONNX model: it has no {part}", hint=_DAMAGED
            )
    for tensor in tensors_of(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            _load_external(tensor, path)
    return model


def _parse(contents: bytes, name: str) -> ModelProto:
    model = ModelProto()
    try:
        model.ParseFromString(contents)
    except (DecodeError, UnicodeDecodeError):
        raise InvalidValueError(f"{name} is not an ONNX model", hint=_DAMAGED) from None
    return model


def _load_external(tensor: TensorProto, model_path: Path | None) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f"the tensor {tensor.name!r} is stored in {location!r}"
    if model_path is None:
        raise InvalidValueError(
            f"{subject}, but a model in memory has no folder", hint="pass the model's path"
        )
    try:
        path = _confined(location, model_path)
        if path is None:
            raise ValueError("which is outside the model's folder")
        if not path.is_file():  # opening a pipe would wait for ever
            raise ValueError("which is missing or is not a regular file")
        tensor.raw_data = _read(path, entries.get("offset", "0"), entries.get("length"))
    except ValueError as error:
        raise InvalidValueError(f"{subject}, {error}", where=str(model_path)) from None
    except (OSError, TypeError) as error:
        raise InvalidValueError(
            f"{subject}, which cannot be read: {error}", where=str(model_path)
        ) from None
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _confined(location: str, model_path: Path) -> Path | None:
    """The file that `location` finally names, if that is in the model's folder."""
    spelled = PureWindowsPath(location)  # knows both separators, and drives
    if spelled.anchor or ".." in spelled.parts:
        return None
    folder = Path(os.path.realpath(model_path.parent))
    path = Path(os.path.realpath(folder / location))
    # Hub caches keep a model and its data side by side, and link to both from another folder.
    beside_model = path.parent == Path(os.path.realpath(model_path)).parent
    return path if beside_model or path.is_relative_to(folder) else None


def _read(path: Path, offset: str, length: str | None) -> bytes:
    if not offset.isdecimal() or not (length is None or length.isdecimal()):
        raise ValueError(f"at the unusable offset {offset!r} and length {length!r}")
    size, start = path.stat().st_size, int(offset)
    end = max(size, start) if length is None else start + int(length)
    if end > size:
        raise ValueError(f"up to byte {end}, but that file is truncated at {size}")
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)
