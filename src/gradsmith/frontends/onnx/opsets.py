"""Bringing an old model up to the oldest opset that the converters know."""

from collections.abc import Iterator

from onnx import GraphProto, ModelProto, NodeProto, version_converter

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.backbone import MissingOps
from gradsmith.frontends.onnx import schemas
from gradsmith.frontends.onnx.protos import name_of, subgraphs_of
from gradsmith.ir import Origin, located

OLDEST_CONVERTIBLE = 7  # before it, broadcasting was an attribute, with other rules
# onnx converts this by dropping the first axis of its inputs, which would change the model's.
_BATCHED_SCAN = ("Scan", 8)


def upgraded(model: ModelProto) -> ModelProto:
    """`model`, or a copy from onnx's version converter if it has ops in an outdated form."""
    versions = {schemas.canonical_domain(each.domain): each.version for each in model.opset_import}
    opset = versions.get("", 0)
    if not OLDEST_CONVERTIBLE <= opset < schemas.OLDEST_OPSET:
        return model
    missing, is_outdated = MissingOps(), False
    for node in _standard_nodes(model.graph):
        schema = schemas.schema_of(node.op_type, "", opset)
        if schema is None or (schema.name, schema.since_version) == _BATCHED_SCAN:
            missing.add(node.op_type, name_of(node), f"in opset {opset}")
        elif schemas.is_outdated(schema):
            is_outdated = True
            # The converter is native code that takes a node's inputs and attributes on trust.
            with located(Origin(layer=name_of(node))):
                schemas.check_node(node, schema, {each.name: each for each in node.attribute})
    missing.check()
    if not is_outdated:
        return model
    try:
        converted = version_converter.convert_version(model, schemas.OLDEST_OPSET)
    except Exception as error:  # it has no one class for its failures
        reason = str(error).rpartition("failed: ")[2]
        raise UnsupportedError(
            f"onnx cannot convert the model from opset {opset} to {schemas.OLDEST_OPSET}: {reason}",
            hint="export it again, with a newer opset",
        ) from None
    converted.ClearField("functions")
    converted.functions.extend(model.functions)  # each states its own opset
    return converted


def _standard_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        if not schemas.canonical_domain(node.domain):
            yield node
        for body in subgraphs_of(node.attribute):
            yield from _standard_nodes(body)
