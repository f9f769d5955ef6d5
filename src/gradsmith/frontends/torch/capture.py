"""Tracing a model with torch.export, without changing it."""

import dataclasses
import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as symbolic_config
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from gradsmith.errors import Error, InvalidTypeError, UnsupportedError
from gradsmith.frontends.torch.examples import Example

PREFIX = "model."  # what `Flattened` adds to the names of weights and layers
_PLAIN_OPS = "say what it does with plain ops and detach(), or remove it"


class Flattened(torch.nn.Module):
    """`model` as a function from tensors to a list of tensors."""

    def __init__(self, model: torch.nn.Module, example: Example, reassigned: set[str]) -> None:
        super().__init__()
        self.model, self.arguments = model, example.arguments
        # Not the set itself, because export undoes changes to the attributes that it can see.
        self.note_reassigned = reassigned.add

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = self.arguments(tensors)
        held = [
            (f"{path}.{name}", module, name, tensor)
            for path, module in self.model.named_modules(prefix=PREFIX[:-1])
            for name, tensor in (*module._buffers.items(), *vars(module).items())
            if isinstance(tensor, torch.Tensor)
        ]
        with _ExplicitGradients(), _ImpossibleDraws():
            outputs = list(_tensors_in(self.model(*args, **kwargs)))
        _refuse_custom_gradients(outputs)

        # torch.export drops an assignment such as `self.mean = ...` in any module but the root.
        updates = []
        for path, module, name, old in held:
            if (new := getattr(module, name, None)) is old:
                continue
            if name in module._buffers and torch.is_tensor(new) and new.shape == old.shape:
                updates.append((old, new.detach().clone()))
                module._buffers[name] = old
            else:
                self.note_reassigned(path)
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
        if func is torch.Tensor.register_hook:
            raise UnsupportedError("the model hooks a tensor's gradient", hint=_PLAIN_OPS)
        if torch.is_inference_mode_enabled():
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        return func(*args, **kwargs or {})


class _ImpossibleDraws(TorchFunctionMode):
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


def _refuse_custom_gradients(outputs: list[torch.Tensor]) -> None:
    """A trace has only the forward of an autograd.Function, whose gradient may well differ."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen, custom = {None}, set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
            if isinstance(node, BackwardCFunction):
                custom.add(type(node).__name__.removesuffix("Backward"))
    if "CheckpointFunction" in custom:
        raise UnsupportedError("the model uses reentrant checkpoints", hint="use_reentrant=False")
    if custom:
        raise UnsupportedError(
            f"the model has its own backward rules, in {', '.join(sorted(custom))}",
            hint=_PLAIN_OPS,
        )


@contextmanager
def borrowed(model: torch.nn.Module, evaluating: bool = False) -> Iterator[None]:
    """Let `model` run, and then put back its attributes, modes and PyTorch's random state."""
    modules = list(model.modules())
    tables = [vars(module) for module in modules]
    tables += [table for module in modules for table in (module._parameters, module._buffers)]
    saved = [dict(table) for table in tables]
    try:
        # Not model.eval(), which some models override to fold their weights.
        for module in modules if evaluating else ():
            module.training = False
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        for table, entries in zip(tables, saved, strict=True):
            table.clear()
            table.update(entries)


@contextmanager
def sizes_may_be_one() -> Iterator[None]:
    """By default PyTorch takes symbolic sizes to be 2 or more, and does not say when it matters."""
    with symbolic_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


def capture(model: torch.nn.Module, example: Example, evaluating: bool = False) -> ExportedProgram:
    """The trace of `model`, in its own mode or as it is when `evaluating`."""
    dynamic = tuple(dict.fromkeys(each.axes, Dim.AUTO) for each in example.inputs)
    reassigned: set[str] = set()
    flattened = Flattened(model, example, reassigned)
    with borrowed(model, evaluating):
        try:
            program = torch.export.export(
                flattened, example.tensors(), dynamic_shapes=(dynamic,), strict=False
            )
        except Error:
            raise
        except Exception as error:
            reason = next(iter(str(error).strip().splitlines()), "")
            raise UnsupportedError(
                f"torch.export cannot trace the model: {type(error).__name__}: {reason}",
                where=_place_in_model(error),
                hint="the model must run on the example, at any batch size, and its control flow "
                "must not depend on the values of tensors",
            ) from error
    placeholders = (node for node in program.graph.nodes if node.op == "placeholder")
    for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
        if node.users and spec.target in reassigned:
            raise UnsupportedError(
                f"the model carries {spec.target.removeprefix(PREFIX)} from one call to the next",
                hint="make it a buffer of a fixed shape, or an input",
            )
    return program


def _place_in_model(error: Exception) -> str | None:
    assert error.__traceback__
    for frame in reversed(inspect.getinnerframes(error.__traceback__, context=0)):
        package = frame.frame.f_globals.get("__name__", "torch").partition(".")[0]
        if package not in ("torch", "gradsmith", "contextlib"):
            return f"{frame.filename}:{frame.lineno}"
    return None
