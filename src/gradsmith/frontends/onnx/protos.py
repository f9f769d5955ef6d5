"""Reading ONNX's messages: element types, tensors, and the graphs nested in a model."""

from collections.abc import Iterable, Iterator

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    numpy_helper,
)

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.ir import Array
from gradsmith.ir.dtypes import numpy_dtype

ELEMENT_TYPES: dict[str, int] = {
    "float32": TensorProto.FLOAT,
    "float64": TensorProto.DOUBLE,
    "float16": TensorProto.FLOAT16,
    "bfloat16": TensorProto.BFLOAT16,
    "uint8": TensorProto.UINT8,
    "int8": TensorProto.INT8,
    "int32": TensorProto.INT32,
    "int64": TensorProto.INT64,
    "bool": TensorProto.BOOL,
}
_DTYPES = {code: dtype for dtype, code in ELEMENT_TYPES.items()}


def dtype_of(code: int) -> str:
    """Our name for one of ONNX's element types."""
    if code not in _DTYPES:
        known = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if known else code
        raise UnsupportedError(f"on the element type {name}")
    return _DTYPES[code]


def array_of(tensor: TensorProto) -> Array:
    """The values of a tensor whose data is loaded, in memory of their own."""
    dtype = numpy_dtype(dtype_of(tensor.data_type))
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        array = np.array(numpy_helper.to_array(tensor))
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidValueError(
            f"the tensor {tensor.name!r} does not hold the {dtype}{list(tensor.dims)} "
            f"that it declares: {error}"
        ) from None
    if dtype.kind == "b":  # generated code relies on true being exactly 1
        return np.asarray(array.view(np.uint8) != 0)
    return array


def name_of(node: NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def _attributes(nodes: Iterable[NodeProto]) -> list[AttributeProto]:
    return [attribute for node in nodes for attribute in node.attribute]


def subgraphs_of(attributes: Iterable[AttributeProto]) -> Iterator[GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _nested(attributes: Iterable[AttributeProto]) -> Iterator[GraphProto]:
    for graph in subgraphs_of(attributes):
        yield graph
        yield from _nested(_attributes(graph.node))


def tensors_of(model: ModelProto) -> Iterator[TensorProto]:
    """Every tensor that the model stores, wherever it is."""
    graphs = [model.graph]
    graphs += (g for info in model.training_info for g in (info.initialization, info.algorithm))
    attributes = [each for function in model.functions for each in function.attribute_proto]
    attributes += _attributes(node for owner in (*graphs, *model.functions) for node in owner.node)
    nested = list(_nested(attributes))
    attributes += _attributes(node for graph in nested for node in graph.node)
    sparse: list[SparseTensorProto] = []
    for graph in (*graphs, *nested):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for attribute in attributes:
        yield from (attribute.t, *attribute.tensors)
        sparse += (attribute.sparse_tensor, *attribute.sparse_tensors)
    for each in sparse:
        yield from (each.values, each.indices)


def initializers_of(model: ModelProto) -> dict[str, TensorProto]:
    """The main graph's initializers, and the nested ones whose names are not shared."""
    nested: dict[str, list[TensorProto]] = {}
    for graph in _nested(_attributes(model.graph.node)):
        for tensor in graph.initializer:
            nested.setdefault(tensor.name, []).append(tensor)
    named = {tensor.name: tensor for tensor in model.graph.initializer}
    taken = named.keys() | {value.name for value in model.graph.input}
    return named | {
        name: found[0] for name, found in nested.items() if len(found) == 1 and name not in taken
    }
