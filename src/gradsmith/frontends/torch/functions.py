"""The Python side of `autograd.Function` and of gradient hooks, which PyTorch has in C++."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from threading import get_ident
from typing import Any, NoReturn, TypeAlias
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, _SingleLevelFunction, once_differentiable
from torch.distributions.dirichlet import _Dirichlet
from torch.distributions.gamma import Gamma
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import BackwardHook

# From the gradient of each result to that of each input.
Backward: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor | None]]
Hooks: TypeAlias = Mapping[int, Callable[[Tensor], Any]]

_ONCE_DIFFERENTIABLE = once_differentiable(lambda ctx: None).__code__
_GAMMA_RSAMPLE = Gamma.rsample
USE_FULL_HOOK = "use register_full_backward_hook, or a tensor's register_hook"


class MissingBackwardError(NotImplementedError):
    """A Function has only a forward."""


class FunctionTracer(ABC):
    """Runs the forward of each Function at once, and hands its backward to `join`."""

    @abstractmethod
    def tracks(self, x: Tensor) -> bool:
        """Whether `x` may need a gradient."""

    @abstractmethod
    def join(
        self, name: str, values: Sequence[Tensor], inputs: Sequence[Tensor], rule: Backward | None
    ) -> Sequence[Tensor]:
        """Copies of `values` whose gradients go to `inputs` by `rule`. None is an error then."""

    @abstractmethod
    def refuse(self, reason: str, hint: str) -> NoReturn: ...

    @contextmanager
    def installed(self) -> Iterator[None]:
        thread, through = get_ident(), BackwardHook._apply_on_tensors

        def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
            is_own = get_ident() == thread and not torch._C._are_functorch_transforms_active()
            if is_own and self._tracked([*args, *kwargs.values()]):
                return self.apply(kind, *args, **kwargs)
            return super(_SingleLevelFunction, kind).apply(*args, **kwargs)  # type: ignore[misc]

        def hooked(owner: Any, connect: Any, args: Any) -> Any:
            if get_ident() != thread:
                return through(owner, connect, args)  # type: ignore[no-untyped-call]
            return self._through_module_hooks(connect, args)

        # Function.apply ends here, even if the user took it from the class long ago.
        with (
            patch.object(_SingleLevelFunction, "apply", classmethod(apply), create=True),
            patch.object(BackwardHook, "_apply_on_tensors", hooked),
            patch.object(Gamma, "rsample", _gamma_rsample),
        ):
            yield

    def _tracked(self, args: Sequence[Any]) -> list[int]:
        if not torch.is_grad_enabled():
            return []
        return [n for n, x in enumerate(args) if isinstance(x, Tensor) and self.tracks(x)]

    def apply(self, kind: Any, *args: Any, **kwargs: Any) -> Any:
        """`kind.apply(*args, **kwargs)`."""
        if kind.__name__ == "CheckpointFunction":
            self.refuse("it uses reentrant checkpoints", "pass use_reentrant=False")
        if kind is _Dirichlet:  # whose draw has a gradient of our own
            return torch._sample_dirichlet(*args)
        is_split = kind.setup_context is not _SingleLevelFunction.setup_context
        ctx = _Context()
        leading = () if is_split else (ctx,)
        if kwargs:
            bound = inspect.signature(kind.forward).bind(*leading, *args, **kwargs)
            args, kwargs = bound.args[len(leading) :], bound.kwargs
        tracked = self._tracked(args)
        ctx.needs_input_grad = tuple(n in tracked for n in range(len(args)))
        with torch.no_grad():
            returned = kind.forward(*leading, *args, **kwargs)
            if is_split:
                kind.setup_context(ctx, args, returned)
        if ctx.dirty_tensors:
            self.refuse(f"{kind.__name__} changes its argument in place", "return a new tensor")
        values = list(returned) if isinstance(returned, tuple) else [returned]
        floats = [n for n, y in enumerate(values) if torch.is_tensor(y) and y.is_floating_point()]
        moving = [n for n in floats if not _is_among(values[n], ctx.non_differentiable)]
        results = [y.detach() if n in floats else y for n, y in enumerate(values)]

        def backward(seeds: Sequence[Tensor]) -> list[Tensor | None]:
            given = dict(zip(moving, seeds, strict=True))
            for n, y in enumerate(values):
                if n not in given and torch.is_tensor(y) and ctx.materialize_grads:
                    given[n] = torch.zeros_like(y)
            found = self._backward(kind, ctx, [given.get(n) for n in range(len(values))])
            return _conformed(kind.__name__, found, args, tracked)

        if moving:
            inputs = [args[n] for n in tracked]
            joined = self.join(kind.__name__, [results[n] for n in moving], inputs, backward)
            for n, result in zip(moving, joined, strict=True):
                results[n] = result
                if not _is_among(values[n], args):
                    ctx.replace(values[n], result)
        return tuple(results) if isinstance(returned, tuple) else results[0]

    def _backward(self, kind: Any, ctx: "_Context", seeds: list[Tensor | None]) -> list[Any]:
        rule = kind.backward if kind.vjp is _SingleLevelFunction.vjp else kind.vjp
        if rule is _SingleLevelFunction.backward:
            raise MissingBackwardError(f"{kind.__name__} has no backward")
        is_once = _is_once_differentiable(rule)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_once):
            is_boxed = getattr(kind, "boxed_grads_call", False)
            returned = rule(ctx, list(seeds)) if is_boxed else rule(ctx, *seeds)
        found = list(returned) if isinstance(returned, tuple) else [returned]
        tensors = [n for n, x in enumerate(found) if torch.is_tensor(x) and x.is_floating_point()]
        if is_once and tensors and (tracked := self._tracked(seeds)):
            name = f"the backward of {kind.__name__}, which is once_differentiable,"
            values: list[Any] = [found[n].detach() for n in tensors]
            inputs: list[Any] = [seeds[n] for n in tracked]
            for n, result in zip(tensors, self.join(name, values, inputs, None), strict=True):
                found[n] = result
        return found

    def _through_module_hooks(self, connect: Any, args: Any) -> tuple[Any, list[int] | None]:
        """PyTorch passes a hooked module's arguments, and its results, through a node each."""
        if not (tracked := self._tracked(args)):
            return args, None
        positions = [n for n, x in enumerate(args) if isinstance(x, Tensor)]
        connect(node := _Node())

        def backward(seeds: Sequence[Tensor]) -> list[Tensor | None]:
            given = dict(zip(tracked, seeds, strict=True))
            gradients = tuple(given.get(n) for n in positions)
            changed = node.hook(gradients, gradients) or gradients
            found = dict(zip(positions, changed, strict=True))
            every = [found.get(n) for n in range(len(args))]
            return _conformed("a module's backward hook", every, args, tracked)

        inputs = [args[n] for n in tracked]
        joined = self.join("a backward hook", [x.detach() for x in inputs], inputs, backward)
        passed = (dict(enumerate(args)) | dict(zip(tracked, joined, strict=True))).values()
        return tuple(passed) if type(args) is tuple else type(args)(*passed), positions


