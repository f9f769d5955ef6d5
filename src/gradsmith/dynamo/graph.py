"""A compiled graph: its variants, and what a call does around the native code."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import torch
from torch import fx
from torch.autograd import forward_ad

from gradsmith.capture.function import MOST_PATHS, _tracing
from gradsmith.capture.ports import extent
from gradsmith.capture.recording import Path
from gradsmith.dynamo.function import NativeFunction
from gradsmith.dynamo.interpreter import refusal
from gradsmith.dynamo.native import Sizes
from gradsmith.dynamo.trace import GraphOutput, GraphTrace, sizes_in
from gradsmith.dynamo.views import Size
from gradsmith.errors import DecisionError, Error, ShapeError
from gradsmith.ir import Shape
from gradsmith.ir.dims import substitute
from gradsmith.ir.unify import Match, solve_dims
from gradsmith.runtime.memory import Memory

_KEPT_VARIANTS = 64
_KEPT_SHAPES = 64


class CompiledGraph:
    """Dynamo has checked a call's types. A variant assumes more: about sizes, and about values."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self._memory = module, Memory()
        self._held = [*module.parameters(), *module.buffers()]
        self._variants: list[_Variant] = []

    def __call__(self, *args: Any) -> Any:
        inputs = [*args, *self._held]
        shapes, key = tuple(map(sizes_in, inputs)), cache(_draw_key)
        refuted: set[Path] = set()
        known = iter(self._variants)
        while True:
            variant = next(known, None) or self._new_variant(inputs, key, refuted)
            if (sizes := variant.sizes(shapes)) is None or variant.is_among(refuted):
                continue
            try:
                return variant.run(inputs, sizes, key)
            except DecisionError as error:
                refuted.add(variant.path[: error.number + 1])
            if len(refuted) >= MOST_PATHS:
                reason = f"an op takes a number that has had {MOST_PATHS} different values"
                raise refusal(reason, None, variant.line)

    def _new_variant(
        self, inputs: Sequence[Any], key: Callable[[], int], refuted: Collection[Path]
    ) -> "_Variant":
        def traced(is_symbolic: bool) -> _Variant:
            trace = GraphTrace(self._module, key, refuted)
            with _tracing:
                trace.run(inputs, is_symbolic)
            return _Variant(trace, self._memory)

        variant = None
        with suppress(Error):  # some ops take only fixed sizes
            variant = traced(is_symbolic=True)
        if variant is None or variant.sizes(tuple(map(sizes_in, inputs))) is None:
            variant = traced(is_symbolic=False)
        self._variants = [variant, *self._variants[: _KEPT_VARIANTS - 1]]
        return variant


class _Variant:
    def __init__(self, trace: GraphTrace, memory: Memory) -> None:
        self.path, self.line = trace.recording.path, trace.line
        self.sizes = lru_cache(_KEPT_SHAPES)(self._sizes)
        self._function = NativeFunction(trace, memory)
        self._shapes, self._outputs, self._writes = trace.shapes, trace.outputs, trace.writes
        self._conditions = list(trace.recording.sizes.conditions.values())
        self._names = {position: port.place.path for position, port in trace.ports.items()}
        self._grad_mode = trace.grad_mode

    def is_among(self, refuted: Collection[Path]) -> bool:
        return any(self.path[: len(path)] == path for path in refuted)

    def _sizes(self, shapes: Sequence[Shape]) -> Sizes | None:
        """The value of each symbol for inputs of `shapes`, if they fit."""
        pairs = zip(self._shapes, shapes, strict=True)
        try:
            sizes = solve_dims([Match("input", mine, tuple(given)) for mine, given in pairs])
        except ShapeError:
            return None
        return sizes if all(substitute(each, sizes) >= 0 for each in self._conditions) else None

    def run(self, inputs: Sequence[Any], sizes: Sizes, key: Callable[[], int]) -> tuple[Any, ...]:
        if forward_ad._current_level >= 0:
            raise refusal("forward-mode differentiation", "use torch.func.jvp in gs.jit", self.line)
        if self._writes:
            self._require_apart(inputs)
        tensors = [inputs[position] for position in self._function.positions]
        if self._function.draws:
            tensors.append(torch.tensor(key(), device="cpu"))
        values = [*inputs, *self._function(sizes, tensors)]
        for target, source, is_tracked in self._writes:
            with torch.set_grad_enabled(is_tracked):
                values[target].copy_(values[source])
        torch.set_grad_enabled(self._grad_mode)
        return tuple(_output(each, values, sizes) for each in self._outputs)

    def _require_apart(self, inputs: Sequence[Any]) -> None:
        """An input that is written must not be seen through another, which would miss that."""
        written = {write.target for write in self._writes}
        spans = sorted((*extent(inputs[n]), n) for n in self._names if inputs[n].numel())
        for index, (_, end, first) in enumerate(spans):
            for start, _, second in (spans[n] for n in range(index + 1, len(spans))):
                if start >= end:
                    break
                if first in written or second in written:
                    raise refusal(
                        f"{self._names[first]} and {self._names[second]} overlap, "
                        "and one is written",
                        "take the view inside the compiled function, or clone() it",
                        self.line,
                    )


def _output(output: Any, values: Sequence[Any], sizes: Sizes) -> Any:
    if not isinstance(output, GraphOutput):
        return output.at(sizes) if isinstance(output, Size) else output
    value = values[output.source]
    for step in output.steps:
        value = step.replay(value, sizes)
    return value.item() if output.is_number else value


def _draw_key() -> int:
    """A call's key for random numbers. A trace may ask for it, and must not see the draw."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
