"""The walk over a model: its graph, the functions that it calls, and its branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

import gradsmith.frontends.onnx.converters  # noqa: F401  (fills the table)
from gradsmith.errors import Error, InvalidValueError, ShapeError, UnsupportedError
from gradsmith.frontends.backbone import BackboneBuilder, MissingOps
from gradsmith.frontends.dynamic import BATCH
from gradsmith.frontends.onnx import schemas
from gradsmith.frontends.onnx.copies import merged_in
from gradsmith.frontends.onnx.idioms import recognised
from gradsmith.frontends.onnx.inputs import InputAxes, inputs_of, readings
from gradsmith.frontends.onnx.node import CONVERTERS, Node, Unavailable, UseFunctionBody, Value
from gradsmith.frontends.onnx.opsets import OLDEST_CONVERTIBLE, upgraded
from gradsmith.frontends.onnx.protos import array_of, initializers_of, name_of, subgraphs_of
from gradsmith.frontends.onnx.rows.batching import CoupledRowsError
from gradsmith.frontends.onnx.rows.interface import batched
from gradsmith.frontends.onnx.sizes import OnnxSizes
from gradsmith.frontends.onnx.weights import OnnxWeights
from gradsmith.ir import (
    Constant,
    Expr,
    IRModule,
    Origin,
    Tuple,
    Var,
    located,
    postorder,
    rewrite,
    symbol,
)

_DEEPEST_NESTING = 64  # ends a function that calls itself before Python's stack does
_REPORTED = Unavailable("")  # comes from something that is already on the list of missing ops
_HINT = (
    f"opsets {OLDEST_CONVERTIBLE} to {schemas.NEWEST_OPSET} are read, and shapes must follow "
    "from the shapes of the inputs"
)


class _Skip(Exception):
    """A node cannot be converted, for a reason that has been noted."""


@dataclass(frozen=True)
class GraphScope:
    """Where nodes are being read: the names in scope, and the call that led here."""

    opsets: Mapping[str, int]
    values: dict[str, Value] = field(default_factory=dict)
    outer: GraphScope | None = None
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # of the function call
    layer: str = ""
    defining: str = ""  # the standard op whose body this is; users know only that op
    in_function: bool = False
    depth: int = 0

    def __getitem__(self, name: str) -> Value:
        if name in self.values or not name:
            return self.values.get(name)
        if self.outer is None:
            raise InvalidValueError(f"{name!r} is used, but nothing before that defines it")
        return self.outer[name]

    def layer_of(self, node: NodeProto) -> str:
        if self.defining:
            return self.layer
        name = name_of(node)
        return f"{self.layer}/{name.lstrip('/')}" if self.layer else name

    def attributes_of(self, node: NodeProto) -> dict[str, AttributeProto]:
        """A node's attributes, with references to those of the calling node looked up."""
        found = {
            each.name: self.attributes.get(each.ref_attr_name) if each.ref_attr_name else each
            for each in node.attribute
        }
        return {name: each for name, each in found.items() if each is not None}