class _Context(FunctionCtx):
    """The `ctx` of one call. Its methods set these attributes."""

    to_save: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True
    needs_input_grad: tuple[bool, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)

    saved_variables = saved_tensors

    def replace(self, value: Tensor, result: Tensor) -> None:
        """A saved output is the differentiable one, which second derivatives need."""
        self.to_save = tuple(result if x is value else x for x in self.to_save)
        vars(self).update({name: result for name, x in vars(self).items() if x is value})


class _Node:
    """What PyTorch's module hooks need of a `grad_fn`."""

    hook: Any

    def register_hook(self, hook: Any) -> None:
        self.hook = hook


class _WithoutClamp(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.clamp_ else func(*args, **kwargs or {})


def _gamma_rsample(self: Gamma, *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch's, which keeps a draw above zero by writing to it behind autograd's back."""
    with _WithoutClamp():
        value = _GAMMA_RSAMPLE(self, *args, **kwargs)
    return value + (value.clamp(min=torch.finfo(value.dtype).tiny) - value).detach()


def _is_among(x: Any, values: Sequence[Any]) -> bool:
    return any(x is each for each in values)


def _is_once_differentiable(function: Any) -> bool:
    while function is not None and getattr(function, "__code__", None) is not _ONCE_DIFFERENTIABLE:
        function = getattr(function, "__wrapped__", None)
    return function is not None


def _conformed(
    name: str, found: Sequence[Any], args: Sequence[Any], tracked: Sequence[int]
) -> list[Tensor | None]:
    """The gradients of the `tracked` arguments, summed and converted as autograd would."""
    if len(found) < len(args) or any(each is not None for each in found[len(args) :]):
        raise RuntimeError(f"{name} returned {len(found)} gradients for {len(args)} arguments")
    gradients: list[Tensor | None] = []
    for n in tracked:
        gradient, x = found[n], args[n]
        if gradient is not None:
            if not isinstance(gradient, Tensor):
                raise TypeError(f"{name} returned a {type(gradient).__name__} as gradient {n}")
            gradient = _summed(gradient, x)
            if gradient.ndim != x.ndim or gradient.shape != x.shape:
                raise RuntimeError(f"{name} returned gradient {n} in another shape than {x.shape}")
            gradient = gradient if gradient.dtype == x.dtype else gradient.to(x.dtype)
        gradients.append(gradient)
    return gradients


def _summed(gradient: Tensor, x: Tensor) -> Tensor:
    """`gradient.sum_to_size(x.shape)`, which itself would fix the symbolic sizes."""
    if (extra := gradient.ndim - x.ndim) > 0:
        gradient = gradient.sum(tuple(range(extra)))
    sizes = enumerate(zip(x.shape, gradient.shape, strict=False))
    axes = [
        n for n, pair in sizes if [statically_known_true(k == 1) for k in pair] == [True, False]
    ]
    return gradient.sum(axes, keepdim=True) if axes else gradient


def after_hooks(hooks: Hooks, gradient: Tensor) -> Tensor:
    """`gradient`, once each of a tensor's hooks has had it."""
    for hook in list(hooks.values()):
        if (changed := hook(gradient)) is None:
            continue
        if not isinstance(changed, Tensor):
            raise TypeError(f"a hook returned a {type(changed).__name__} as a gradient")
        if changed.shape != gradient.shape or changed.dtype != gradient.dtype:
            raise RuntimeError("a hook has changed the shape or the dtype of a gradient")
        gradient = changed
    return gradient
