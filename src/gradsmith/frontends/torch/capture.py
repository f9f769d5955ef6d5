"""Tracing a model with torch.export, without changing it."""

import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as symbolic_config
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from gradsmith.errors import Error, InvalidTypeError, InvalidValueError
from gradsmith.frontends.torch import control
from gradsmith.frontends.torch.autograd_ops import has_rules
from gradsmith.frontends.torch.averages import CumulativeAverages
from gradsmith.frontends.torch.branches import (
    Asserting,
    Outcomes,
    asserting_checks,
    refuse_coin_tosses,
)
from gradsmith.frontends.torch.dataflow import backed_up, undoing_writes
from gradsmith.frontends.torch.draws import DrawError, refusing_draws
from gradsmith.frontends.torch.examples import Example
from gradsmith.frontends.torch.experts import grouping_experts
from gradsmith.frontends.torch.failures import DataDependenceError, depends_on_data, untraceable
from gradsmith.frontends.torch.frames import line_of
from gradsmith.frontends.torch.gradients import BackwardRules, parameter_hooks, refuse_tensor_hooks
from gradsmith.frontends.torch.lengths import LengthError
from gradsmith.frontends.torch.outlining import InlineBodies, outline_bodies
from gradsmith.frontends.torch.packing import PackedSequences
from gradsmith.frontends.torch.recurrence import whole_recurrent_layers
from gradsmith.frontends.torch.snapshot import ModelSnapshot
from gradsmith.frontends.torch.state import refuse_state
from gradsmith.frontends.torch.surrogates import Surrogates

PREFIX = "model."  # what `Flattened` adds to the names of weights and layers
Path = Mapping[Hashable, list[Any]]  # the outcomes of branches and selections, by their place


class Flattened(torch.nn.Module):
    """`model` as a function from tensors to a list of tensors. `returned` is called after it, while
    its changes still show, with whether it replaced a buffer by something of another shape."""

    def __init__(
        self,
        model: torch.nn.Module,
        example: Example,
        returned: Callable[[bool], None] = lambda reshaped: None,
        path: Path | None = None,
    ) -> None:
        super().__init__()
        self.model, self.arguments, self.returned = model, example.arguments, returned
        self.hooks = parameter_hooks(model)
        self.watching_sizes = example.size_use.watching
        self.branches = nullcontext if path is None else lambda: Asserting(path)

    def results(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        args, kwargs = self.arguments(tensors)
        return list(_tensors_in(self.model(*args, **kwargs)))

    def results_and_gradients(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        outputs = self.results(tensors)
        moving = [y for y in outputs if y.requires_grad]
        if not moving or not (weights := [x for x in self.parameters() if x.requires_grad]):
            return outputs
        seeds = [y.detach() for y in moving]
        return [*outputs, *torch.autograd.grad(moving, weights, seeds, materialize_grads=True)]

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        held = [
            (module._buffers, name, buffer)
            for module in self.model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]
        rules = BackwardRules(self.model, self.hooks)
        try:
            with (
                rules.watching(),
                self.branches(),
                self.watching_sizes(tensors),
                asserting_checks(),
                grouping_experts(),
                _ExplicitGradients(),
                ImpossibleDraws(),
                _BoundedDraws(),
                CumulativeAverages(),
                Surrogates(),
            ):
                outputs = self.results(tensors)
                rules.trace_rules()
        except RuntimeError as error:
            if depends_on_data(error):  # on seeing which, torch.export would print its graph
                raise untraceable(error) from None
            raise

        # torch.export drops an assignment such as `self.mean = ...` in any module but the root.
        updates, reshaped = [], False
        for buffers, name, old in held:
            if (new := buffers.get(name)) is old:
                continue
            if new is not None and new.shape == old.shape:
                updates.append((old, new.detach().clone()))
            else:
                reshaped = True
            buffers[name] = old
        self.returned(reshaped)
        outputs = [output.clone() for output in outputs] if updates else outputs
        for old, new in updates:
            old.copy_(new)
        return outputs


class _ExplicitGradients(TorchFunctionMode):
    """Spells out the ways of steering autograd that torch.export would lose."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.data:
            data = args[0].detach()
            return data if func.__name__ == "__get__" else data.copy_(args[1].detach())
        if torch.is_inference_mode_enabled():
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        return func(*args, **kwargs or {})


class ImpossibleDraws(TorchFunctionMode):
    """Decides `if torch.rand([]) < 0.0`, which is how BART, OPT and Whisper skip no layers."""

    draw: Any = None
    never: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__bool__ and args[0] is self.never:
            return False
        result = func(*args, **kwargs or {})
        if func is torch.rand and result.ndim == 0:
            self.draw = result
        elif args and args[0] is self.draw:
            below = func in (torch.Tensor.lt, torch.Tensor.__lt__)
            impossible = below and isinstance(args[1], int | float) and args[1] <= 0
            self.draw, self.never = None, result if impossible else None
        return result


class _BoundedDraws(TorchFunctionMode):
    """`x.random_(low, high)` is the overload `from`, for which FX writes invalid Python."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.random_ and len(args) == 3 and args[2] is not None:
            return args[0].copy_(torch.randint_like(*args, **kwargs or {}))
        return func(*args, **kwargs or {})


def _tensors_in(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, Mapping | tuple | list):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(output):
        yield from _tensors_in([getattr(output, each.name) for each in dataclasses.fields(output)])
    elif output is not None and not _is_generation_cache(output):
        raise InvalidTypeError(
            f"the model returns a {type(output).__name__}",
            hint="return tensors, or tuples, dicts or dataclasses of them",
        )


def _is_generation_cache(output: Any) -> bool:
    """Whether this is Hugging Face's `past_key_values`, which training has no use for."""
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(output).__mro__)


@contextmanager
def borrowed(
    model: torch.nn.Module, example: Example, evaluating: bool = False
) -> Iterator[ModelSnapshot]:
    """Let `model` run, and then put back its objects and the random generators. To put back the
    elements of its tensors too, use `undoing_writes` or `backed_up`."""
    found = ModelSnapshot(model, *example.constants)
    try:
        # Not model.eval(), which some models override to fold their weights.
        for module in model.modules() if evaluating else ():
            module.training = False
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            warnings.catch_warnings(action="ignore"),
            whole_recurrent_layers(),
            control.handled_by(InlineBodies()),
        ):
            yield found
    finally:
        found.restore()


