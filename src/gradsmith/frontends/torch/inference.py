"""The results of ATen ops on fake tensors, worked out once for each form of call.

PyTorch takes a millisecond or more to infer a result with symbolic sizes, even from its own cache,
and the layers of a model repeat the same few calls. A repeat here gets shallow copies of the first
call's results. Those copies have one storage, so only an `Invocation` tells what is a view of what.
"""

import sys
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.eval_frame import skip_code
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._python_dispatch import TorchDispatchMode

from gradsmith.frontends.torch.decompose import Invocation
from gradsmith.frontends.torch.trees import leaves_of, mapped

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_BY_VALUE = {
    int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format,
}  # fmt: skip
_LAYOUT = "_gradsmith_layout"  # an attribute of a fake: the same number for the same metadata
_CPU, _META = torch.device("cpu"), torch.device("meta")
_aten: Any = torch.ops.aten
_DEVICE, _DETACHING = torch.ops.prim.device.default, (_aten.detach.default, _aten.detach_.default)


class QuickMode(TorchDispatchMode):
    """A mode with little overhead. PyTorch asks a fake for its device several times in each op."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._made: tuple[Any, FrameType | None] = None, None  # by the last factory, and its caller

    def __init_subclass__(cls) -> None:
        """A subclass defines `dispatch`, and needs nothing wrapped."""

    @abstractmethod
    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any: ...

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # its wrapper costs more than most calls do, so we turn Dynamo off ourselves

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE and type(args[0]) is FakeTensor:
            return _META if args[0].fake_mode.in_kernel_invocation else args[0]._fake_device
        compiler = set_eval_frame(None)
        try:
            if func.namespace in ("prim", "profiler"):
                return func(*args, **kwargs or {})
            # A factory such as `torch.zeros` ends by detaching its result, and yet what is written
            # to that keeps its gradient.
            (made, caller), self._made = self._made, (None, None)
            if func in _DETACHING and args[0] is made and sys._getframe().f_back is caller:
                if func is _aten.detach_.default:
                    return made
                func = _aten.alias.default
            result = self.dispatch(func, args, kwargs or {})
            is_factory = func is _aten.lift_fresh.default or "pin_memory" in (kwargs or ())
            if is_factory and type(result) is FakeTensor:
                self._made = result, sys._getframe().f_back
            return result
        finally:
            set_eval_frame(compiler)


skip_code(QuickMode.__torch_dispatch__.__code__)


class _Known(NamedTuple):
    invocation: Invocation
    results: Callable[[list[FakeTensor]], Any]  # from the tensors of another such call


class Inference:
    """What a call assumes of sizes stays among the guards of `mode`, so a repeat adds none."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self.mode = mode
        mode.cache_enabled = False  # PyTorch's own, which would triple a first call's cost
        # It would note a line for each guard, and import much of Inductor to tell whose that is.
        vars(mode.shape_env)["_get_user_frame"] = lambda: None
        self._known: dict[Any, _Known] = {}
        self._layouts: dict[Any, int] = {}
        self._replacements = 0

    def __call__(self, func: Any, args: Any, kwargs: Any) -> tuple[Invocation, Any]:
        """A call that has the form of this one, and the results of this one."""
        shapes: Any = self.mode.shape_env
        if len(shapes.replacements) != self._replacements:  # some sizes are now spelled otherwise
            self._replacements = len(shapes.replacements)
            self._known.clear()
        tensors: list[FakeTensor] = []
        settings = torch.get_default_dtype(), torch.is_inference_mode_enabled()
        form = func, self._form(args, tensors), self._form(tuple(kwargs.items()), tensors), settings
        if (known := self._known.get(form)) is not None:
            return known.invocation, known.results(tensors)

        before = [_metadata(x) for x in tensors] if func._schema.is_mutable else []
        with self.mode, enable_python_dispatcher(), _taking_apart(func):
            args, kwargs = _apart(args, kwargs) if before else (args, kwargs)
            invocation = Invocation(func, args, kwargs, func(*args, **kwargs), is_live=True)
        if before and before != [_metadata(x) for x in tensors]:  # as after `t_` or `resize_`
            self._known.clear()
            for x in tensors:
                vars(x).pop(_LAYOUT, None)
        elif _is_repeatable(invocation):
            self._known[form] = _Known(invocation, self._repeater(invocation.result, tensors))
        return invocation, invocation.result

    def empty(self, shape: Any, strides: Any, dtype: torch.dtype) -> FakeTensor:
        """A fake of fixed sizes, with a storage of its own."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            meta = torch.empty_strided(shape, strides, dtype=dtype, device=_META)
            return FakeTensor(self.mode, meta, _CPU)

    def _form(self, value: Any, tensors: list[FakeTensor]) -> Any:
        kind = type(value)
        if kind is FakeTensor:
            # Which argument comes back may depend on whether two of them are one tensor.
            same = next((n for n, x in enumerate(tensors) if x is value), None) if tensors else None
            tensors.append(value)
            return self._layout(value), same
        if kind in _BY_VALUE:
            return kind, value
        if kind is float:
            return value.hex()
        if isinstance(value, tuple | list):
            return tuple([self._form(each, tensors) for each in value])
        return (kind, value.node.expr) if kind in _SYMBOLIC else object()

    def _layout(self, fake: FakeTensor) -> Any:
        if fake.constant is not None:  # PyTorch computes with its elements
            return object()
        if (number := vars(fake).get(_LAYOUT)) is None:
            number = self._layouts.setdefault(_metadata(fake), len(self._layouts))
            vars(fake)[_LAYOUT] = number
        return number

    def _repeater(self, result: Any, given: list[FakeTensor]) -> Callable[[list[FakeTensor]], Any]:
        if isinstance(result, tuple | list):
            kind, parts = type(result), [self._repeater(each, given) for each in result]
            return lambda tensors: kind([part(tensors) for part in parts])
        if not isinstance(result, FakeTensor):
            return lambda _: result
        for position, x in enumerate(given):
            if x is result:
                return lambda tensors: tensors[position]
        self._layout(result)
        attributes, device = dict(vars(result)), result.fake_device
        with in_kernel_invocation_manager(self.mode):
            meta = result.detach()

        def copy(_: list[FakeTensor]) -> FakeTensor:
            fake: FakeTensor = torch.Tensor._make_subclass(
                FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=device
            )
            vars(fake).update(attributes)
            return fake

        return copy


def _metadata(fake: FakeTensor) -> Any:
    if fake.layout != torch.strided:
        return object()
    numbers = (*fake.shape, *fake.stride(), fake.storage_offset(), fake.untyped_storage().nbytes())
    flags = fake.requires_grad, fake.is_conj(), fake.is_neg()
    exact = (x if isinstance(x, int) else x.node.expr for x in numbers)
    return fake.dtype, fake.fake_device, flags, *exact


def _is_repeatable(invocation: Invocation) -> bool:
    """Whether the results follow from the form alone. A size that depends on data does not."""
    results = leaves_of(invocation.result)
    for x in results:
        if isinstance(x, torch.Tensor) and (
            type(x) is not FakeTensor
            or x.layout != torch.strided
            or x.requires_grad
            or x.constant is not None
        ):
            return False
    given = leaves_of((invocation.args, invocation.kwargs))
    made, known = (
        free_symbols([x for x in values if isinstance(x, (FakeTensor, *_SYMBOLIC))])
        for values in (results, given)
    )
    return all(each in known for each in made)


def _apart(args: Any, kwargs: Any) -> Any:
    """The arguments of an op that writes, lest it take two copies of one result to overlap."""
    written = kwargs.get("out", args[0] if args else None)
    if not isinstance(written, FakeTensor) or written.layout != torch.strided:
        return args, kwargs

    def own(x: FakeTensor) -> Any:
        is_other = x is not written and x.layout == torch.strided
        shares = is_other and x.untyped_storage() is written.untyped_storage()
        return torch.empty_like(x) if shares else x

    return mapped(own, (args, kwargs), FakeTensor)


def _taking_apart(func: Any) -> AbstractContextManager[Any]:
    """Have a composite op taken apart at autograd's level, as it is in eager mode.

    Fake tensors have their own rules for such ops, and some give wrong shapes: `nll_loss` does.
    """
    if not func._can_decompose():
        return nullcontext()
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