def _opsets(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {schemas.canonical_domain(each.domain): each.version for each in owner.opset_import}


def _label(node: NodeProto) -> str:
    domain = schemas.canonical_domain(node.domain)
    return f"{domain}.{node.op_type}" if domain else str(node.op_type)


def import_model(model: ModelProto, dynamic: Any) -> IRModule:
    *by_rows, plain = readings(model.graph, dynamic)
    model = upgraded(model)
    for axes in by_rows:
        # A model may not even run on one row, such as batch norm in training.
        with suppress(CoupledRowsError, ShapeError):
            return Importer(model, axes).module()
    return Importer(model, plain).module()


class Importer:
    def __init__(self, model: ModelProto, axes: InputAxes) -> None:
        self.model, self.axes = model, axes
        self.sizes = OnnxSizes(axes.names())
        self.weights, self.missing = OnnxWeights(), MissingOps()
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.named = {name: self._read(each) for name, each in initializers_of(model).items()}
        self.surveyed: set[tuple[str, str, str]] = set()

    def module(self) -> IRModule:
        graph, scope = self.model.graph, GraphScope(_opsets(self.model))
        for sparse in graph.sparse_initializer:
            scope.values[sparse.values.name] = Unavailable("on a sparse initializer")
        scope.values.update({each.name: self.named[each.name] for each in graph.initializer})
        inputs: list[Var] = []
        for declared in inputs_of(graph):
            try:
                type_ = self.sizes.input_type(declared, self.axes.named[declared.name])
                inputs.append(Var(declared.name, type_))
                scope.values[declared.name] = inputs[-1]
            except UnsupportedError as error:
                self.missing.add("an input", declared.name, error.message)
                scope.values[declared.name] = _REPORTED
        merged = merged_in(graph)
        for name, (weight, stored) in merged.items():
            if weight == name:
                scope.values[name] = self.weights.add(name, array_of(stored), copy_of=stored.name)
        scope.values.update({name: scope[each.weight] for name, each in merged.items()})
        self._convert_all((n for n in graph.node if merged.keys().isdisjoint(n.output)), scope)
        outputs = []
        for name in (each.name for each in graph.output):
            if isinstance(value := scope[name], Expr):
                outputs.append(value)
            elif value is not _REPORTED:
                reason = value.reason if isinstance(value, Unavailable) else "not a tensor"
                self.missing.add("an output", name, reason)
        self.missing.check(_HINT)
        return self._assemble(inputs, outputs)

    def _assemble(self, inputs: Sequence[Var], outputs: Sequence[Expr]) -> IRModule:
        # Assumptions are checked on the inputs, where they cannot come between a layer and a loss.
        outputs = [
            self.sizes.checked(y) if set(inputs).isdisjoint(postorder([y])) else y for y in outputs
        ]
        updates, backbone = self.weights.updates, BackboneBuilder()
        everything = Tuple([*outputs, *updates.values()])
        declared = self.weights.declare(backbone, everything)
        if self.axes.single:
            batch = symbol(self.axes.batch) if self.axes.batch else self.sizes.unused(BATCH)
            single = {
                x: self.axes.single[n] for x in inputs if (n := x.name_hint) in self.axes.single
            }
            widened, values = batched(single, outputs, list(updates.values()), batch)
            inputs, everything = [widened.get(x, x) for x in inputs], Tuple(values)
        checked: dict[Expr, Expr] = {
            x: self.sizes.checked(backbone.add_input(x.name_hint, x.tensor_type)) for x in inputs
        }
        results = rewrite(everything, replace={**checked, **declared}).args
        for var, value in zip(updates, results[len(outputs) :], strict=True):
            backbone.update(declared[var], value)
        return backbone.module(results[: len(outputs)])

    def _read(self, tensor: TensorProto, named: bool = True) -> Value:
        try:
            array = array_of(tensor)
        except UnsupportedError as error:
            return Unavailable(error.message)
        return self.weights.add(tensor.name, array) if named else Constant(array)

    def _convert_all(self, nodes: Iterable[NodeProto], scope: GraphScope) -> None:
        if scope.depth > _DEEPEST_NESTING:
            raise InvalidValueError(
                f"functions and subgraphs nest more than {_DEEPEST_NESTING} deep",
                hint="a function may not call itself",
                where=f"in {scope.layer.partition('/')[0]}",
            )
        for node in nodes:
            with located(Origin(layer=scope.layer_of(node))):
                try:
                    results = self._convert(node, scope)
                except (UnsupportedError, _Skip) as error:
                    if isinstance(error, UnsupportedError):
                        self._note(node, scope, error.message)
                    self._survey(node, scope)
                    results = [_REPORTED] * len(node.output)
            scope.values.update(pair for pair in zip(node.output, results, strict=False) if pair[0])

    def _convert(self, node: NodeProto, scope: GraphScope) -> Sequence[Value]:
        inputs = [scope[name] for name in node.input]
        function = self.functions.get((node.domain, node.op_type, node.overload))
        if function is not None:
            given = {each.name: each for each in function.attribute_proto}
            return self._call(function, node, inputs, given | scope.attributes_of(node), scope)
        schema = self._schema(node, scope)
        if unavailable := [value for value in inputs if isinstance(value, Unavailable)]:
            reasons = [each.reason for each in unavailable if each.reason]
            raise UnsupportedError(reasons[0]) if reasons else _Skip
        try:
            return self._apply(schema, node, inputs, scope)
        except UnsupportedError:
            raise
        except Error as error:
            if not error.where and not scope.defining:
                error.message = f"{_label(node)}: {error.message}"
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # Converters assume the ranks and lengths that ONNX prescribes. Files may have others.
            types = ", ".join(str(getattr(value, "type", value)) for value in inputs)
            raise InvalidValueError(
                f"{_label(node)}: its attributes and inputs ({types}) do not fit together"
            ) from error

    def _apply(
        self, schema: Any, node: NodeProto, inputs: list[Value], scope: GraphScope
    ) -> Sequence[Value]:
        given = scope.attributes_of(node)
        schemas.check_node(node, schema, given)
        attributes = {**schemas.defaults_of(schema), **given}
        if schemas.has_converter(schema):
            values = {name: schemas.attribute_value(each) for name, each in attributes.items()}
            services = self.sizes, self.weights, partial(self._run, scope), self._attempt
            view = Node(schema.since_version, values, node.output, *services)
            try:
                result = CONVERTERS[schema.name](view, *inputs)
            except UseFunctionBody:
                pass
            else:
                results = result if type(result) is tuple else (result,)
                if any(node.output[len(results) :]):
                    raise InvalidValueError(f"it gives {len(results)} outputs, not more")
                simplified = self.weights.folder.simplified
                return [simplified(recognised(y)) if isinstance(y, Expr) else y for y in results]
        body = schemas.function_body(schema, scope.opsets[schema.domain], node, given, inputs)
        defining = replace(
            scope, layer=scope.layer_of(node), defining=scope.defining or _label(node)
        )
        return self._call(body, node, inputs, attributes, defining)

    def _schema(self, node: NodeProto, scope: GraphScope) -> Any:
        domain = schemas.canonical_domain(node.domain)
        if domain not in scope.opsets:
            raise UnsupportedError("from a domain for which the model gives no opset")
        return schemas.find_schema(node.op_type, domain, scope.opsets[domain])

    def _entered(self, function: FunctionProto, node: NodeProto, caller: GraphScope) -> GraphScope:
        return GraphScope(
            {**caller.opsets, **_opsets(function)},
            layer=caller.layer_of(node),
            defining=caller.defining,
            in_function=True,
            depth=caller.depth + 1,
        )

    def _call(
        self,
        function: FunctionProto,
        node: NodeProto,
        inputs: Sequence[Value],
        attributes: Mapping[str, AttributeProto],
        caller: GraphScope,
    ) -> list[Value]:
        if len(inputs) > len(function.input) or any(node.output[len(function.output) :]):
            raise InvalidValueError(f"{_label(node)} is called with too many inputs or outputs")
        scope = replace(self._entered(function, node, caller), attributes=attributes)
        scope.values.update(dict.fromkeys(function.input))
        scope.values.update(zip(function.input, inputs, strict=False))
        self._convert_all(function.node, scope)
        pairs = zip(function.output, node.output, strict=False)
        return [scope[inner] if outer else None for inner, outer in pairs]

    def _run(
        self,
        outer: GraphScope,
        graph: GraphProto,
        args: Sequence[Value],
        closed: bool = False,
    ) -> list[Any]:
        if len(args) != len(graph.input):
            raise InvalidValueError(f"its body takes {len(graph.input)} inputs, not {len(args)}")
        if graph.sparse_initializer:
            raise UnsupportedError("on a sparse initializer")
        # A name in a body must not pick up a weight of the same name from another graph.
        taken = {each.name for each in self.model.graph.initializer} if graph.initializer else ()
        stored = replace(outer, values={}, outer=outer)
        for tensor in graph.initializer:
            own = tensor.name in self.named and tensor.name not in taken and not outer.in_function
            stored.values[tensor.name] = (
                self.named[tensor.name] if own else self._read(tensor, False)
            )
        values = dict(zip((each.name for each in graph.input), args, strict=True))
        scope = replace(outer, values=values, outer=stored, depth=outer.depth + 1)
        updated = len(self.weights.updates)
        self._convert_all(graph.node, scope)
        if closed and len(self.weights.updates) > updated:
            raise UnsupportedError("around a batch norm that updates its statistics")
        results = [scope[each.name] for each in graph.output]
        for value in results:
            if isinstance(value, Unavailable):
                raise UnsupportedError(value.reason) if value.reason else _Skip
        return results

    def _attempt(self, convert: Callable[[], Any]) -> Any:
        missing, self.missing = self.missing, MissingOps()
        surveyed, self.surveyed = self.surveyed, set()
        try:
            with self.sizes.tentatively(), self.weights.tentatively():
                result = convert()
                self.missing.check()
                return result
        except (Error, _Skip):
            return None
        finally:
            self.missing, self.surveyed = missing, surveyed

    def _note(self, node: NodeProto, scope: GraphScope, reason: str) -> None:
        if scope.defining:
            reason = f"it needs {_label(node)} {reason}".rstrip()
        self.missing.add(scope.defining or _label(node), scope.layer_of(node), reason)

    def _survey(self, node: NodeProto, scope: GraphScope) -> None:
        """Note the missing ops inside a node that could not be converted."""
        key = (node.domain, node.op_type, node.overload)
        bodies = [(graph.node, scope) for graph in subgraphs_of(node.attribute)]
        if key in self.functions and key not in self.surveyed:
            self.surveyed.add(key)
            function = self.functions[key]
            bodies.append((function.node, self._entered(function, node, scope)))
        for nodes, inside in bodies:
            for inner in nodes:
                try:
                    if (inner.domain, inner.op_type, inner.overload) not in self.functions:
                        self._schema(inner, inside)
                except UnsupportedError as error:
                    self._note(inner, inside, error.message)
                self._survey(inner, inside)
