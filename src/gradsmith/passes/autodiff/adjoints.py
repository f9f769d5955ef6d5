"""One backward pass, in reverse mode (Griewank and Walther, Evaluating Derivatives)."""

from collections.abc import Container, Iterable, Sequence
from itertools import compress
from typing import Any, TypeAlias

from gradsmith.errors import InvalidTypeError, InvalidValueError, ShapeError, UnsupportedError
from gradsmith.ir import Call, Expr, TensorType, Tuple, Type, Var, located, postorder
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.graph import flatten, holder, is_call, pinned
from gradsmith.ir.origin import current_origin
from gradsmith.ir.types import tensor_types
from gradsmith.ops.composite import Composite, body_of, expand
from gradsmith.ops.control import scan, scan_gradient
from gradsmith.ops.definition import op_of
from gradsmith.ops.gradient import grad
from gradsmith.ops.primitives.markers import stop_gradient
from gradsmith.ops.primitives.reductions import sum_to
from gradsmith.passes.autodiff.checkpoints import recomputed_copies
from gradsmith.passes.autodiff.sums import add_up

Path: TypeAlias = tuple[int, ...]  # the fields that lead to a tensor inside a tuple


def backpropagate(
    order: Sequence[Expr], outputs: Sequence[Expr], wrt: Sequence[Expr], seeds: Sequence[Expr]
) -> list[Expr]:
    """The value of a `grad` node. `order` is a postorder of `outputs`."""
    wanted = influenced(order, [holder(value)[0] for value in wrt])
    adjoints, copies = _Adjoints(wanted), recomputed_copies(order)
    for output, seed in zip(outputs, seeds, strict=True):
        adjoints.add(output, seed)
    labelled = current_origin().backward
    for node in reversed(order):
        if node in adjoints.parts and not wanted.isdisjoint(node.args):
            with located(node.origin._replace(backward=True) if labelled else node.origin):
                adjoints.pull_back(node, copies.get(node, node))
    return [adjoints.total(value) for value in wrt]


def reachable(output: Expr, wrt: Sequence[Expr]) -> set[Expr]:
    """The nodes that `backpropagate` would give a gradient, found without building them all."""
    order = postorder([output])
    wanted, found = influenced(order, wrt), {holder(output)[0]}
    passing: dict[object, list[bool]] = {}  # layers repeat, so few rules need to be asked
    for node in reversed(order):
        if node in found and node in wanted and isinstance(node, Call):
            types = tuple(arg.type for arg in node.args)
            key = (node.op, node.arity, node.attrs, types) if op_of(node).builtin else node
            if key not in passing:
                with located(node.origin):
                    parts = _apply_rule(node, Var("gradient", node.type))
                passing[key] = [part is not None for part in parts]
            for arg in compress(node.args, passing[key]):
                found.update(holder(leaf)[0] for leaf in flatten(arg) if is_float(leaf.dtype))
    return found


def with_rules_only(root: Expr, spared: Container[object] = ()) -> Expr:
    """Expand the composites that take their gradient from their body, but for the `spared` ops."""
    return expand(root, keep=lambda call: call.op in spared or bool(op_of(call).gradient_rule))


def holds_floats(type_: Type) -> bool:
    return any(is_float(tensor.dtype) for tensor in tensor_types(type_))


def influenced(order: Sequence[Expr], sources: Iterable[Expr]) -> set[Expr]:
    """The nodes that a gradient can pass through on its way to `sources`."""
    found = set(sources)
    for node in order:
        stops = is_call(node, stop_gradient)
        if not stops and not found.isdisjoint(node.args) and holds_floats(node.type):
            found.add(node)
    return found


