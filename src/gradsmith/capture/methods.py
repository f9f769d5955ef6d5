"""What PyTorch does above its ops: autograd's interface, conversions to Python, `_foreach`."""

from __future__ import annotations

import types
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.overrides import TorchFunctionMode

from gradsmith.capture import scaling
from gradsmith.capture.arrays import TracedArray
from gradsmith.capture.autograd import Autograd
from gradsmith.capture.numbers import Number
from gradsmith.capture.ports import in_memory, view
from gradsmith.capture.python.bytecode import Author, author_of
from gradsmith.capture.python.observer import unobserved
from gradsmith.capture.rules import ON_ACCUMULATION, ON_GRADIENT
from gradsmith.capture.tensors import Tensors
from gradsmith.frontends.torch.aliasing import MutableTensor
from gradsmith.frontends.torch.failures import USE_BACKEND
from gradsmith.frontends.torch.functions import USE_FULL_HOOK
from gradsmith.frontends.torch.surrogates import SURROGATES
from gradsmith.frontends.torch.trees import leaves_of, mapped
from gradsmith.ops import op

# These hand a number on to their op as it is, and its value decides no shape.
_TAKE_NUMBERS = {
    "add", "sub", "subtract", "rsub", "mul", "multiply", "div", "divide", "true_divide", "pow",
    "addcmul", "addcdiv", "lerp", "clamp", "clip", "clamp_min", "clamp_max", "where", "fill",
    "masked_fill", "full_like", "lt", "le", "gt", "ge", "eq", "ne", "remainder", "radd", "rmul",
    "iadd", "isub", "imul", "idiv", "itruediv", "truediv",
}  # fmt: skip
# So do these, outside their sizes. PyTorch compares two bounds, so only the upper one may vary.
_SAMPLERS = {"normal", "exponential", "cauchy", "log_normal", "geometric", "bernoulli"}
_BOUNDED = {"randint", "randint_like", "random", "uniform"}
_CONSTRUCTORS = (
    torch.tensor,
    torch.as_tensor,
    torch.asarray,
    torch.scalar_tensor,
    torch.Tensor.new_tensor,
)
_RAW = {
    "__deepcopy__",
    "__reduce_ex__",
    "__dlpack__",
    "apply_",
    "map_",
    "share_memory_",
}
_FOREACH = "_foreach_"
_redispatch: Any = torch.overrides.redispatch_function
_SENTINELS = {float: 0.7390851332151607, int: 101}  # unlike any number that a program would give
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.Tensor)


class _History:
    """Stands for a `grad_fn`, of which programs only ask whether there is one."""

    def __init__(self, refuse: Callable[[str, str], Any]) -> None:
        self._refuse = refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse(f"it uses grad_fn.{name}, as a deprecated backward hook does", USE_FULL_HOOK)


