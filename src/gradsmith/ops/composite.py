"""Composites: ops defined by a body of other ops, which supplies every rule that they lack."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar, overload

from gradsmith.errors import InvalidTypeError
from gradsmith.ir import Call, Expr, Graph, TensorType, Type, Var, rewrite
from gradsmith.ir.attrs import Attrs
from gradsmith.ir.counts import counts_in, with_definitions
from gradsmith.ir.dtypes import HALVES
from gradsmith.ir.garbage import young_collections_only
from gradsmith.ir.graph import flatten, unflatten
from gradsmith.ir.nodes import as_expr
from gradsmith.ir.origin import NOWHERE, located
from gradsmith.ir.subgraph import map_bodies
from gradsmith.ops.definition import Kind, Op, P, Parameter, map_operand, parameter

Q = ParamSpec("Q")
Rule = TypeVar("Rule", bound=Callable[..., Any])


class Composite(Op[P]):
    kind = Kind.COMPOSITE

    def __init__(self, name: str, body: Callable[P, Any], widen: bool) -> None:
        signature = inspect.signature(body, eval_str=True)
        parameters = [_parameter(name, each) for each in signature.parameters.values()]
        super().__init__(name, signature, parameters, body)
        self.body, self.widen = body, widen

    @classmethod
    def named(
        cls, name: str | None = None, widen: bool = False
    ) -> Callable[[Callable[Q, Any]], Composite[Q]]:
        """Decorate a body to make an op of this class, by default under the body's name."""
        make: Callable[..., Any] = cls  # generic in each body, not in one signature
        return lambda body: make(name or body.__name__, body, widen)

    def resolve(self, operands: dict[str, Any], attributes: dict[str, Any]) -> tuple[Attrs, Type]:
        attrs = Attrs(attributes)
        return attrs, _trace(self, _types(operands), attrs).result.type

    def gradient(self, rule: Rule) -> Rule:
        """Decorate `rule(dy, y, **parameters)`, which returns a gradient or None for each operand
        parameter. Write one only where it is steadier or cheaper than the body's."""

        @wraps(rule)
        def by_call(call: Call, dy: Expr) -> Sequence[Expr | None]:
            operands = call.operands([self._widened(arg) for arg in call.args])
            gradients = rule(self._widened(dy), self._widened(call), **operands, **call.attrs)
            flat: list[Expr | None] = []
            for operand, gradient in zip(operands.values(), gradients, strict=True):
                if isinstance(operand, tuple):
                    flat += gradient or [None] * len(operand)
                elif operand is not None:
                    flat.append(gradient)
            return flat

        self.gradient_rule = by_call
        return rule

    def _widened(self, value: Expr) -> Expr:
        if not self.widen or not any(leaf.dtype in HALVES for leaf in flatten(value)):
            return value
        leaves = (x.astype("float32") if x.dtype in HALVES else x for x in flatten(value))
        return unflatten(value.type, leaves)


def _parameter(op: str, declared: inspect.Parameter) -> Parameter:
    if declared.kind in (declared.VAR_POSITIONAL, declared.VAR_KEYWORD, declared.POSITIONAL_ONLY):
        raise InvalidTypeError(f"{op}: every parameter of a composite must have a usable name")
    if declared.annotation in (Var, TensorType) or isinstance(declared.annotation, TensorType):
        return Parameter(declared.name, "tensor")
    if declared.annotation is not declared.empty:
        return parameter(declared.name, declared.annotation)
    if declared.kind is declared.KEYWORD_ONLY or declared.default not in (declared.empty, None):
        return Parameter(declared.name, "attribute")
    return Parameter(declared.name, "optional" if declared.default is None else "tensor")


def _types(operands: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(map_operand(operand, lambda x: x.type) for operand in operands.values())


@lru_cache(maxsize=1024)
def _trace(op: Composite, types: tuple[Any, ...], attrs: Attrs) -> Graph:
    """The body over fresh variables. Layers repeat, so this is worth remembering."""
    params: list[Var] = []

    def fresh(name: str, type_: Type) -> Expr:
        params.append(Var(name, type_))
        return op._widened(params[-1])

    with located(NOWHERE):
        operands = {
            name: map_operand(each, lambda type_, name=name: fresh(name, type_))  # type: ignore[misc]
            for name, each in zip(op.operand_names, types, strict=True)
        }
        result = as_expr(op.body(**operands, **attrs))
        if op.widen and params and (half := params[0].dtype) in HALVES:
            leaves = (y.astype(half) if y.dtype == "float32" else y for y in flatten(result))
            result = unflatten(result.type, leaves)
        # A body may use only an operand's shape, as `zeros_like` does.
        result = with_definitions(result, {k.name: x for x in params for k in counts_in(x.type)})
    return Graph(tuple(params), result)


def body_of(call: Call) -> Expr:
    """A composite's body on the call's arguments, one level deep."""
    assert isinstance(call.op, Composite), call.op
    params, result = _trace(call.op, _types(call.operands()), call.attrs)
    with located(call.origin):
        return rewrite(result, replace=dict(zip(params, call.args, strict=True)), fresh=True)


@young_collections_only()
def expand(root: Expr, keep: Callable[[Call], bool] = lambda call: False) -> Expr:
    """Replace composites by their bodies, all the way down, except the calls to `keep`."""

    def rule(node: Expr) -> Expr | None:
        if not isinstance(node, Call) or not isinstance(node.op, Composite) or keep(node):
            opened = map_bodies(node, lambda body: expand(body, keep))
            return None if opened is node else opened
        params, result = _trace(node.op, _types(node.operands()), node.attrs)
        return rewrite(result, rule, dict(zip(params, node.args, strict=True)), fresh=True)

    return rewrite(root, rule)


@overload
def composite(body_or_name: Callable[P, Any], /) -> Composite[P]: ...
@overload
def composite(
    body_or_name: str | None = None, /, *, widen: bool = False
) -> Callable[[Callable[P, Any]], Composite[P]]: ...
def composite(body_or_name: Any = None, /, *, widen: bool = False) -> Any:
    """Make an op of a function of ops: `@composite`, or `@composite("nn.name")`.

    Parameters annotated `Expr`, `Expr | None` or `Sequence[Expr]` are operands and the others are
    attributes. Without annotations, the attributes are those that are keyword-only or have a
    default other than None. With `widen`, half-precision operands are computed in float32, and
    results come back in the first operand's dtype.
    """
    if callable(body_or_name):
        return Composite.named(None, widen)(body_or_name)
    return Composite.named(body_or_name, widen)
