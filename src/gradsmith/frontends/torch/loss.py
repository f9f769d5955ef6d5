"""A PyTorch loss, a module or a function, as a graph of predictions and targets."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count, islice, product
from typing import Any

import torch

from gradsmith.errors import Error, InvalidTypeError, InvalidValueError, UnsupportedError
from gradsmith.frontends.torch.branches import Outcomes
from gradsmith.frontends.torch.dataflow import undoing_writes
from gradsmith.frontends.torch.frames import line_of
from gradsmith.frontends.torch.importer import import_model
from gradsmith.frontends.torch.snapshot import ModelSnapshot
from gradsmith.ir import Dim, Expr, Graph, IRModule, TensorType, Var, const, rewrite
from gradsmith.ir.counts import with_own_counts
from gradsmith.ir.dims import Atom, substitute, symbols_of
from gradsmith.ir.graph import is_call
from gradsmith.ops import op
from gradsmith.ops.branches import provided
from gradsmith.ops.primitives.guards import check_decision

_MOST_GUESSES = 125  # of the targets' types: all that there are for three targets
_LOSS_ARGS = "if its targets have other shapes or dtypes, give its arguments' types as loss_args"


class TorchLoss(torch.nn.Module):
    """`loss`, called with its arguments by name so that messages use the user's names for them."""

    def __init__(self, loss: Callable[..., Any]) -> None:
        super().__init__()
        self.loss, self.training = loss, False
        function = loss.forward if isinstance(loss, torch.nn.Module) else loss
        try:
            found = inspect.signature(function).parameters.values()
        except ValueError:  # written in C++
            raise InvalidTypeError(
                f"the parameters of {loss!r:.80} are not known",
                hint="wrap it, as in lambda predictions, targets: loss(predictions, targets)",
            ) from None
        self.arguments = [
            p for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        function = function.func if isinstance(function, partial) else function
        self.is_built_in = str(getattr(function, "__module__", "")).startswith("torch.")

    def forward(self, **tensors: torch.Tensor) -> torch.Tensor:
        value = self.loss(*tensors.values())
        if not isinstance(value, torch.Tensor):
            raise InvalidTypeError(f"a loss must give one tensor, not a {type(value).__name__}")
        return value

    def predictions_taken(self, available: int) -> int:
        """The user's own loss takes all. One of PyTorch's takes those before its `target`."""
        names = [p.name for p in self.arguments if p.default is p.empty]
        if not self.is_built_in:
            return available
        return min(available, names.index("target") if "target" in names else len(names))

    def inferred_targets(self, predictions: Sequence[Var]) -> tuple[Var, ...]:
        """Class labels where the loss takes integers and no floats, and else the first that fit."""
        if len(self.arguments) < len(predictions):
            raise InvalidTypeError(
                f"the loss must take backbone's {len(predictions)} predictions and then its "
                f"targets, but has {len(self.arguments)} parameters"
            )
        wanted = [p for p in self.arguments[len(predictions) :] if p.default is p.empty]
        choices = [
            [
                Var(p.name, type_)
                for type_ in _candidates(p, predictions[min(i, len(predictions) - 1)])
            ]
            for i, p in enumerate(wanted)
        ]
        for targets in islice(product(*choices), _MOST_GUESSES):
            if self._failure([*predictions, *targets], strict=True) is None and all(
                self._failure([*predictions, *_with_floats(targets, var)], strict=True)
                for var, options in zip(targets, choices, strict=True)
                if var.dtype == "int64" and len(options) > 1
            ):
                return targets
        # `graph` reports why the loss does not run on targets that are like the predictions.
        return tuple(options[min(2, len(options) - 1)] for options in choices)

    def _failure(self, args: Sequence[Var], strict: bool = False) -> Exception | None:
        """What the loss raises on an example. If `strict`, a warning of broadcasting counts."""
        example, found = _example(args), ModelSnapshot(self)
        try:
            with (
                torch.random.fork_rng(devices=[]),
                torch.inference_mode(False),
                torch.enable_grad(),
                undoing_writes(tensor for _, tensor in found.tensors),
                warnings.catch_warnings(action="ignore"),
                Outcomes(),
            ):
                if strict:
                    warnings.filterwarnings("error", "Using a target size")
                learns = self(**example).requires_grad
        except Exception as error:
            return error
        finally:
            found.restore()
        if learns:
            raise UnsupportedError(
                "the loss uses a tensor that requires a gradient, which a trainer would not update",
                hint="compute the loss in the model's forward and pass loss=None, or use gs.jit",
            )
        return None

    def graph(self, args: Sequence[Var]) -> Graph:
        """The loss as a function of variables with the types of `args`."""
        if error := self._failure(args):
            if isinstance(error, Error):
                raise error
            reason = next(iter(str(error).splitlines()), "")
            given = ", ".join(f"{var}: {var.type}" for var in args)
            raise InvalidValueError(
                f"the loss does not run on {given}: {type(error).__name__}: {reason}",
                where=line_of(error),
                hint=_LOSS_ARGS,
            ) from error
        sizes = dict.fromkeys(d for var in args for d in var.shape if not isinstance(d, int))
        names: dict[Dim, str] = {
            size: str(size) if str(size).isidentifier() else f"size_{number}"
            for number, size in enumerate(sizes)
        }
        dynamic = {var.name_hint: dict(enumerate(map(names.get, var.shape))) for var in args}
        return _closed(import_model(self, _example(args), dynamic), len(args))


def _candidates(parameter: inspect.Parameter, prediction: Var) -> Iterator[TensorType]:
    if isinstance(parameter.annotation, TensorType):
        yield parameter.annotation
        return
    shape = prediction.shape
    per_row = [shape[:-1], shape[:1] + shape[2:]]
    yield from (TensorType(each, "int64") for each in per_row)
    yield from (TensorType(each, prediction.dtype) for each in (shape, *per_row))


def _with_floats(targets: Sequence[Var], labels: Var) -> list[Var]:
    floats = Var(labels.name_hint, TensorType(labels.shape, "float32"))
    return [floats if var is labels else var for var in targets]


def _example(args: Sequence[Var]) -> dict[str, torch.Tensor]:
    """Values that suit any loss: floats inside (0, 1) and labels of 0. No two sizes are equal by
    chance, so that only the right shapes fit."""
    dims = [size for var in args for size in var.shape]
    free = (size for size in count(2) if size not in dims)
    sizes: dict[Atom, Dim] = dict(zip(symbols_of(dims), free, strict=False))
    while any(not isinstance(d, int) and int(substitute(d, sizes)) < 2 for d in dims):
        if max(map(int, sizes.values())) > 1 << 12:
            break
        sizes = {name: 2 * size + 1 for name, size in sizes.items()}  # for `seq - 1` and the like
    noise, example = torch.Generator().manual_seed(0), {}
    with torch.inference_mode(False):
        for var in args:
            shape = [int(substitute(size, sizes)) for size in var.shape]
            x = torch.full(shape, var.dtype == "bool", dtype=getattr(torch, var.dtype))
            is_real = x.is_floating_point()
            example[var.name_hint] = x.uniform_(0.1, 0.9, generator=noise) if is_real else x
    return example


def _closed(module: IRModule, arity: int) -> Graph:
    """The module's result with its weights as constants, and its demands on sizes moved from the
    arguments, where they would hide the logits from the fused cross entropy, to the result."""
    variables, result = module.graph("backbone")
    for name in (name for name, weight in module.weights.items() if weight.role == "state"):
        raise UnsupportedError(
            f"the loss changes its buffer {name.removeprefix('loss.')}",
            hint="compute the loss in the model's forward and pass loss=None, or use gs.jit",
        )
    weights: Mapping[Expr, Expr] = {
        var: const(module.weights[var.name_hint].array) for var in variables[arity:]
    }
    true = const(True)
    fits: Expr = true

    def lifted(node: Expr) -> Expr | None:
        nonlocal fits
        if not is_call(node, op.require):
            return None
        fits = op.require(fits, **node.attrs)
        return node.args[0]

    result = with_own_counts(rewrite(result, lifted, replace=weights))
    return Graph(
        variables[:arity], provided([] if fits is true else [check_decision(fits, 0)], result)
    )