@contextmanager
def sizes_may_be_one() -> Iterator[None]:
    """By default PyTorch takes symbolic sizes to be 2 or more, and does not say when it matters."""
    with symbolic_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


def capture(model: torch.nn.Module, example: Example, evaluating: bool = False) -> ExportedProgram:
    """The trace of `model`, in its own mode or as it is when `evaluating`."""
    try:
        program, keeps_state = _located(model, example, evaluating)
    except DataDependenceError:
        if not (path := _path_of(model, example, evaluating)):
            raise
        program, keeps_state = _located(model, example, evaluating, path)
        refuse_coin_tosses(program.graph)
    if keeps_state and not any(weight.is_meta for weight in model.parameters()):
        with (
            borrowed(model, example, evaluating) as found,
            undoing_writes(tensor for _, tensor in found.tensors),
        ):
            whole = Flattened(model, example)
            run = whole.results_and_gradients if has_rules(program.graph) else whole.results
            refuse_state(
                model, run, example.tensors(), lambda: ModelSnapshot(model, *example.constants)
            )
    return program


def _path_of(model: torch.nn.Module, example: Example, evaluating: bool) -> Path:
    """The way that the example takes through the model's branches on tensors."""
    with (
        borrowed(model, example, evaluating) as found,
        undoing_writes(tensor for _, tensor in found.tensors),
        refusing_draws(),
    ):
        outcomes, inputs = Outcomes(), example.tensors()
        try:
            with outcomes, ImpossibleDraws():
                Flattened(model, example).results(inputs)
        except Error:
            raise
        except Exception as error:
            reason = next(iter(str(error).strip().splitlines()), "")
            raise InvalidValueError(
                f"the model does not run on the example: {type(error).__name__}: {reason}",
                where=line_of(error),
            ) from error
    return outcomes.found


def _located(
    model: torch.nn.Module, example: Example, evaluating: bool, path: Path | None = None
) -> tuple[ExportedProgram, bool]:
    """`_exported`, again if that is what it takes to keep `len` symbolic or to find a draw."""
    try:
        return _exported(model, example, evaluating, path)
    except LengthError:
        example.size_use.calls_len = True
        return _located(model, example, evaluating, path)
    except DrawError as error:
        if error.where:
            raise
        return _exported(model, example, evaluating, path, locate=True)


def _exported(
    model: torch.nn.Module,
    example: Example,
    evaluating: bool,
    path: Path | None,
    locate: bool = False,
) -> tuple[ExportedProgram, bool]:
    """The trace, and whether the model may keep anything from a call outside its weights."""
    dynamic = tuple(dict.fromkeys(each.axes, Dim.AUTO) for each in example.inputs)
    weights = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    with borrowed(model, example, evaluating) as found:
        refuse_tensor_hooks(found.tensors, spared=model.parameters())
        plain = [x for name, x in found.tensors if id(x) not in weights and name[-5:] != ".grad"]
        # The tracer hides some writes to such a tensor, and carries out others.
        keeps_state = bool(plain) or found.has_iterator

        def returned(reshaped: bool) -> None:
            nonlocal keeps_state
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                changes = found.changes()
            # The tracer has replaced the weights, and we have set the mode.
            keeps_state |= reshaped or any(
                id(holder.saved.get(key)) not in weights and not (evaluating and key == "training")
                for holder, key in changes
            )

        flattened = Flattened(model, example, returned, path)
        try:
            with (
                backed_up(plain),
                refusing_draws(locate),
                PackedSequences(can_branch=False).installed(),
            ):
                program = torch.export.export(
                    flattened, example.tensors(), dynamic_shapes=(dynamic,), strict=False
                )
        except Error:
            raise
        except Exception as error:
            raise untraceable(error) from None
    outline_bodies(program.graph_module)
    return program, keeps_state
