"""Tracing an ordinary model directly, which is many times quicker than torch.export.

The model runs on fake tensors below autograd, where composite ops arrive whole, and each op becomes
a node of an FX graph. Whatever needs more than that (autograd's interface, a tensor's values, a
tensor that is no weight) raises `UnusualError`, and is left to torch.export.
"""

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import fx
from torch._dynamo.source import LocalSource
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler, _override_builtin_ops
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd.function import _SingleLevelFunction
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.overrides import TorchFunctionMode

from gradsmith.frontends.torch.frames import current_line
from gradsmith.frontends.torch.inference import Inference, QuickMode
from gradsmith.frontends.torch.modes import ModeWatch
from gradsmith.frontends.torch.reads import unwatched
from gradsmith.frontends.torch.recorded import RecordedProgram, size_of
from gradsmith.frontends.torch.trees import leaves_of, mapped

aten: Any = torch.ops.aten

# Of a tensor's attributes, these are the same below autograd as above it.
_PLAIN_ATTRIBUTES = {
    "shape", "ndim", "dtype", "device", "layout", "T", "mT", "itemsize", "is_cpu", "is_cuda",
    "is_xpu", "is_mps", "is_meta", "is_nested", "is_sparse", "is_quantized", "is_mkldnn",
}  # fmt: skip
_UNUSUAL_FUNCTIONS = {
    "__set__", "__delete__", "requires_grad_", "backward", "grad", "retain_grad", "register_hook",
    "register_post_accumulate_grad_hook", "is_set_to", "untyped_storage", "storage", "data_ptr",
    "numpy", "tolist", "__array__", "__deepcopy__", "__reduce_ex__", "__dlpack__",
}  # fmt: skip
_REWRITTEN = (torch.tensor, torch.Tensor.__getitem__)  # where they are given symbolic sizes


class UnusualError(Exception):
    """The model does something that only torch.export can follow."""


