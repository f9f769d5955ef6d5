"""Weights that an exporter merged because they were equal, and left as `Identity` of another."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from gradsmith.frontends.onnx.protos import ELEMENT_TYPES, subgraphs_of
from gradsmith.frontends.onnx.schemas import canonical_domain
from gradsmith.ir.dtypes import FLOATS

_FLOATING = {ELEMENT_TYPES[dtype] for dtype in FLOATS}
_INITIALIZERS_APART = 4  # the IR version from which an initializer need not be an input too
_LATER_CALL = re.compile(r"(.*)_\d+(/[^/]*)")  # PyTorch's "/fc/MatMul", then "/fc_1/MatMul"
_FOLDED = "onnx::"  # how it names what it computes from a weight, such as the transpose


class Merged(NamedTuple):
    """An output of `Identity`: the name of the weight that it is, and where its values are."""

    weight: str
    stored: TensorProto


def merged_in(graph: GraphProto) -> dict[str, Merged]:
    """The outputs of `Identity` that come from floating initializers.

    Each is a weight of its own, with two exceptions. The last reader of a weight only renames it,
    as TensorFlow's read of a variable does. A layer that is called again has the same weights.
    """
    stored = {t.name: t for t in graph.initializer if t.dims and t.data_type in _FLOATING}
    readers, same_as, names = Counter(_names_read(graph)), {}, dict[str, None]()
    for node in graph.node:
        if _is_identity(node) and node.input[0] in stored and node.output[0] not in stored:
            (source,), (name,) = node.input, node.output
            stored[name] = stored[source]
            names[name] = None
            readers[source] -= 1
            if not readers[source]:
                same_as[name] = source
    for name, first in _read_by_later_calls(graph):
        if name in names and readers[name] == 1 and stored.get(first) is stored[name]:
            same_as[name] = first

    def weight_of(name: str) -> str:
        while name in same_as:
            name = same_as[name]
        return name

    return {name: Merged(weight_of(name), stored[name]) for name in names}


def store_apart(model: ModelProto, changing: Iterable[str]) -> None:
    """Give initializers of their own to weights that are merged with one that is `changing`."""
    graph, merged = model.graph, merged_in(model.graph)
    changed = {merged[name].stored.name if name in merged else name for name in changing}
    for position, node in reversed(list(enumerate(graph.node))):
        found = merged.get(node.output[0]) if _is_identity(node) else None
        if found is None or found.stored.name not in changed:
            continue
        if found.weight != node.output[0]:
            node.input[0] = found.weight
            continue
        del graph.node[position]
        tensor = graph.initializer.add()
        tensor.CopyFrom(found.stored)
        tensor.name = found.weight
        if model.ir_version < _INITIALIZERS_APART:
            declared = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            graph.input.append(declared)


def _read_by_later_calls(graph: GraphProto) -> Iterator[tuple[str, str]]:
    """Each operand that PyTorch folded anew for a layer's later call, with the first call's."""
    operands = {node.name: node.input for node in graph.node}
    for node in graph.node:
        if call := _LATER_CALL.fullmatch(node.name):
            pairs = zip(node.input, operands.get("".join(call.groups()), ()), strict=False)
            yield from ((a, b) for a, b in pairs if a != b and a.startswith(_FOLDED))


def _is_identity(node: NodeProto) -> bool:
    is_standard = node.op_type == "Identity" and not canonical_domain(node.domain)
    return is_standard and len(node.input) == len(node.output) == 1


def _names_read(graph: GraphProto) -> Iterator[str]:
    yield from (each.name for each in graph.output)
    for node in graph.node:
        yield from node.input
        for body in subgraphs_of(node.attribute):
            yield from _names_read(body)
