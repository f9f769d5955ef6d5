"""`torch.cond`, `scan` and `while_loop` in a step. Each body runs once, on stand-ins."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any
from unittest.mock import patch

import torch
from torch.utils import _pytree as pytree

from gradsmith.capture.autograd import Autograd
from gradsmith.capture.numbers import Number
from gradsmith.capture.python.observer import unobserved
from gradsmith.capture.tensors import Tensors
from gradsmith.errors import Error
from gradsmith.frontends.bodies import TracedBody
from gradsmith.frontends.torch import control
from gradsmith.frontends.torch.packing import PackedSequences
from gradsmith.frontends.torch.recurrence import whole_recurrent_layers
from gradsmith.ir import Expr, Type, Var, located
from gradsmith.ir.dtypes import is_float
from gradsmith.ops import op

_CHANGES = "a body of a loop or a branch changes a tensor that it did not make"
_DECIDES = "Python takes a value from a tensor in a body of a loop or a branch"
_RETURN_IT = "return the new value instead"


class ControlFlow:
    """The methods take what PyTorch's higher-order ops do."""

    def __init__(self, tensors: Tensors, autograd: Autograd) -> None:
        self._tensors, self._autograd, self._recording = tensors, autograd, tensors.recording

    @contextmanager
    def installed(self) -> Iterator[None]:
        """A block in which loops, branches and recurrent layers are traced whole."""
        with (
            control.handled_by(self),
            whole_recurrent_layers(),
            PackedSequences(can_branch=True).installed(),
        ):
            yield

    def cond(self, predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
        if not torch.is_tensor(predicate):  # of sizes, or of a number that Python has
            return (if_true if predicate else if_false)(*operands)
        given: list[Any] = []
        first, second = (self._tracer(each, [], operands, given) for each in (if_true, if_false))
        with self._converting("torch.cond"):
            values = control.cond(self._values([predicate])[0], first, second, [])
            if pytree.tree_structure(given[0]) != pytree.tree_structure(given[1]):
                self._recording.refuse("the branches of torch.cond return different structures")
        return self._like(given[0], iter(values))

    def scan(self, combine: Any, first: Any, xs: Any, additional_inputs: Sequence[Any] = ()) -> Any:
        given: list[Any] = []
        fakes = self._fakes(xs)
        with self._tensors.faking():
            length, slices = fakes[0].shape[0], [x.new_empty(x.shape[1:]) for x in fakes]
        tracer = self._tracer(combine, [*self._fakes(first), *slices], additional_inputs, given)
        with self._converting("scan"):
            values = control.scan(tracer, self._values(first), self._values(xs))
        leaves, structure = pytree.tree_flatten(given[0])
        with self._tensors.faking():
            stacked = [
                y if y is None else torch.empty((length, *y.shape), dtype=y.dtype)
                for y in leaves[len(first) :]
            ]
        like = pytree.tree_unflatten([*leaves[: len(first)], *stacked], structure)
        return self._like(like, iter(values))

    def while_loop(self, condition: Any, body: Any, first: Any, captures: Sequence[Any]) -> Any:
        given: list[Any] = []
        # An integer is carried as a tensor, and is a number again at the end.
        start = [x if torch.is_tensor(x) else torch.as_tensor(x) for x in first]
        test = self._tracer(condition, self._fakes(start), captures, [])
        advance = self._tracer(body, self._fakes(start), captures, given)
        with self._converting("while_loop"):
            values = control.while_loop(test, advance, self._values(start))
        leaves, structure = pytree.tree_flatten(self._like(given[0], iter(values)))
        pairs = zip(leaves, first, strict=True)
        final = [x if torch.is_tensor(old) else self._tensors.item(x) for x, old in pairs]
        return pytree.tree_unflatten(final, structure)

    @contextmanager
    def _converting(self, name: str) -> Iterator[None]:
        try:
            with located(self._recording.origin(name)):
                yield
        except Error as error:
            if error is self._recording.refusal:
                raise
            self._recording.refuse(f"in {name}, {error.message}", error.hint)

    def _fakes(self, tree: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, lambda x: self._tensors.of(x).fake, tree)

    def _values(self, tensors: Iterable[torch.Tensor]) -> list[Expr]:
        return [self._tensors.of(x).handle.use() for x in tensors]

    def _like(self, fakes: Any, values: Iterator[Expr]) -> Any:
        def made(fake: torch.Tensor) -> torch.Tensor:
            tensor = self._tensors.made(next(values), fake)
            return tensor if torch.is_grad_enabled() else tensor.detach()

        return pytree.tree_map_only(torch.Tensor, made, fakes)

    def _tracer(
        self, function: Any, carried: Sequence[Any], captures: Sequence[Any], given: list[Any]
    ) -> control.Tracer:
        """`function` of tensors like `carried`, then `captures`. Its fakes go to `given`."""
        tensors = self._tensors

        def traced(*params: Var) -> list[Expr]:
            values = params[1:]
            with self._inside(params):
                args = list(map(tensors.made, values, carried))
                result = function(*args, *captures)
            result = pytree.tree_map_only((Number, bool, int, float), torch.as_tensor, result)
            if any(tensors.of(x).read() is not old for x, old in zip(args, values, strict=True)):
                self._recording.refuse(_CHANGES, _RETURN_IT)
            given.append(self._fakes(result))
            return self._values(x for x in pytree.tree_leaves(result) if x is not None)

        return partial(self._body, traced)

    @contextmanager
    def _inside(self, params: Sequence[Var]) -> Iterator[None]:
        """A block in which a body runs. The first of a loop's `params` counts the steps."""
        recording, count = self._recording, len(self._recording.checks)
        refuse = partial(recording.refuse, _DECIDES, "choose with torch.where or torch.cond")
        recording.evaluator.inputs.update(dict.fromkeys(params, refuse))
        for var in (each for each in params if is_float(each.dtype)):
            self._tensors.leaves.assume_tracked(var)
        outer_key = recording.new_key

        def new_key() -> Expr:
            return reduce(op.random.fold_in, params[:1], outer_key())

        with patch.object(recording, "new_key", new_key):
            yield
        if len(recording.checks) > count:  # it would be tested even if the body did not run
            refuse()

    def _body(self, traced: Callable[..., list[Expr]], types: Iterable[Type]) -> TracedBody:
        """What a tensor from outside holds stays outside, where its gradient is looked for."""
        tensors, sites = self._tensors, self._autograd.rules.sites.all
        with unobserved():
            before = {each: each.plain.read() for each in tensors}
            stored = {port: port.storage.read() for port in tensors.ports.all}
        rules = len(sites)

        def outer() -> list[Expr]:
            changed = any(x.plain.read() is not old for x, old in before.items())
            if changed or any(
                x.storage.read() is not stored.get(x, x.var) for x in tensors.ports.all
            ):
                self._recording.refuse(_CHANGES, _RETURN_IT)
            if len(sites) > rules:
                self._recording.refuse("a body of a loop or a branch has its own backward rule")
            return [each.read() for each in tensors if each.port is not None or each in before]

        body = TracedBody(traced, types, outer)
        tensors.forget_all_but(before)
        return body
