"""Tracing ATen ops. Tensors from outside become parameters, and every op a part of the graph.

It runs below autograd, where composite ops such as `linear` arrive whole. Nothing is computed:
fake tensors give the types, and the converters of the importer give the graph.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from gradsmith.capture.leaves import Leaves
from gradsmith.capture.numbers import Number
from gradsmith.capture.ports import Ports, TensorPort
from gradsmith.capture.python.observer import unobserved
from gradsmith.capture.python.places import Place
from gradsmith.capture.recording import Recording
from gradsmith.errors import Error
from gradsmith.frontends.backbone import MissingOps
from gradsmith.frontends.torch.aliasing import MutableTensor
from gradsmith.frontends.torch.converters.selection import COUNTING
from gradsmith.frontends.torch.decompose import Invocation
from gradsmith.frontends.torch.inference import Inference, QuickMode
from gradsmith.frontends.torch.tensors import constant, require_real
from gradsmith.frontends.torch.trees import leaves_of, mapped
from gradsmith.frontends.torch.walk import Walk
from gradsmith.ir import Expr, Var, located, rewrite
from gradsmith.ops import op
from gradsmith.passes.mode import set_mode

aten: Any = torch.ops.aten

_ON_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode,
)
_TO_PYTHON = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose", "_assert_async"}


@dataclass(eq=False)
class Traced:
    """What is known of one tensor object. `plain` is its data, beneath the mark of a leaf."""

    tensor: torch.Tensor  # as the function sees it: real if it is from outside, else a fake
    fake: torch.Tensor
    plain: MutableTensor
    port: TensorPort | None = None
    leaf: int | None = None  # its number among the leaves, once it has required a gradient
    marked: MutableTensor | None = None  # while it requires one

    @property
    def handle(self) -> MutableTensor:
        return self.marked or self.plain

    def read(self) -> Expr:
        """The value, for a use other than as the operand of an op."""
        require_real(self.fake)
        return self.handle.read()


class Tensors(QuickMode):
    def __init__(
        self, recording: Recording, ports: Ports, context: Any, shapes: ShapeEnv | None = None
    ) -> None:
        """By default, no size may depend on data."""
        super().__init__()
        self.recording, self.ports, self.context = recording, ports, context
        self.shapes = shapes or ShapeEnv(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self.fakes = FakeTensorMode(shape_env=self.shapes, static_shapes=True)
        self._infer = Inference(self.fakes)
        self.leaves = Leaves()
        self.numbers: dict[Any, Number] = {}  # by the sentinels that stand for them in a call
        self.unseen: set[Any] = set()  # those of them that no op has had yet
        self.lifted: list[tuple[Any, Traced, Expr]] = []  # constants, each after its storage
        self.namespaces: set[str] = set()  # of the ops that it has been given
        self._traced: dict[int, Traced] = {}
        self._walk = Walk(recording.sizes, self.leaves.reach, MissingOps(), keyed=self._keyed)

    def __iter__(self) -> Iterator[Traced]:
        return iter(dict.fromkeys(self._traced.values()))

    def is_known(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._traced

    def forget_all_but(self, kept: Container[Traced]) -> None:
        """Drop the other tensors that the trace has made, so that a later use is refused."""
        self._traced = {key: x for key, x in self._traced.items() if x.port or x in kept}

    def of(self, tensor: torch.Tensor) -> Traced:
        if (traced := self._traced.get(id(tensor))) is not None:
            return traced
        if isinstance(tensor, FakeTensor):
            self.recording.refuse(
                "it uses a tensor that has no data, such as one kept from an earlier trace",
                "return tensors from the step, or keep them in attributes of ordinary objects",
            )
        with unobserved(), torch._C.DisableTorchFunction():
            return self.external(tensor, tensor.shape)

    def external(self, tensor: torch.Tensor, shape: Any, place: Place | None = None) -> Traced:
        """A tensor from outside, whose sizes are `shape`."""
        port, plain = self.ports.add(tensor, shape, place)
        is_symbolic = any(isinstance(size, torch.SymInt) for size in shape)
        if is_symbolic:
            with self.faking():
                fake = torch.empty_permuted(shape, port.order, dtype=tensor.dtype)
        else:
            with unobserved():
                fake = self._infer.empty(shape, tensor.stride(), tensor.dtype)
        traced = Traced(tensor, fake, plain, port)
        self._traced[id(tensor)] = self._traced[id(fake)] = traced
        self.set_requires_grad(traced, tensor.requires_grad)
        return traced

    def made(self, value: Expr, like: torch.Tensor, dtype: Any = None) -> torch.Tensor:
        """A new tensor that holds `value`, and has the shape and layout of the fake `like`."""
        with unobserved(), torch._C.DisableTorchFunction(), _disable_current_modes():
            fake: torch.Tensor = self._infer(aten.empty_like.default, (like,), {"dtype": dtype})[1]
        self._traced[id(fake)] = Traced(fake, fake, MutableTensor(value))
        return fake

    def scalar(self, value: Expr) -> torch.Tensor:
        with unobserved():
            return self.made(value, self._infer.empty((), (), getattr(torch, value.dtype)))

    @contextmanager
    def faking(self) -> Iterator[None]:
        """A block in which PyTorch's ops make fake tensors, and the tracer sees nothing."""
        with (
            unobserved(),
            torch._C.DisableTorchFunction(),
            _disable_current_modes(),
            self.fakes,
            enable_python_dispatcher(),
        ):
            yield

    def set_requires_grad(self, traced: Traced, wanted: bool) -> None:
        if wanted and traced.leaf is None:
            traced.leaf = self.leaves.add(traced)
        marked = self.leaves.marked(traced.plain.read(), traced.leaf or 0) if wanted else None
        traced.marked = None if marked is None else MutableTensor(marked, traced.plain)

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        with unobserved(), torch._C.DisableTorchFunction():
            return self.call(func, args, kwargs)

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        func = aten.zeros.default if func is aten._efficientzerotensor.default else func
        name = func.overloadpacket.__name__
        self.namespaces.add(func.namespace)
        if name in _TO_PYTHON:
            return self._to_python(name, *args, **kwargs)
        if name == "lift_fresh" and not self.is_known(args[0]):
            with self.faking():
                like = torch.empty(args[0].shape, dtype=args[0].dtype)
            made = self.made(value := self._converting(func, lambda: constant(args[0])), like)
            self.lifted.append((args[0].untyped_storage(), self.of(made), value))
            return made
        if name == "is_set_to":  # which fakes always deny
            a, b = map(self.of, args)
            layouts = [(x.shape, x.stride(), x.storage_offset()) for x in (a.fake, b.fake)]
            return a.plain.shares_with(b.plain) and layouts[0] == layouts[1]
        given = leaves_of((args, kwargs)) if self.numbers else []
        numbers = {x: self.numbers[x] for x in given if _is_among(x, self.numbers)}
        self.unseen.difference_update(numbers)
        self._check_writes(func, args, kwargs)
        if numbers:
            with suppress(Error, TypeError):  # or else the op needs the numbers themselves
                return self._traced_call(func, args, kwargs, numbers)
            args, kwargs = mapped(
                lambda x: numbers[x].decided() if _is_among(x, numbers) else x, (args, kwargs)
            )
        return self._converting(func, lambda: self._traced_call(func, args, kwargs, {}))

    def _traced_call(self, func: Any, args: Any, kwargs: Any, numbers: Any) -> Any:
        fakes = mapped(lambda x: self.of(x).fake, (args, kwargs), torch.Tensor)
        if func.overloadpacket.__name__ in COUNTING:
            # Below autograd, PyTorch cannot tell that a mask has changed since it was counted.
            for fake in (each for each in leaves_of(fakes) if isinstance(each, FakeTensor)):
                fake.nonzero_memo = None
        invocation, result = self._inferred(func, *fakes)
        is_question = not any(map(torch.is_tensor, leaves_of(result)))
        if is_question and not func._schema.is_mutable:  # about types, which the fakes have
            return result
        operands = mapped(lambda x: self._operand(x, numbers), (args, kwargs))
        with located(self.recording.origin(func.overloadpacket.__name__)):
            return self._results(func, result, self._walk.apply(invocation, *operands))

    def _inferred(self, func: Any, args: Any, kwargs: Any) -> tuple[Invocation, Any]:
        try:
            return self._infer(func, args, kwargs)
        except _ON_DATA:
            self.recording.refuse(
                f"the shape of the result of {func.overloadpacket} depends on the data",
                "keep all the elements, and weigh them with torch.where",
            )
        except fake_tensor.UnsupportedOperatorException:
            self.recording.refuse(f"{func.overloadpacket} is not supported")

    def _converting(self, func: Any, convert: Any) -> Any:
        try:
            return convert()
        except Error as error:
            if error is self.recording.refusal:
                raise
            reason = f" ({error.message})" if error.message else ""
            self.recording.refuse(
                f"{func.overloadpacket} is not supported{reason}",
                error.hint or "write it with other ops, or move it out of the step",
            )

    def _operand(self, x: Any, numbers: dict[Any, Number]) -> Any:
        if isinstance(x, torch.Tensor):
            handle = self.of(x).handle
            cut = not torch.is_grad_enabled() and self.leaves.reach(handle.read())
            return handle.detached() if cut else handle
        if isinstance(x, torch.SymInt):
            return self.recording.sizes.dim(x)
        if isinstance(x, torch.SymFloat):
            return self.recording.sizes.real(x)
        if _is_among(x, numbers):
            return numbers[x].value
        return bool(x) if isinstance(x, torch.SymBool) else x

    def _check_writes(self, func: Any, args: Any, kwargs: Any) -> None:
        written = func._schema.is_mutable and func._schema.arguments[0].is_write
        if not written or not isinstance(args[0], torch.Tensor):
            return
        target = self.of(args[0])
        if torch.Tag.inplace_view in func.tags:
            if target.port is not None and func is not aten.detach_.default:
                self.recording.refuse(
                    f"{func.overloadpacket} changes the shape of {target.port.place.path}",
                    "use the form of it without the underscore",
                )
        elif target.marked is not None and torch.is_grad_enabled():
            raise RuntimeError(
                "a leaf Variable that requires grad is being used in an in-place operation."
            )

    def _results(self, func: Any, fakes: Any, handles: Any) -> Any:
        if isinstance(fakes, tuple | list):
            return type(fakes)(
                self._results(func, *pair) for pair in zip(fakes, handles, strict=True)
            )
        if not isinstance(fakes, torch.Tensor):
            return fakes
        if (same := self._traced.get(id(fakes))) is None:
            if handles is not None:  # else it is only for PyTorch's own backward pass
                self._traced[id(fakes)] = Traced(fakes, fakes, handles)
            return fakes
        if torch.Tag.inplace_view in func.tags:
            same.plain, same.marked = handles, None
        return same.fake if same.port is not None and same.port.is_symbolic else same.tensor

    def _keyed(self, results: Expr, operands: list[Expr]) -> Expr:
        names = [Var("operand", each.type) for each in operands]  # to set the mode of this op alone
        alone = rewrite(results, replace=dict(zip(operands, names, strict=True)))
        keyed = set_mode(alone, True, self.recording.new_key())
        return rewrite(keyed, replace=dict(zip(names, operands, strict=True)))

    def _to_python(self, name: str, x: torch.Tensor, *rest: Any, **options: Any) -> Any:
        if name in ("equal", "allclose"):
            with self:
                if name == "equal":
                    return x.shape == rest[0].shape and bool(torch.eq(x, *rest).all())
                return bool(torch.isclose(x, *rest, **options).all())
        number = self.item(x)
        if name != "_assert_async":
            return bool(number) if name == "is_nonzero" else number.decided()
        if not number:
            raise RuntimeError(*rest or ["Expected Tensor with single nonzero value"])
        return None

    def item(self, x: torch.Tensor) -> Number:
        traced = self.of(x)
        if traced.fake.numel() != 1:
            raise RuntimeError(f"a Tensor with {int(x.numel())} elements is not one number")
        value = traced.read()
        scalar = self.recording.shared(
            ("item", id(value), value), lambda: op.reshape(op.stop_gradient(value), ())
        )
        return Number(scalar, self.context)


def _is_among(x: Any, sentinels: dict[Any, Number]) -> bool:
    return type(x) in (int, float) and x in sentinels
