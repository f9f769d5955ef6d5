"""Gradients that are expanded at once: of a graph, and of a module's function."""

from collections.abc import Sequence

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.ir import Expr, Function, IRModule, TensorType, Tuple, Var, postorder
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.graph import fields, flatten, is_call, unflatten
from gradsmith.ops.composite import expand
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.gradient import grad
from gradsmith.ops.primitives.markers import require
from gradsmith.ops.tensor.ordering import after
from gradsmith.passes.autodiff.adjoints import holds_floats, with_rules_only
from gradsmith.passes.autodiff.expand import expand_gradients
from gradsmith.passes.autodiff.sums import add_up


def gradients(target: Expr, wrt: Sequence[Var]) -> list[Expr]:
    """The gradient of the floating scalar `target` for each of `wrt`, in that variable's type.

    The graph's calls of other functions must be inlined already.
    """
    return list(expand_gradients(_gradient_node(target, wrt)).args)


def _gradient_node(target: Expr, wrt: Sequence[Var]) -> Expr:
    """`grad(target, wrt)`, with zeros for the integer fields of a tuple."""
    if not isinstance(target.type, TensorType) or target.ndim or not is_float(target.dtype):
        raise InvalidTypeError(
            f"only a floating scalar has gradients, but the target is {target.type}",
            hint="reduce it with sum or mean",
        )
    leaves = flatten(Tuple(wrt))
    found = iter(grad(target, [x for x in leaves if is_float(x.dtype)]))
    parts = (next(found) if is_float(x.dtype) else add_up([], x.tensor_type) for x in leaves)
    return unflatten(Tuple(wrt).type, parts)


def _can_fail(root: Expr) -> bool:
    nodes = postorder([expand(root)])
    return any(kind_of(node) is Kind.CHECK or is_call(node, require) for node in nodes)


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
        result = with_rules_only(result)
        found = _gradient_node(self._target(result), self._wanted(params))
        result, found = expand_gradients(Tuple([result, found])).args
        target = self._target(result)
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
        results = fields(result)
        if not 0 <= self._target_index < len(results):
            raise InvalidValueError(
                f"target_index is {self._target_index}, but {self._func_name} returns {result.type}"
            )
        return results[self._target_index]

    def _wanted(self, params: Sequence[Var]) -> list[Var]:
        if self._require_grads is None:
            return [param for param in params if holds_floats(param.type)]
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
            if not holds_floats(param.type):
                raise InvalidTypeError(f"{param} is {param.type}, and only floats have gradients")
            wanted[param] = None
        return list(wanted)
