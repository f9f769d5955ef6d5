"""What tracing has to know of torch.optim: its state, its gradients, and its schedulers."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._python_dispatch import _disable_current_modes

from gradsmith.capture.autograd import Autograd
from gradsmith.capture.effects import Effects
from gradsmith.capture.history import CreatedState, TraceHistory
from gradsmith.capture.python.bytecode import Author, author_of
from gradsmith.capture.python.observer import Observer
from gradsmith.capture.python.places import MISSING, Place
from gradsmith.capture.python.snapshot import HeapSnapshot
from gradsmith.capture.stand_ins import Poison
from gradsmith.capture.tensors import Tensors

_STEP = Optimizer.profile_hook_step(lambda: None).__code__  # wraps the step of every subclass
_SCHEDULED = ("_last_lr", "last_epoch", "_step_count")


def is_hyperparameter(place: Place) -> bool:
    """Whether `place` is an entry of `param_groups`, or one in a tuple there such as `betas`."""
    group = place.holder
    if group is not None and isinstance(group.value, tuple):
        group = group.holder
    groups = group and isinstance(group.value, dict) and group.holder
    return bool(groups and groups.key == "param_groups")


class Optimizers:
    def __init__(
        self,
        tensors: Tensors,
        autograd: Autograd,
        snapshot: HeapSnapshot,
        effects: Effects,
        history: TraceHistory,
    ) -> None:
        self.owners: dict[int, torch.Tensor] = {}  # the parameter of each tensor of state
        self._tensors, self._autograd, self._snapshot = tensors, autograd, snapshot
        self._effects, self._history = effects, history
        self._replaced: list[tuple[dict[str, Any], str, Any, Any]] = []

    def watch(self, observer: Observer) -> None:
        observer.on_call[_STEP] = self._before_step
        for owner in (Optimizer, torch.nn.Module):
            observer.on_call[inspect.unwrap(owner.zero_grad).__code__] = self._before_zero_grad

    def choose(self, place: Place) -> None:
        if place.value is True and is_hyperparameter(place) and place.entry == "fused":
            place.stand_in = False  # the fused ops are opaque, and compute what the plain ones do

    def defer_if_scheduler(self, place: Place) -> None:
        if isinstance(place.value, LRScheduler):
            self._replace(vars(place.value), "step", self._deferred_step(place))

    def restore(self) -> None:
        for table, name, old, new in reversed(self._replaced):
            if table.get(name) is new:
                table.pop(name) if old is MISSING else table.update({name: old})

    def _replace(self, table: dict[str, Any], name: str, value: Any) -> None:
        self._replaced.append((table, name, table.get(name, MISSING), value))
        table[name] = value

    def _deferred_step(self, place: Place) -> Callable[..., None]:
        """A scheduler is plain Python, so it runs after the native call."""

        def too_early() -> NoReturn:
            self._tensors.recording.refuse(
                f"it reads what {place.path}.step() has set, which runs after the compiled step",
                "read it before that, or call the scheduler outside the step",
            )

        def step(*args: Any, **kwargs: Any) -> None:
            self._effects.method(place, "step")(*args, **kwargs)
            self._snapshot.load(["optimizer", "param_groups"], Author.TORCH)
            for name in _SCHEDULED:
                self._replace(vars(place.value), name, Poison(too_early))
            for group in place.value.optimizer.param_groups:
                for name in {"lr", "momentum", "betas"}.intersection(group):
                    self._replace(group, name, Poison(too_early))

        return step

    def _before_zero_grad(self, frame: FrameType) -> None:
        owner = frame.f_locals["self"]
        self._snapshot.load(["param_groups", "_parameters", "_modules"], Author.TORCH)
        if frame.f_locals["set_to_none"]:
            params = _params(owner) if isinstance(owner, Optimizer) else owner.parameters()
            self._autograd.clear(params)

    def _before_step(self, frame: FrameType) -> None:
        optimizer = frame.f_locals["args"][0]
        self._snapshot.load(["param_groups", "state"], Author.TORCH)
        if isinstance(optimizer, torch.optim.LBFGS):
            self._tensors.recording.refuse(
                "LBFGS searches in a loop of no fixed length", "put gs.jit on its closure instead"
            )
        if isinstance(optimizer, torch.optim.SparseAdam):
            self._require_new_gradients(optimizer)
        if author_of(getattr(type(optimizer), "_init_group", self).__module__) is Author.TORCH:
            self._create_state(optimizer)
        self._autograd.consume(_params(optimizer))
        for param, state in optimizer.state.items():
            self.owners.update(
                {id(each): param for each in state.values() if torch.is_tensor(each)}
            )

    def _require_new_gradients(self, optimizer: Optimizer) -> None:
        """A `.grad` that is kept between calls is dense, and no longer tells which rows it has."""
        for gradient in map(self._autograd.get_grad, _params(optimizer)):
            if gradient is not None and self._tensors.of(gradient).port is not None:
                self._tensors.recording.refuse(
                    "SparseAdam takes a gradient that was there before this call",
                    "call zero_grad() with set_to_none=True before backward(), in the step",
                )

    def _create_state(self, optimizer: Any) -> None:
        """Have PyTorch make the state now, so that the first step is traced like every other."""
        snapshot = self._snapshot
        states = snapshot.place_of(optimizer.state)
        if states is None or not hasattr(optimizer, "_init_group"):
            return
        if not snapshot.attributes.isdisjoint(("state", "state_dict")):
            return  # the program may have seen that there is none, so its first step is different
        for group in filter(None, map(snapshot.place_of, optimizer.param_groups)):
            for param in group.value["params"]:
                if (
                    param in optimizer.state
                    or param in states.entries
                    or not snapshot.place_of(param)
                ):
                    continue
                if self._autograd.get_grad(param) is None:
                    continue
                with torch._C.DisableTorchFunction(), _disable_current_modes():
                    state = initial_state(optimizer, group.entries, param)
                if state:
                    optimizer.state[param] = state
                    self._history.created.append(CreatedState(optimizer, group.value, param))
                    snapshot.adopt(states, param)


def initial_state(optimizer: Any, group: dict[str, Any], param: torch.Tensor) -> dict[str, Any]:
    """The state that the first step would make for `param`. The optimizer is left as it was."""
    outputs: list[list[Any]] = [[] for _ in inspect.signature(optimizer._init_group).parameters]
    states, grad = optimizer.state, param.grad
    optimizer.state, param.grad = defaultdict(dict), param.new_zeros(()).expand_as(param)
    try:
        optimizer._init_group(group | {"params": [param]}, *outputs[1:])
        return dict(optimizer.state[param])
    finally:
        optimizer.state, param.grad = states, grad


def _params(optimizer: Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]