class Methods(TorchFunctionMode):
    def __init__(
        self, tensors: Tensors, autograd: Autograd, text: Callable[[Any, Any], str]
    ) -> None:
        self._tensors, self._autograd, self._text = tensors, autograd, text
        self._refuse = tensors.recording.refuse
        self._getters: dict[str, Callable[..., Any]] = {
            "grad": autograd.read_grad,
            "_grad": autograd.read_grad,
            "requires_grad": autograd.requires_grad,
            "is_leaf": autograd.is_leaf,
            "grad_fn": lambda x: None if autograd.is_leaf(x) else _History(self._refuse),
        }
        self._setters: dict[str, Callable[..., Any]] = {
            "grad": autograd.set_grad,
            "_grad": autograd.set_grad,
            "requires_grad": autograd.set_requires_grad,
            "data": self._set_data,
        }
        tensor: Any = torch.Tensor
        self._own: dict[Any, Callable[..., Any]] = {
            tensor.backward: self._backward,
            torch.autograd.backward: autograd.backward,
            torch.autograd.grad: autograd.grad,
            torch._amp_foreach_non_finite_check_and_unscale_: scaling.unscale,
            torch._amp_update_scale_: scaling.update_scale,
            tensor.requires_grad_: autograd.set_requires_grad,
            tensor.retain_grad: autograd.retain_grad,
            tensor.register_hook: partial(autograd.rules.register, ON_GRADIENT),
            tensor.register_post_accumulate_grad_hook: partial(
                autograd.rules.register, ON_ACCUMULATION
            ),
            tensor.item: tensors.item,
            tensor.tolist: self._to_list,
            tensor.numpy: lambda x, force=False: TracedArray(x.detach(), self._refuse),
            tensor.__format__: lambda x, spec: text(x, methodcaller("__format__", spec)),
            tensor.__repr__: lambda x, **_: text(x, repr),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        author = author_of(getattr(func, "__module__", None) or "torch")
        if author is Author.PROGRAM or func is torch.nn.functional.ctc_loss:
            with self:
                return _redispatch(func, types, args, kwargs or {})
        with unobserved():
            return self._call(SURROGATES.get(func, func), types, args, kwargs or {})

    def _call(self, func: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        name, sparse = getattr(func, "__name__", ""), self._autograd.sparse
        if not sparse.concerns(args):
            return self._call_dense(name, func, kinds, args, kwargs)
        dense = partial(self._call_dense, name, func, kinds, args, kwargs)
        return sparse.call(func.__self__.__name__ if name == "__get__" else name, dense, args)

    def _call_dense(self, name: str, func: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        if name in ("__get__", "__set__", "__delete__"):
            table = self._getters if name == "__get__" else self._setters
            own = table.get(getattr(func.__self__, "__name__", ""))
            return (func if own is None or _is_transformed(args) else own)(*args)
        if func in self._own and not _is_transformed((args, kwargs)):
            return self._own[func](*args, **kwargs)
        if name == "__deepcopy__" and not self._autograd.requires_grad(args[0]):
            return args[0].clone()
        if name == "__array__":
            self._refuse("it hands a tensor to NumPy or SciPy", USE_BACKEND)
        if name in _RAW:
            self._refuse(f"it reads a tensor's memory, by {name}", "use clone() and tensor ops")
        if name.startswith(_FOREACH):
            return self._for_each(name.removeprefix(_FOREACH), *args, **kwargs)
        if kwargs.get("requires_grad"):
            made = self._call(func, kinds, args, kwargs | {"requires_grad": False})
            return self._autograd.set_requires_grad(made)
        if func in _CONSTRUCTORS and len(args) > (func is torch.Tensor.new_tensor):
            return self._construct(func, args, kwargs)
        if name.strip("_") in _TAKE_NUMBERS:  # PyTorch would ask these for their values
            scales = {k: kwargs[k] for k in ("alpha", "value") if torch.is_tensor(kwargs.get(k))}
            kwargs = kwargs | {key: self._tensors.item(x) for key, x in scales.items()}
        if any(type(x) is Number for x in _leaves((args, kwargs))):
            return self._with_numbers(func, kinds, args, kwargs)
        return func(*args, **kwargs)

    def _with_numbers(self, func: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(func, types.FunctionType):  # its own calls will come here in turn
            with self:
                return _redispatch(func, kinds, args, kwargs)
        name, sentinels = func.__name__.strip("_"), self._tensors.numbers
        if name == "setitem" and type(args[2]) is Number:
            args = (*args[:2], self._as_tensor(args[2]).to(args[0].dtype))
        given = [x for x in _leaves((args, kwargs)) if type(x) in (int, float)]
        direct = [x for x in (*args, *kwargs.values()) if isinstance(x, int | float)]
        free = direct if name in _SAMPLERS else direct[-1:] if name in _BOUNDED else []
        free = [kwargs.get("fill_value", args[-1] if args else None)] if name == "full" else free
        in_sizes = _leaves([x for x in (*args, *kwargs.values()) if isinstance(x, tuple | list)])

        def replaced(x: Any) -> Any:
            if type(x) is slice:
                return slice(*map(replaced, (x.start, x.stop, x.step)))
            if type(x) is not Number:
                return x
            is_free = any(x is each for each in free) and not any(x is n for n in in_sizes)
            if x.kind is bool or not (name in _TAKE_NUMBERS or is_free):
                return x.decided()
            sentinel = _SENTINELS[x.kind]
            while sentinel in given or sentinel in sentinels:
                sentinel += 1
            sentinels[sentinel] = x
            return sentinel

        try:
            args, kwargs = mapped(replaced, (args, kwargs))
            self._tensors.unseen = set(sentinels)
            result = func(*args, **kwargs)
            if self._tensors.unseen:
                self._refuse(f"{name} takes a number that keeps changing", "pass it as a tensor")
            return result
        finally:
            sentinels.clear()

    def _for_each(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """A `_foreach` op, tensor by tensor."""
        plain, count = name.rstrip("_"), len(next(x for x in args if isinstance(x, list | tuple)))
        if plain in ("addcmul", "addcdiv") and len(args) > 3:
            args, kwargs = args[:3], {"value": args[3]}
        kwargs = {"value" if key == "scalars" else key: value for key, value in kwargs.items()}
        if torch.is_tensor(kwargs.get("value")):
            kwargs["value"] = list(kwargs["value"].unbind())
        function = _single(name)

        def each(position: int) -> Any:
            def own(x: Any) -> Any:
                return x[position] if isinstance(x, list | tuple) else x

            operands, options = list(map(own, args)), {key: own(x) for key, x in kwargs.items()}
            return self._call(function, (), operands, options)

        results = [each(position) for position in range(count)]
        return args[0] if name.endswith("_") else tuple(results)

    def _construct(self, func: Any, args: Any, kwargs: Any) -> Any:
        """`torch.tensor` and its kin, on data that may differ from call to call."""
        data, dtype = args[0], kwargs.get("dtype")
        if func is torch.Tensor.new_tensor:
            data, dtype = args[1], dtype or args[0].dtype
        elif len(args) > 1:
            dtype = args[1]
        if not any(map(_varies, _leaves(data))):
            return func(*args, **kwargs)
        made = self._as_tensor(data, dtype)
        shares = func in (torch.as_tensor, torch.asarray) and not isinstance(data, list | tuple)
        return made if shares else made.detach().clone()

    def _as_tensor(self, data: Any, dtype: Any = None) -> Any:
        if isinstance(data, list | tuple):
            return torch.stack([self._as_tensor(each, dtype) for each in data])
        if isinstance(data, torch.SymInt | torch.SymFloat):
            data = Number(self._tensors.recording.size(data), self._tensors.context)
        if type(data) is Number:
            dtype = dtype or (torch.get_default_dtype() if data.kind is float else None)
            data = self._tensors.scalar(data.value)
        return torch.as_tensor(data.tensor if type(data) is TracedArray else data, dtype=dtype)

    def _backward(self, x: torch.Tensor, gradient: Any = None, *rest: Any, **options: Any) -> None:
        options |= zip(("retain_graph", "create_graph", "inputs"), rest, strict=False)
        self._autograd.backward(x, gradient, **options)

    def _to_list(self, x: torch.Tensor) -> Any:
        return [self._to_list(each) for each in x.unbind()] if x.ndim else self._tensors.item(x)

    def _set_data(self, x: torch.Tensor, value: torch.Tensor) -> None:
        """`x.data = value`. Earlier views of `x` keep the old data, as they do in PyTorch."""
        traced, source = self._tensors.of(x), self._tensors.of(value)
        port, data = traced.port, op.stop_gradient(source.read())
        if value.shape != x.shape or value.dtype != x.dtype or (port and port.sharers):
            self._refuse(
                "it gives a tensor's .data another shape or dtype", "do that outside the step"
            )
        if source.plain.shares_with(traced.plain):
            if source.plain.read() is not traced.plain.read():
                x.detach().copy_(value.detach().clone())
            return
        if any(source.plain.shares_with(each.storage) for each in self._tensors.ports.all):
            self._refuse("it makes two tensors share memory through .data", "use copy_()")
        if port is None:
            traced.plain = MutableTensor(data)
        else:
            port.storage = MutableTensor(in_memory(data, port.order))
            traced.plain = view(port, port.var.shape, port.order)
        self._tensors.set_requires_grad(traced, traced.marked is not None)


def _single(name: str) -> Any:
    """The function that does for one tensor what the `_foreach` op of that name does for many."""
    plain = name.rstrip("_")
    if plain == "norm":
        return torch.linalg.vector_norm
    own = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(plain, plain)
    return getattr(torch, own) if name == plain else getattr(torch.Tensor, f"{own}_")


def _varies(value: Any) -> bool:
    return type(value) in (Number, TracedArray) or isinstance(value, _SYMBOLIC)


def _leaves(value: Any) -> list[Any]:
    found = leaves_of(value)
    if slice not in map(type, found):
        return found
    return [y for x in found for y in ((x.start, x.stop, x.step) if type(x) is slice else (x,))]


def _is_transformed(values: Any) -> bool:
    """Whether some tensor is inside a transform of torch.func, which has its own autograd."""
    return any(torch.is_tensor(x) and is_functorch_wrapped_tensor(x) for x in _leaves(values))
