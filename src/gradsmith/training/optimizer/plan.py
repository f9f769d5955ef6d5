"""An optimizer laid over a list of parameters: its groups, its state and its whole update."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Protocol, TypeAlias

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.ir import Expr, Origin, TensorType, Var, located
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ir.routine import Role, StateVar
from gradsmith.ir.types import same_type
from gradsmith.names import listed, matching, suggestion
from gradsmith.ops import op
from gradsmith.ops.primitives.arithmetic import as_dtype_of

# Hyperparameters as they were given: floats, booleans, and None for a term that is left out.
Values: TypeAlias = dict[str, Any]


class Hyper:
    """Hyperparameters as attributes: scalars of one dtype, booleans and None."""

    def __init__(self, values: Mapping[str, Any], dtype: str) -> None:
        self._values, self._dtype = values, dtype

    def __getattr__(self, name: str) -> Any:
        if name not in self._values:
            raise AttributeError(f"there is no hyperparameter {name}, only {listed(self._values)}")
        value = self._values[name]
        value = as_dtype_of(value, self._dtype) if isinstance(value, Expr) else value
        setattr(self, name, value)
        return value


class UpdateRule(Protocol):
    """What a plan needs of an `Optimizer`, which documents it."""

    name: str
    hyperparameters: Values
    groups: dict[str, Values]
    shared: ClassVar[Mapping[str, float]]
    lazy: ClassVar[bool]

    def update(self, param: Expr, grad: Expr, slots: Sequence[Expr], hyper: Hyper) -> Any: ...
    def update_rows(self, param: Expr, grad: Expr, slots: Sequence[Expr], hyper: Hyper) -> Any: ...
    def prepare(self, hyper: Hyper) -> Mapping[str, Expr]: ...
    def slots_for(self, param: TensorType, values: Values) -> Sequence[str]: ...


_kept = partial(StateVar, role=Role.OPTIMIZER)


class UpdatePlan:
    """`settings` are the hyperparameters that a step takes as values, with their starting values.

    `state` lists the count of steps, each group's scalars, and then the slots, kind by kind. What
    belongs to a group is named `<pattern>/<name>`; the default group has the pattern None.

    The `idle` parameters have no gradient. They join groups, but are not among the `params`
    that `apply` takes. `spared` names the slots that each would have had.
    """

    def __init__(
        self,
        optimizer: UpdateRule,
        params: Sequence[Var],
        aliases: Mapping[str, Sequence[str]] | None = None,
        idle: Collection[Var] = (),
    ) -> None:
        self._optimizer, self.name, self.lazy = optimizer, optimizer.name, optimizer.lazy
        self._given, self._aliases = params, aliases
        patterns = _assign_groups(optimizer, [param.name_hint for param in params], aliases or {})
        self._groups: dict[str | None, Values] = {None: optimizer.hyperparameters}
        self._groups.update(optimizer.groups.items())
        self.settings = {
            _within(pattern, name): value
            for pattern, values in self._groups.items()
            for name, value in values.items()
            if isinstance(value, float)
        }
        self.state = [_kept("step", TensorType((), "int64"))]
        for pattern in self._groups:
            for name, start in optimizer.shared.items():
                self.state.append(
                    _kept(_within(pattern, name), TensorType((), "float64"), start=start)
                )
        self.params: list[Var] = []
        self.spared: dict[str, list[str]] = {}
        self._patterns, kinds = [], []
        for param, pattern in zip(params, patterns, strict=True):
            own = optimizer.slots_for(param.tensor_type, self._values(pattern))
            if param in idle:
                self.spared[param.name_hint] = [f"{kind}/{param}" for kind in own]
            else:
                self.params.append(param)
                self._patterns.append(pattern)
                kinds.append(own)
        self._slots: list[list[int]] = [[0] * len(each) for each in kinds]
        for kind in dict.fromkeys(kind for each in kinds for kind in each):
            for param, own, positions in zip(self.params, kinds, self._slots, strict=True):
                if kind in own:
                    positions[own.index(kind)] = len(self.state)
                    type_ = TensorType(param.shape, compute_dtype(param.dtype))
                    self.state.append(_kept(f"{kind}/{param}", type_, like=param.name_hint))

    def sparing(self, idle: Collection[Var]) -> UpdatePlan:
        """This plan, for a loss that has no gradient for the parameters `idle`."""
        return UpdatePlan(self._optimizer, self._given, self._aliases, idle) if idle else self

    def apply(
        self,
        params: Sequence[Expr],
        gradients: Sequence[Expr],
        state: Sequence[Expr],
        settings: Mapping[str, Expr],
        looked_up: Mapping[str, Expr] = {},
    ) -> tuple[list[Expr], list[Expr]]:
        """The parameters and the state after one step. `looked_up` has, for some tables by name,
        a bool column of the only rows that may change."""
        new_state = [state[0] + 1, *state[1:]]
        scalars = self._prepare(new_state, settings)
        hypers: dict[tuple[str | None, str], Hyper] = {}
        new_params = []
        names = [param.name_hint for param in self.params]
        rows = zip(names, self._patterns, self._slots, params, gradients, strict=True)
        for name, pattern, positions, param, gradient in rows:
            dtype = compute_dtype(param.dtype)
            hyper = hypers.setdefault((pattern, dtype), Hyper(scalars[pattern], dtype))
            with located(Origin(name=name, layer=name.rpartition(".")[0] or name)):
                old = [as_dtype_of(param, dtype), *(state[position] for position in positions)]
                new = self._update(old, as_dtype_of(gradient, dtype), hyper, looked_up.get(name))
                new_params.append(as_dtype_of(new[0], param.dtype))
            for position, value in zip(positions, new[1:], strict=True):
                new_state[position] = value
        return new_params, new_state

    def _values(self, pattern: str | None) -> Values:
        return self._groups[None] | self._groups[pattern]

    def _prepare(self, state: list[Expr], settings: Mapping[str, Expr]) -> dict[str | None, Values]:
        """Each group's scalars. Those that are kept are advanced in `state`."""
        scalars = {}
        positions = iter(range(1, len(state)))
        for pattern, own in self._groups.items():
            values = self._values(pattern)
            for name, value in values.items():
                if isinstance(value, float):
                    setting = settings[_within(pattern if name in own else None, name)]
                    values[name] = setting if name == "lr" else _unflushed(setting)
            if "lr_scale" in values:
                values["lr"] = values["lr"] * values["lr_scale"]
            kept = dict(zip(self._optimizer.shared, positions, strict=False))
            values |= {"step": state[0]} | {name: state[at] for name, at in kept.items()}
            values |= self._optimizer.prepare(Hyper(values, "float64"))
            for name, at in kept.items():
                state[at] = values[name]
            scalars[pattern] = values
        return scalars

    def _update(
        self, old: list[Expr], gradient: Expr, hyper: Hyper, rows: Expr | None
    ) -> list[Expr]:
        update = self._optimizer.update if rows is None else self._optimizer.update_rows
        result = update(old[0], gradient, tuple(old[1:]), hyper)
        match result:
            case (Expr() as param, [*slots]) if len(slots) == len(old) - 1:
                new = [param, *slots]
                if all(isinstance(x, Expr) and same_type(x.type, old[0].type) for x in new):
                    return new if rows is None else list(map(partial(op.where, rows), new, old))
        raise InvalidTypeError(
            f"{self._optimizer.name}.update must return the parameter and a tuple of "
            f"{len(old) - 1} slots, each of type {old[0].type}"
        )


def _unflushed(x: Expr) -> Expr:
    """`x`, raised if it is positive and float32 would flush it to zero, so that it still guards."""
    return op.where(x > 0, op.maximum(x, 2.0**-126), x)


def _within(pattern: str | None, name: str) -> str:
    return name if pattern is None else f"{pattern}/{name}"


def _assign_groups(
    optimizer: UpdateRule, names: Sequence[str], aliases: Mapping[str, Sequence[str]]
) -> list[str | None]:
    candidates = {name: aliases.get(name, ()) for name in names}
    joined: dict[str, str] = {}
    for pattern in optimizer.groups:
        members = [name for name in matching(pattern, candidates) if name not in joined]
        if not members:
            raise InvalidValueError(
                f"the group {pattern!r} matches no trainable parameter"
                + (" that an earlier group has not taken" if joined else ""),
                hint=suggestion(pattern, names),
            )
        joined |= dict.fromkeys(members, pattern)
    return [joined.get(name) for name in names]
