"""ONNX's definitions of its ops: which version applies, its attributes, and its function body."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, defs, helper
from onnx.defs import OpSchema

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.frontends.onnx.node import CONVERTERS, Value
from gradsmith.frontends.onnx.protos import ELEMENT_TYPES
from gradsmith.ir import Expr

OLDEST_OPSET = 11
# The converters were written against this opset. An op that changes later may change its meaning.
NEWEST_OPSET = 29


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


@lru_cache(maxsize=1024)
def find_schema(op_type: str, domain: str, opset: int) -> OpSchema:
    """The definition of an op that can be imported, by a converter or through its body."""
    if domain == "" and opset > defs.onnx_opset_version():
        raise UnsupportedError(f"in opset {opset}, which needs a newer onnx package")
    schema = schema_of(op_type, domain, opset)
    if schema is None or not (has_converter(schema) or _has_body(schema)):
        newer = schema is not None and domain == "" and op_type in CONVERTERS
        raise UnsupportedError(f"as opset {opset} defines it" if newer else "")
    if is_outdated(schema):
        raise UnsupportedError(f"as it was before opset {OLDEST_OPSET}")
    return schema


def is_outdated(schema: OpSchema) -> bool:
    """Whether a standard op had changed again by the oldest opset that the converters know."""
    if schema.domain or schema.since_version >= OLDEST_OPSET:
        return False
    oldest = schema_of(schema.name, "", OLDEST_OPSET)
    return oldest is None or oldest.since_version != schema.since_version


def schema_of(op_type: str, domain: str, opset: int) -> OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def has_converter(schema: OpSchema) -> bool:
    current = schema.since_version <= NEWEST_OPSET
    return schema.domain == "" and schema.name in CONVERTERS and current


def _has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def check_node(node: NodeProto, schema: OpSchema, given: Mapping[str, AttributeProto]) -> None:
    """Require the inputs and attributes that the op needs, and none that it does not know."""
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise InvalidValueError(f"it cannot take {len(node.input)} inputs")
    if not schema.min_output <= len(node.output) <= schema.max_output:
        raise InvalidValueError(f"it cannot have {len(node.output)} outputs")
    for name, formal in zip(node.input, schema.inputs, strict=False):
        if not name and formal.option == OpSchema.FormalParameterOption.Single:
            raise InvalidValueError(f"the input {formal.name} is missing")
    declared: Mapping[str, Any] = schema.attributes
    for name, attribute in given.items():
        if name not in declared:
            raise UnsupportedError(f"with the unknown attribute {name}")
        if attribute.type != declared[name].type.value:
            raise InvalidValueError(f"the attribute {name} is of the wrong type")
    for name, each in declared.items():
        if each.required and name not in given:
            raise InvalidValueError(f"the attribute {name} is missing")


@lru_cache(maxsize=1024)
def defaults_of(schema: OpSchema) -> Mapping[str, AttributeProto]:
    values = {name: each.default_value for name, each in schema.attributes.items()}
    return {name: value for name, value in values.items() if value.type}


def attribute_value(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [each.decode(errors="replace") for each in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def function_body(
    schema: Any,
    opset: int,
    node: NodeProto,
    attributes: Mapping[str, AttributeProto],
    inputs: Sequence[Value],
) -> FunctionProto:
    """The op written in other ops. Some bodies depend on the node's attributes and types."""
    general = schema.function_opset_versions
    versions = general or schema.context_dependent_function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions, default=0))
    if not versions:
        text = b""
    elif general:
        text = schema.get_function_with_opset_version(version)
    else:
        resolved = helper.make_node(node.op_type, node.input, node.output, domain=schema.domain)
        for name, attribute in attributes.items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = name
        types = [_type_proto(value).SerializeToString() for value in inputs]
        text = schema.get_context_dependent_function_with_opset_version(
            version, resolved.SerializeToString(), types
        )
    body: FunctionProto = FunctionProto.FromString(text)
    if not body.node:
        raise UnsupportedError("in a form for which ONNX gives no definition")
    return body


def _type_proto(value: Value) -> TypeProto:
    if isinstance(value, Expr):
        shape = [size if isinstance(size, int) else str(size) for size in value.shape]
        return helper.make_tensor_type_proto(ELEMENT_TYPES[value.dtype], shape)
    if isinstance(value, list) and value:
        element = helper.make_tensor_type_proto(ELEMENT_TYPES[value[0].dtype], None)
        return helper.make_sequence_type_proto(element)
    return TypeProto()
