"""What an optimizer is: hyperparameters, and a rule that updates one parameter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.ir import Array, Expr, Function, TensorType, Tuple, TupleType, Var, const
from gradsmith.ir.dtypes import is_float, numpy_dtype
from gradsmith.names import suggestion
from gradsmith.runtime.arrays import Result
from gradsmith.training.optimizer.plan import Hyper, UpdatePlan, Values
from gradsmith.training.schedule import Schedule
from gradsmith.training.settings import as_hyperparameter

Groups: TypeAlias = Mapping[str, Mapping[str, Any]]
Update: TypeAlias = tuple[Expr, Sequence[Expr]]


class Optimizer:
    """The base of optimizers. A subclass names its `slots` and writes `update` with ops.

        class SignMomentum(gs.optimizer.Optimizer):
            slots = ("v",)

            def update(self, param, grad, slots, hyper):
                v = hyper.momentum * slots[0] + grad
                return param - hyper.lr * gs.op.sign(v), (v,)

        SignMomentum(lr=0.01, momentum=0.9)

    `lr` is a number or a schedule. Other numbers can also change between steps without compiling;
    booleans and None are fixed. `groups` maps a name or a pattern to the hyperparameters that
    differ for its parameters, `lr_scale` among them. A parameter joins the first group it matches.
    """

    # The arrays kept for each parameter. They have its shape and start as zeros.
    slots: ClassVar[tuple[str, ...]] = ()
    # The scalars kept for each group, with their starting values. `prepare` advances them.
    shared: ClassVar[Mapping[str, float]] = {}
    # The hyperparameters that `update` sees as None when they are given as 0.
    optional: ClassVar[tuple[str, ...]] = ("weight_decay",)
    # Whether a table's rows that a step has not looked up keep their values and their slots.
    lazy: ClassVar[bool] = False

    state: tuple[Array, ...] | None = None
    _initialized: tuple[Sequence[Var], UpdatePlan] | None = None

    def __init__(
        self, lr: float | Schedule, *, groups: Groups | None = None, **hyperparameters: Any
    ) -> None:
        self.name = type(self).__name__
        self.schedule = lr if callable(lr) else None
        self.hyperparameters = self._checked(
            {"lr": lr(0) if callable(lr) else lr, **hyperparameters}
        )
        if not isinstance(groups, Mapping | None):
            raise InvalidTypeError(
                f"groups maps patterns to hyperparameters, and cannot be {groups!r:.80}",
                hint='for example {"*.bias": {"weight_decay": 0}}',
            )
        self.groups = {key: self._group(key, given) for key, given in (groups or {}).items()}

    def update(self, param: Expr, grad: Expr, slots: Sequence[Expr], hyper: Hyper) -> Update:
        """The new value of `param`, and of each of its slots.

        `hyper` has, as attributes in the dtype of `param`, the hyperparameters, `step` (which is 1
        in the first update) and what `prepare` returned.
        """
        raise InvalidTypeError(f"{self.name} must define update(param, grad, slots, hyper)")

    def update_rows(self, param: Expr, grad: Expr, slots: Sequence[Expr], hyper: Hyper) -> Update:
        """`update`, for the rows of a table that a `lazy` optimizer does change."""
        return self.update(param, grad, slots, hyper)

    def prepare(self, hyper: Hyper) -> Mapping[str, Expr]:
        """Scalars for `update`, computed once a step in float64. Those in `shared` are kept."""
        return {}

    def slots_for(self, param: TensorType, values: Values) -> Sequence[str]:
        """The slots of a parameter with these hyperparameters, where not all have the same."""
        return self.slots

    def init(self, params: Var | Sequence[Var]) -> Self:
        """Choose the parameters of `get_function`, and set `state` to its starting value."""
        chosen: list[Any] = list(params) if isinstance(params, list | tuple) else [params]
        for param in chosen:
            if not isinstance(param, Var) or not isinstance(param.type, TensorType):
                raise InvalidValueError(f"{self.name} updates tensor variables, not {param!r:.80}")
            if not is_float(param.dtype) or not isinstance(param.type.size, int):
                raise InvalidValueError(
                    f"{self.name} updates floating tensors of fixed shape, but {param} is "
                    f"{param.type}"
                )
            if param.dtype != chosen[0].dtype:
                raise InvalidValueError(
                    f"parameters must share a dtype, but {chosen[0]} is {chosen[0].dtype} and "
                    f"{param} is {param.dtype}"
                )
        if len(set(chosen)) < len(chosen):
            twice = next(param for param in chosen if chosen.count(param) > 1)
            raise InvalidValueError(f"the parameter {twice} is listed twice")
        return self._adopt(chosen, UpdatePlan(self, chosen))

    def _adopt(self, params: Sequence[Var], plan: UpdatePlan) -> Self:
        """`init`, for parameters that have been checked and planned for."""
        self._initialized = params, plan
        self.state = tuple(_filled(each.type, each.start) for each in plan.state)
        return self

    def get_function(self) -> Function:
        """The pure function `(params, gradients, states) -> (params, states)`, over tuples."""
        if self._initialized is None:
            raise InvalidValueError(f"{self.name} has no parameters yet", hint="call init(params)")
        if self.schedule is not None:
            raise InvalidValueError(
                "a schedule is Python code, which a function or a module cannot hold",
                hint="give the optimizer a number and then set trainer.lr = schedule, or use "
                "Trainer.create",
            )
        variables, plan = self._initialized
        types = TupleType(param.type for param in variables)
        params, gradients = Var("params", types), Var("gradients", types)
        states = Var("optim_states", TupleType(each.type for each in plan.state))
        settings = {name: const(value, "float64") for name, value in plan.settings.items()}
        values, grads = (dict(zip(variables, x, strict=True)) for x in (params, gradients))
        old, own_grads = ([each[param] for param in plan.params] for each in (values, grads))
        new_params, new_states = plan.apply(old, own_grads, list(states), settings)
        values |= zip(plan.params, new_params, strict=True)
        result = Tuple([Tuple(values.values()), Tuple(new_states)])
        return Function([params, gradients, states], result, name=self.name)

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value}" for name, value in self.hyperparameters.items())
        return f"{self.name}({values})"

    def _checked(self, given: Mapping[str, Any]) -> Values:
        values = dict(given)
        if "betas" in values:
            betas = values.pop("betas")
            if np.shape(betas) != (2,):
                raise InvalidValueError(f"betas must be a pair of numbers, not {betas!r:.80}")
            values["beta1"], values["beta2"] = betas
        for name, value in values.items():
            if name == "lr" or not isinstance(value, bool | None):
                number = as_hyperparameter(name, value)
                values[name] = None if number == 0 and name in self.optional else number
        return values

    def _group(self, pattern: str, given: Mapping[str, Any]) -> Values:
        if not isinstance(given, Mapping):
            raise InvalidTypeError(f"the group {pattern!r} needs a dict, not {given!r:.80}")
        values = self._checked(given)
        known = [*self.hyperparameters, "lr_scale"]
        for name in values:
            if name not in known:
                raise InvalidValueError(
                    f"the group {pattern!r} sets {name}, which {self.name} does not have",
                    hint=suggestion(name, known),
                )
        if "lr" in values:
            # As a ratio, a group's rate follows `trainer.lr` and schedules.
            if self.schedule or not self.hyperparameters["lr"] or "lr_scale" in values:
                raise InvalidValueError(
                    f"the lr of the group {pattern!r} needs a fixed, nonzero lr to be relative to",
                    hint="give the group only an lr_scale",
                )
            values["lr_scale"] = values.pop("lr") / self.hyperparameters["lr"]
        return values


def _filled(type_: TensorType, value: float) -> Array:
    # Unlike `full`, `zeros` takes no memory until it is written.
    array = np.zeros([int(size) for size in type_.shape], numpy_dtype(type_.dtype))
    if value:
        array[...] = value
    return array.view(Result)
