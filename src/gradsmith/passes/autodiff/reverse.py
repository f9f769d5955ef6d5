"""Reverse-mode differentiation, of graphs and of a module's functions."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, TypeAlias

from gradsmith.errors import InvalidTypeError, InvalidValueError, ShapeError, UnsupportedError
from gradsmith.ir import (
    Call,
    Expr,
    Function,
    IRModule,
    TensorType,
    Tuple,
    TupleType,
    Type,
    Var,
    const,
    located,
    postorder,
)
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.garbage import young_collections_only
from gradsmith.ir.graph import field, flatten, holder, unflatten
from gradsmith.ir.types import tensor_types
from gradsmith.ops.composite import expand
from gradsmith.ops.definition import Kind, kind_of, op_of
from gradsmith.ops.primitives.markers import require, stop_gradient
from gradsmith.ops.primitives.reductions import sum_to
from gradsmith.ops.tensor.ordering import after
from gradsmith.passes.autodiff.checkpoints import recomputed_copies
from gradsmith.passes.autodiff.sums import add_up

Path: TypeAlias = tuple[int, ...]  # the fields that lead to a tensor inside a tuple


def gradients(target: Expr, wrt: Sequence[Var]) -> list[Expr]:
    """The gradient of the floating scalar `target` for each of `wrt`, in that variable's type.

    The graph's calls of other functions must be inlined already.
    """
    adjoints = _backpropagate(target, wrt)
    return [adjoints.total(var) for var in wrt]


def reaching_gradients(target: Expr, wrt: Sequence[Var]) -> dict[Var, Expr]:
    """`gradients`, but only for the variables that a differentiable path leads to."""
    adjoints = _backpropagate(target, wrt)
    return {var: adjoints.total(var) for var in wrt if var in adjoints.parts}


@young_collections_only()
def _backpropagate(target: Expr, wrt: Sequence[Var]) -> "_Adjoints":
    if not isinstance(target.type, TensorType) or target.ndim or not is_float(target.dtype):
        raise InvalidTypeError(
            f"only a floating scalar has gradients, but the target is {target.type}",
            hint="reduce it with sum or mean",
        )
    target = _with_rules_only(target)
    order = postorder([target])
    adjoints, copies = _Adjoints(influenced(order, wrt)), recomputed_copies(order)
    adjoints.add(target, const(1, target.dtype))
    for node in reversed(order):
        if node in adjoints.parts and not isinstance(node, Var):
            with located(node.origin):
                adjoints.pull_back(node, copies.get(node, node))
    return adjoints


def backpropagate(
    order: Sequence[Expr], outputs: Sequence[Expr], wrt: Sequence[Expr], seeds: Sequence[Expr]
) -> list[Expr]:
    """The value of a `grad` node. `order` is a postorder of `outputs`, whose ops all have rules."""
    wanted = influenced(order, [holder(value)[0] for value in wrt])
    adjoints, copies = _Adjoints(wanted), recomputed_copies(order)
    for output, seed in zip(outputs, seeds, strict=True):
        adjoints.add(output, seed)
    for node in reversed(order):
        if node in adjoints.parts and not wanted.isdisjoint(node.args):
            with located(node.origin):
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


def _with_rules_only(root: Expr) -> Expr:
    """Expand the composites that take their gradient from their body."""
    return expand(root, keep=lambda call: op_of(call).gradient_rule is not None)


def _holds_floats(type_: Type) -> bool:
    return any(is_float(tensor.dtype) for tensor in tensor_types(type_))


def influenced(order: Sequence[Expr], sources: Iterable[Expr]) -> set[Expr]:
    """The nodes that a gradient can pass through on its way to `sources`."""
    found = set(sources)
    for node in order:
        stops = isinstance(node, Call) and node.op is stop_gradient
        if not stops and not found.isdisjoint(node.args) and _holds_floats(node.type):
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
        name, found = stand_in.op.name, _apply_rule(stand_in, self.total(node))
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


def _can_fail(root: Expr) -> bool:
    return any(
        kind_of(node) is Kind.CHECK or (isinstance(node, Call) and node.op is require)
        for node in postorder([expand(root)])
    )


class Gradient:
    """The pass that adds `<func_name>_adjoint`, which returns `(result, (gradients...))`.

    `require_grads` is a parameter, a parameter's name or a list of them, and by default every
    floating parameter. The target is the result, or its field `target_index`: a floating scalar.
    """

    def __init__(
        self,
        func_name: str,
        require_grads: Var | str | Sequence[Var | str] | None = None,
        target_index: int = 0,
    ) -> None:
        if isinstance(require_grads, Var | str):
            require_grads = [require_grads]
        if require_grads is not None and not isinstance(require_grads, Sequence):
            raise InvalidTypeError(f"require_grads lists parameters; it is not {require_grads!r}")
        if not isinstance(target_index, int):
            raise InvalidTypeError(f"target_index is an integer, not {target_index!r}")
        self._func_name, self._target_index = func_name, target_index
        self._require_grads = None if require_grads is None else tuple(require_grads)

    def __call__(self, mod: IRModule) -> IRModule:
        if not isinstance(mod, IRModule):
            raise InvalidTypeError(
                f"Gradient takes a module, not {mod!r:.80}", hint="see IRModule.from_expr"
            )
        name = f"{self._func_name}_adjoint"
        if name in mod:
            raise InvalidValueError(f"the module already has a function {name!r}")
        params, result = mod.graph(self._func_name)
        result = _with_rules_only(result)
        target = self._target(result)
        found = Tuple(gradients(target, self._wanted(params)))
        if _can_fail(target):  # a caller that drops the result must still hear of a bad index
            found = Tuple(
                unflatten(each.type, (after(leaf, target) for leaf in flatten(each)))
                for each in found.args
            )
        attrs = dict(mod[self._func_name].attrs)
        if "global_symbol" in attrs:
            attrs["global_symbol"] = name
        return mod.with_functions({name: Function(params, (result, found), attrs=attrs, name=name)})

    def _target(self, result: Expr) -> Expr:
        count = len(result.type.fields) if isinstance(result.type, TupleType) else 1
        if not 0 <= self._target_index < count:
            raise InvalidValueError(
                f"target_index is {self._target_index}, but {self._func_name} returns {result.type}"
            )
        return field(result, self._target_index) if isinstance(result.type, TupleType) else result

    def _wanted(self, params: Sequence[Var]) -> list[Var]:
        if self._require_grads is None:
            return [param for param in params if _holds_floats(param.type)]
        known: dict[Var | str, list[Var]] = {param: [param] for param in params}
        for param in params:
            known.setdefault(param.name_hint, []).append(param)
        wanted: dict[Var, None] = {}
        for entry in self._require_grads:
            matches = known.get(entry, []) if isinstance(entry, Var | str) else []
            if len(matches) != 1:
                listed = ", ".join(param.name_hint for param in params)
                problem = "names several of" if matches else "is not one of"
                raise InvalidValueError(
                    f"{entry!r} {problem} the parameters of {self._func_name} ({listed})"
                )
            (param,) = matches
            if param in wanted:
                raise InvalidValueError(f"require_grads lists {param} twice")
            if not _holds_floats(param.type):
                raise InvalidTypeError(f"{param} is {param.type}, and only floats have gradients")
            wanted[param] = None
        return list(wanted)
