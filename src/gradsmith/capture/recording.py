"""The graph that a trace builds: its parameters, its checks, and the decisions that it rests on."""

from __future__ import annotations

import sys
import sysconfig
from collections.abc import Callable, Collection
from traceback import walk_stack
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch

from gradsmith.capture.evaluation import ExampleValues
from gradsmith.capture.python.bytecode import Author, author_of
from gradsmith.capture.python.observer import unobserved
from gradsmith.errors import Error, UnsupportedError
from gradsmith.frontends.torch.frames import current_line
from gradsmith.frontends.torch.sizes import TraceSizes
from gradsmith.ir import Array, Expr, Origin, TensorType, Var, const, located
from gradsmith.ir.dtypes import is_float
from gradsmith.ops import op
from gradsmith.ops.primitives.guards import check_decision

# The values that Python has taken from the graph so far, such as the outcomes of its branches.
Path: TypeAlias = tuple[Any, ...]

_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


class Recording:
    """`refuted` has the paths that compiled code has just found not to be this call's."""

    def __init__(self, seed: Callable[[], int], refuted: Collection[Path]) -> None:
        self.sizes = TraceSizes()
        self.evaluator = ExampleValues(self.sizes.example, self.sizes.counts.tied)
        self.checks: list[Expr] = []
        self.path: Path = ()
        self.lines: list[str | None] = []  # of the decisions
        self.seed: Var | None = None
        self.fixed: set[Expr] = set()  # the inputs whose values Python has taken as they are
        self.layers: list[str] = []  # the modules that are running
        self.refusal: Error | None = None
        self.definition: str | None = None  # the step's first line, for what no one line does
        self._draw_seed, self._refuted = seed, refuted
        self._inputs: set[Expr] = set()
        self._decided: dict[Expr, Any] = {}
        self._shared: dict[Any, Expr] = {}
        self._draws = 0

    def refuse(self, reason: str, hint: str | None = None) -> NoReturn:
        """Raise, and raise again at the end in case the function catches it."""
        message = f"gs.jit cannot compile this step: {reason}"
        self.refusal = self.refusal or UnsupportedError(message, hint=hint, where=self._line())
        raise self.refusal

    def _line(self) -> str | None:
        """The innermost line of the step that is the user's own, or failing that a library's."""
        lines = []
        for frame, number in walk_stack(sys._getframe()):
            module = frame.f_globals.get("__name__")
            if module == f"{__package__}.function":
                break
            if author_of(module) is Author.PROGRAM:
                lines.append(f"{frame.f_code.co_filename}:{number}")
        own = [each for each in lines if not each.startswith(_INSTALLED)]
        return next(iter(own or lines), self.definition or current_line())

    def origin(self, name: str = "") -> Origin:
        file, _, line = (current_line() or ":0").rpartition(":")
        return Origin(name, self.layers[-1] if self.layers else "", file, int(line))

    def parameter(self, name: str, type_: TensorType, example: Callable[[], Array]) -> Var:
        var = Var(name, type_)
        self.evaluator.inputs[var] = example
        return var

    def number(self, name: str, value: Any, dtype: str) -> Var:
        var = self.parameter(name, TensorType((), dtype), lambda: np.array(value, dtype))
        self._inputs.add(var)
        return var

    def new_key(self) -> Expr:
        """A key by the order of the draws, so that all paths agree up to where they part."""
        if self.seed is None:
            self.seed = self.parameter("seed", TensorType((), "int64"), self._seed_array)
        self._draws += 1
        key: Expr = op.random.fold_in(self.seed, const(self._draws, "int64"))
        return key

    def _seed_array(self) -> Array:
        return np.array(self._draw_seed(), np.int64)

    def shared(self, key: Any, make: Callable[[], Expr]) -> Expr:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def size(self, value: Any) -> Expr:
        if isinstance(value, torch.SymFloat):
            return self.sizes.real(value)
        return self.shared(str(value), lambda: op.dim_value(self.sizes.dim(value), "int64"))

    def decide(self, value: Expr, likely: bool | None = None) -> Any:
        """The elements of `value` in this call, as Python has them. Later calls check for them.

        A `likely` outcome is taken on trust until the check fails, which spares computing it now.
        """
        if value not in self._decided:
            with unobserved():  # it may compile, and LLVM's bindings are no part of the step
                self._decided[value] = self._decision(value, likely)
        return self._decided[value]

    def _decision(self, value: Expr, likely: bool | None) -> Any:
        found = self.evaluator.value_of(value) if likely is None else np.asarray(likely)
        if value in self._inputs:  # the guards can tell, before the call
            self.fixed.add(value)
            return found.item()
        # Native code may round otherwise, and it has the last word.
        if (*self.path, found.tobytes()) in self._refuted:
            if value.dtype != "bool" or found.size != 1:
                self.refuse("Python takes a value that varies with rounding from a tensor")
            found = np.asarray(~found)
        with located(self.origin()):
            expected = const(found, value.dtype)
            same = op.equal(op.reshape(value, found.shape), expected)
            if is_float(value.dtype) and np.isnan(found).any():
                same = same | (op.isnan(op.reshape(value, found.shape)) & op.isnan(expected))
            self.checks.append(check_decision(op.all(same), len(self.path)))
        self.path += (found.tobytes(),)
        self.lines.append(current_line())
        return found.tolist()
