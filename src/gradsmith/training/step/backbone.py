"""Reading a module's `backbone`: its inputs, its weights, and which of those train."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gradsmith.errors import InvalidTypeError, InvalidValueError, ShapeError
from gradsmith.ir import Expr, IRModule, TensorType, Tuple, Var, rewrite
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.graph import fields
from gradsmith.ir.types import same_type
from gradsmith.names import listed, matching, suggestion
from gradsmith.ops.branches import without_conditions
from gradsmith.ops.strided import StridedView
from gradsmith.training.quantize.weights import SCALES, quantized_in
from gradsmith.training.settings import as_count
from gradsmith.training.step.ties import read_views, tie


@dataclass(frozen=True)
class Backbone:
    """A backbone's graph in parts. It holds none of the module's arrays."""

    inputs: tuple[Var, ...]
    params: tuple[Var, ...]
    states: tuple[Var, ...]
    predictions: tuple[Expr, ...]
    new_states: tuple[Expr, ...]
    trainable: tuple[Var, ...]
    aliases: Mapping[str, tuple[str, ...]]  # the other names of each weight
    views: tuple[StridedView, ...]  # they are read out of `params`, and are not among them
    copies: Mapping[str, str]  # each weight's `copy_of`
    masks: frozenset[str]
    predict_updates_states: bool
    conditions: tuple[Expr, ...]  # which whatever is made of the predictions must be `provided`

    def views_of(self, name: str) -> tuple[StridedView, ...]:
        return tuple(view for view in self.views if view.base == name)

    @property
    def other_names(self) -> dict[str, tuple[str, ...]]:
        """The names by which a pattern can also choose each weight: its aliases and its views."""
        names = dict(self.aliases)
        for view in self.views:
            names[view.base] += (view.name,)
        return names


def read_backbone(module: IRModule, trainable: str | Iterable[str] | None = None) -> Backbone:
    if not isinstance(module, IRModule):
        raise InvalidTypeError(
            f"a backbone is an IRModule, not a {type(module).__name__}",
            hint="import a model with gs.from_torch or gs.from_onnx, or write an @I.ir_module",
        )
    variables, result = module.graph("backbone")
    param_num, state_num = _count(module, "param_num"), _count(module, "state_num")
    results = fields(result)
    input_num, prediction_num = len(variables) - param_num - state_num, len(results) - state_num
    if input_num < 0 or prediction_num < 1:
        raise InvalidValueError(
            f"backbone has {len(variables)} arguments and {len(results)} results, too few for "
            f"param_num={param_num} and state_num={state_num}",
            hint="it takes inputs, parameters and states, and returns predictions and new states",
        )
    for value in (*variables, *results):
        if not isinstance(value.type, TensorType):
            raise InvalidTypeError(f"a backbone takes and returns tensors, not {value.type}")
    weights = variables[input_num:]
    params, states = weights[:param_num], weights[param_num:]
    for state, new in zip(states, results[prediction_num:], strict=True):
        if not same_type(state.type, new.type):
            raise ShapeError(f"the state {state} is {state.type}, but its new value is {new.type}")
    aliases = _aliases(module, weights)
    by_name = {var.name_hint: var for var in params}
    views = read_views(module, by_name)
    scales = {name + SCALES for name in quantized_in(results)} if trainable is not None else ()
    able = [var for var in params if var.name_hint not in scales]
    images, chosen = tie(views, by_name, set(_choose_trainable(module, able, aliases, trainable)))
    if views:
        results = list(rewrite(Tuple(results), replace=images).args)
    for view in views:
        del by_name[view.name]
    # Each name of a view is a view of its own, so that it is loaded and exported.
    views += [
        view._replace(name=alias, place=None) for view in views for alias in aliases.pop(view.name)
    ]
    predictions, conditions = without_conditions(results[:prediction_num])
    return Backbone(
        variables[:input_num],
        tuple(by_name.values()),
        states,
        predictions,
        tuple(results[prediction_num:]),
        tuple(var for var in params if var in chosen),
        aliases,
        tuple(views),
        {name: weight.copy_of for name, weight in module.weights.items() if weight.copy_of},
        frozenset(name for name, weight in module.weights.items() if weight.is_mask),
        bool(module.attrs.get("predict_updates_states", True)),
        conditions,
    )


def _count(module: IRModule, key: str) -> int:
    if key not in module.attrs:
        raise InvalidValueError(
            f"the module lacks the attribute {key}",
            hint='declare I.module_attrs({"param_num": ..., "state_num": ...})',
        )
    return as_count(key, module.attrs[key], least=0)


def _aliases(module: IRModule, weights: Iterable[Var]) -> dict[str, tuple[str, ...]]:
    """The other names of each weight, having checked that names and shapes can be relied on."""
    aliases, uses = {}, Counter[str]()
    for var in weights:
        if not all(isinstance(size, int) for size in var.shape):
            raise ShapeError(
                f"the weight {var} needs a fixed shape, but is {var.type}",
                hint="inputs come first, then param_num parameters, then state_num states",
            )
        weight = module.weights.get(var.name_hint)
        aliases[var.name_hint] = tuple(weight.aliases) if weight else ()
        uses.update([var.name_hint, *aliases[var.name_hint]])
    if repeated := [name for name, count in uses.items() if count > 1]:
        raise InvalidValueError(f"each weight needs a name of its own: {listed(repeated)}")
    if strays := [name for name in module.weights if name not in aliases]:
        raise InvalidValueError(
            f"the module has weights that backbone does not take: {listed(strays)}",
            hint=suggestion(strays[0], aliases),
        )
    return aliases


def _choose_trainable(
    module: IRModule, params: Iterable[Var], aliases: Mapping[str, tuple[str, ...]], patterns: Any
) -> tuple[Var, ...]:
    floating = {var.name_hint: var for var in params if is_float(var.dtype)}
    frozen = {name for name, weight in module.weights.items() if weight.role == "frozen"}
    frozen.update(module.attrs.get("frozen", ()))  # those that have no array to carry their role
    chosen = floating.keys() - frozen if patterns is None else set()
    candidates = {name: aliases[name] for name in floating}
    if patterns is not None:
        several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
        for pattern in patterns if several else [patterns]:
            found = set(matching(pattern, candidates))
            if not found:
                raise InvalidValueError(
                    f"trainable={pattern!r} matches no floating parameter",
                    hint=suggestion(pattern, floating),
                )
            # Constant buffers are frozen weights too, so a broad pattern must not thaw them.
            chosen |= (found - frozen) or found
    return tuple(var for name, var in floating.items() if name in chosen)