def _apply_rule(call: Call, gradient: Expr) -> Sequence[Any]:
    name, rule = call.op.name, op_of(call).gradient_rule
    if rule is None:
        raise UnsupportedError(
            f"{name} has no gradient",
            hint="give it one with register_gradient, or cut the path with stop_gradient",
        )
    found: Any = rule(call, gradient)
    if isinstance(found, Expr) and isinstance(found.type, TensorType):
        found = [found]
    if not isinstance(found, Sequence) or len(found) != len(call.args):
        given = f"{len(found)} values" if isinstance(found, Sequence) else repr(found)
        raise InvalidValueError(
            f"the gradient rule of {name} must return a gradient or None for each of its "
            f"{len(call.args)} arguments, but returned {given}"
        )
    return found


def _through_body(call: Call, gradient: Expr, wanted: Sequence[bool]) -> Sequence[Any]:
    """The gradients of a composite that an earlier backward pass made, as a `grad` node.

    It is opened only now, because it may have a kernel of its own.
    """
    args = [pinned(arg) for arg in call.args]
    body = body_of(Call(call.op, tuple(args), call.arity, call.attrs, call.type))
    floats = [is_float(leaf.dtype) for leaf in flatten(body)]
    outputs, seeds = (list(compress(flatten(each), floats)) for each in (body, gradient))
    found = iter(grad(outputs, list(compress(args, wanted)), seeds))
    return [next(found) if is_wanted else None for is_wanted in wanted]


class _Adjoints:
    """The gradients that have reached each value so far. Tuples and their fields only route."""

    def __init__(self, wanted: set[Expr]) -> None:
        self.wanted = wanted
        self.parts: dict[Expr, dict[Path, list[Expr]]] = {}

    def add(self, value: Expr, gradient: Expr) -> None:
        """Record a gradient of the tensor `value`, summed over any axes that were broadcast."""
        shape = value.shape
        value, path = holder(value)
        if value in self.wanted:
            part = gradient if gradient.shape == shape else sum_to(gradient, shape)
            self.parts.setdefault(value, {}).setdefault(path, []).append(part)

    def total(self, value: Expr) -> Expr:
        """The whole gradient of `value`, with zeros for the fields that none has reached."""
        source, start = holder(value)
        parts = self.parts.get(source, {})

        def collect(type_: Type, path: Path) -> Expr:
            if isinstance(type_, TensorType):
                return add_up(parts.get(path, ()), type_)
            return Tuple(collect(each, (*path, i)) for i, each in enumerate(type_.fields))

        return collect(value.type, start)

    def pull_back(self, node: Expr, stand_in: Expr) -> None:
        """Pass the gradient of `node` to its arguments. The rule reads values from `stand_in`."""
        if not isinstance(stand_in, Call):
            raise InvalidValueError(f"cannot differentiate {node!r} without its module")
        name, total = stand_in.op.name, self.total(node)
        if isinstance(stand_in.op, Composite) and stand_in.op.gradient_rule is None:
            found = _through_body(stand_in, total, [arg in self.wanted for arg in node.args])
        elif stand_in.op is scan:
            wanted = [arg in self.wanted for arg in node.args]
            found = scan_gradient(stand_in, total, wanted)
        else:
            found = _apply_rule(stand_in, total)
        for position, (arg, gradient) in enumerate(zip(node.args, found, strict=True)):
            if gradient is not None and arg in self.wanted:
                self._add_from_rule(arg, gradient, name, position)

    def _add_from_rule(self, arg: Expr, gradient: Any, name: str, position: int) -> None:
        def fault() -> str:
            given = gradient.type if isinstance(gradient, Expr) else repr(gradient)
            return f"the gradient rule of {name} gave {given} for argument {position}, {arg.type}"

        if not isinstance(gradient, Expr) or len(flatten(gradient)) != len(flatten(arg)):
            raise InvalidTypeError(fault())
        for value, part in zip(flatten(arg), flatten(gradient), strict=True):
            if not is_float(value.dtype):
                continue
            if not is_float(part.dtype):
                raise InvalidTypeError(fault())
            try:
                self.add(value, part)
            except ShapeError:
                raise ShapeError(fault()) from None