def record(
    model: torch.nn.Module,
    run: Callable[[list[torch.Tensor]], list[torch.Tensor]],
    inputs: Sequence[torch.Tensor],
    symbolic: Sequence[Any],
) -> RecordedProgram:
    """The trace of `run(inputs)`, which calls `model`, with the `symbolic` axes of each input."""
    recorder = _Recorder(model)
    fakes: list[torch.Tensor] = [
        recorder.input(*pair) for pair in zip(inputs, symbolic, strict=True)
    ]
    with (
        recorder.in_place_of_weights(),
        recorder.following_layers(),
        recorder.program.modes.watching(),
        patch.object(_SingleLevelFunction, "apply", recorder.give_up, create=True),
        # So that libraries and PyTorch itself take the paths that they take for torch.export.
        _compiling_state_context(),
        _without_backends(),
        _override_builtin_ops(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        recorder,
        _Ordinary(recorder),
    ):
        outputs = run(fakes)
    return recorder.finish(outputs)


@contextmanager
def _without_backends() -> Iterator[None]:
    """Choosing among these for a convolution would put conditions on its sizes."""
    backends: tuple[Any, ...] = torch.backends.mkldnn, torch.backends.nnpack
    with ExitStack() as stack:
        for each in backends:
            stack.callback(each.set_flags, *each.set_flags(False))
        yield


class _Recorder(QuickMode):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.program = RecordedProgram(ModeWatch(model))
        self.trains: dict[int, bool] = {}  # by the id of a weight's fake
        self._shapes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self._infer = Inference(FakeTensorMode(shape_env=self._shapes, static_shapes=True))
        self._modules, self._graph = list(model.named_modules()), self.program.graph
        self._nodes: dict[int, fx.Node] = {}  # each node keeps its fake, and so that id, alive
        self._sizes: dict[Any, fx.Node] = {}
        self._axes: dict[Any, tuple[fx.Node, int]] = {}  # where each symbol is from
        self._layers = [""]
        self._gave_up = False
        self._weights = self._declare_weights(model)

    def give_up(self, *_: Any, **__: Any) -> NoReturn:
        self._gave_up = True  # the model may catch the error
        raise UnusualError

    def _declare_weights(self, model: torch.nn.Module) -> dict[int, FakeTensor]:
        program, fakes = self.program, {}
        named = [
            *((InputKind.PARAMETER, *x) for x in model.named_parameters(remove_duplicate=False)),
            *((InputKind.BUFFER, *x) for x in model.named_buffers(remove_duplicate=False)),
        ]
        unsaved = {
            f"{path}.{name}"
            for path, module in model.named_modules(remove_duplicate=False)
            for name in module._non_persistent_buffers_set
        }
        for kind, name, tensor in named:
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
            if not (is_plain and tensor.is_cpu and tensor.layout == torch.strided):
                self.give_up()
            (program.constants if name in unsaved else program.state_dict)[name] = tensor
            if id(tensor) not in fakes:
                fake = self._infer.empty(tensor.shape, tensor.stride(), tensor.dtype)
                vars(fake).update(vars(tensor), _is_param=kind is InputKind.PARAMETER)
                fakes[id(tensor)], self.trains[id(fake)] = fake, tensor.requires_grad
                self._nodes[id(fake)] = program.add_input(kind, name, fake)
        return fakes

    def input(self, tensor: torch.Tensor, symbolic: Any) -> FakeTensor:
        if type(tensor) is not torch.Tensor or not tensor.is_cpu:
            self.give_up()
        kinds = [
            DimDynamic.DYNAMIC if a in symbolic else DimDynamic.STATIC for a in range(tensor.ndim)
        ]
        fake = self._infer.mode.from_tensor(
            tensor,
            static_shapes=False,
            source=LocalSource(f"input{len(self._nodes)}"),
            symbolic_context=StatelessSymbolicContext(dynamic_sizes=kinds),
        )
        node = self._nodes[id(fake)] = self.program.add_input(InputKind.USER_INPUT, None, fake)
        for axis, size in enumerate(fake.shape):
            if isinstance(size, torch.SymInt):
                self._axes[size.node.expr] = node, axis
        return fake

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        tables: list[Any] = [
            t for _, each in self._modules for t in (each._parameters, each._buffers)
        ]
        held = [(t, name, x) for t in tables for name, x in t.items() if x is not None]
        for table, name, tensor in held:
            table[name] = self._weights[id(tensor)]
        try:
            yield
        finally:
            for table, name, tensor in held:
                self._gave_up |= table.get(name) is not self._weights[id(tensor)]
                table[name] = tensor

    def following_layers(self) -> Any:
        paths, thread = {id(each): path for path, each in self._modules}, threading.get_ident()
        original: Any = torch.nn.Module._call_impl
        layers = self._layers

        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return original(module, *args, **kwargs)
            layers.append(paths.get(id(module), layers[-1]))
            try:
                return original(module, *args, **kwargs)
            finally:
                layers.pop()

        return patch.object(torch.nn.Module, "_call_impl", call)

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        try:
            with unwatched(), torch._C.DisableTorchFunction():
                return self._call(func, args, kwargs)
        except Exception:
            self._gave_up = True
            raise

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is aten.lift_fresh.default and id(args[0]) not in self._nodes:
            fake = self._infer.empty(args[0].shape, args[0].stride(), args[0].dtype)
            self._nodes[id(fake)] = self.program.add_constant(args[0].clone(), fake)
            return self._call(aten.clone.default, (fake,), {})
        # A node's type is that of its fake, so no op may change one.
        if func.namespace != "aten" or torch.Tag.inplace_view in func.tags or "out" in kwargs:
            self.give_up()
        operands, options = mapped(self._operand, (args, kwargs))
        invocation, result = self._infer(func, args, kwargs)
        if result is not None and not any(map(torch.is_tensor, leaves_of(result))):
            return result  # an answer about types
        node = self._node(func, func.overloadpacket.__name__, operands, options, result)
        self.program.modes.note(node)
        node.meta["invocation"] = invocation
        node.meta["nn_module_stack"] = {"": (self._layers[-1], None)}
        if line := current_line():
            node.meta["stack_trace"] = 'File "{}", line {}'.format(*line.rsplit(":", 1))
        if isinstance(result, FakeTensor):
            # An argument that comes back keeps its node, but it may do so only at some sizes.
            node.meta["is_kept"] = self._nodes.setdefault(id(result), node) is not node
            return result
        for index, part in enumerate(result or ()):
            if isinstance(part, FakeTensor) and id(part) not in self._nodes:
                self._nodes[id(part)] = self._node(
                    operator.getitem, "getitem", (node, index), {}, part
                )
        return result

    def _node(self, target: Any, name: str, args: Any, kwargs: Any, value: Any) -> fx.Node:
        node = self._graph.create_node("call_function", target, tuple(args), kwargs, name)
        node.meta["val"] = value
        return node

    def _operand(self, x: Any) -> Any:
        if isinstance(x, torch.SymInt | torch.SymFloat):
            return self._size(x)
        if not isinstance(x, torch.Tensor):
            return self.give_up() if isinstance(x, torch.SymBool | torch.Generator) else x
        node = self._nodes.get(id(x)) or self.give_up()
        if torch.is_grad_enabled() or not x.is_floating_point():
            return node
        invocation, view = self._infer(aten.detach.default, (x,), {})
        detached = self._node(aten.detach.default, "detach", (node,), {}, view)
        detached.meta["invocation"] = invocation
        return detached

    def _size(self, size: Any) -> fx.Node:
        formula = size.node.expr
        if formula not in self._sizes:
            symbols = tuple(sorted(formula.free_symbols, key=str))
            args = (formula, symbols, [self._axes[each] for each in symbols])
            self._sizes[formula] = self._node(size_of, "size", args, {}, size)
        return self._sizes[formula]

    def finish(self, outputs: Sequence[torch.Tensor]) -> RecordedProgram:
        # A deferred assertion is a condition on sizes that is not among the guards.
        if self._gave_up or any(self._shapes.deferred_runtime_asserts.values()):
            self.give_up()
        # An export has ways to keep sizes symbolic through some of the ops that fix them.
        if any(self._shapes.replace(symbol).is_number for symbol in self._axes):
            self.give_up()
        self.program.finish([self._nodes.get(id(x)) or self.give_up() for x in outputs])
        return self.program


class _Ordinary(TorchFunctionMode):
    """Gives up on what would go otherwise if autograd were running."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._export: Any = _NonStrictTorchFunctionHandler()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name, kwargs = self._recorder, getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")
            if attribute == "requires_grad" and id(args[0]) in recorder.trains:
                return recorder.trains[id(args[0])]
            return func(*args) if attribute in _PLAIN_ATTRIBUTES else recorder.give_up()
        if (
            name in _UNUSUAL_FUNCTIONS
            or kwargs.get("requires_grad")
            or isinstance(func, torch._ops.HigherOrderOperator)
            or torch.is_autocast_enabled("cpu")
            or torch.is_inference_mode_enabled()
            or torch._C._are_functorch_transforms_active()
        ):
            recorder.give_up()
        if func in _REWRITTEN:
            func, args, kwargs = self._export._override(func, args, kwargs)
        return func(*args, **kwargs)
