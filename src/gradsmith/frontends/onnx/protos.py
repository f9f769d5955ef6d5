"""Reading ONNX's messages: element types, tensors, and the graphs nested in a model."""

from collections.abc import Iterable, Iterator

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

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
    return array.view(dtype)  # older onnx packages give bfloat16 as raw 16-bit words


def subgraphs_of(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _nested(nodes: Iterable[NodeProto]) -> Iterator[GraphProto]:
    for node in nodes:
        for graph in subgraphs_of(node):
            yield graph
            yield from _nested(graph.node)


def graphs_of(model: ModelProto) -> list[GraphProto]:
    """The main graph, then every branch and loop body."""
    owners = [model.graph.node, *(function.node for function in model.functions)]
    return [model.graph, *(graph for nodes in owners for graph in _nested(nodes))]


def tensors_of(model: ModelProto) -> Iterator[TensorProto]:
    """Every tensor that the model stores, wherever it is."""
    graphs = graphs_of(model)
    sparse = [each for graph in graphs for each in graph.sparse_initializer]
    attributes = [each for function in model.functions for each in function.attribute_proto]
    for nodes in [*(graph.node for graph in graphs), *(each.node for each in model.functions)]:
        attributes += (attribute for node in nodes for attribute in node.attribute)
    for graph in graphs:
        yield from graph.initializer
    for attribute in attributes:
        yield from (attribute.t, *attribute.tensors)
        sparse += (attribute.sparse_tensor, *attribute.sparse_tensors)
    for each in sparse:
        yield from (each.values, each.indices)


def initializers_of(model: ModelProto) -> dict[str, TensorProto]:
    """The main graph's initializers, and the nested ones whose names are not shared."""
    nested: dict[str, list[TensorProto]] = {}
    for graph in _nested(model.graph.node):
        for tensor in graph.initializer:
            nested.setdefault(tensor.name, []).append(tensor)
    named = {tensor.name: tensor for tensor in model.graph.initializer}
    taken = named.keys() | {value.name for value in model.graph.input}
    return named | {
        name: found[0] for name, found in nested.items() if len(found) == 1 and name not in taken
    }
