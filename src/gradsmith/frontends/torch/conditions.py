"""Keeping the conditions on sizes that a trace relies on, and lifting those it does not need.

PyTorch and Hugging Face often take a short cut at size 1, so a trace at a larger size excludes 1
although it is right there too. A last batch of one row must work, so we find out by running both.
"""

from collections.abc import Mapping
from functools import cache, partial, reduce
from typing import TypeAlias

import torch

from gradsmith.frontends.dynamic import BATCH
from gradsmith.frontends.torch.capture import Flattened, borrowed
from gradsmith.frontends.torch.dataflow import undoing_writes
from gradsmith.frontends.torch.examples import Example
from gradsmith.frontends.torch.reads import watched
from gradsmith.frontends.torch.sizes import holds
from gradsmith.frontends.torch.trace import Trace
from gradsmith.ir import Dim, Expr, Origin, Var, located
from gradsmith.ir.dims import Atom, Symbol, dim_max, dim_min, symbols_of
from gradsmith.ops.primitives.markers import require

# Up to here, a size or one derived from it (such as `seq - 1`) may well be 1.
_SMALL = 3
_SHORT = 16  # what the example's other sizes are thinned to, since a long run shows no more

# By the shapes of the inputs. None stands for an error or a NaN, which no model can agree with.
TracedResults: TypeAlias = dict[tuple[torch.Size, ...], list[torch.Tensor] | None]


class _AsItIs(Flattened):
    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return self.results(tensors)  # real tensors need none of what an export does


def is_faithful(
    trace: Trace,
    model: torch.nn.Module,
    example: Example,
    evaluating: bool,
    inputs: tuple[torch.Tensor, ...],
    known: TracedResults | None = None,
) -> bool:
    """Whether the trace and the model give the same results for `inputs`.

    `known` holds what the same program gave for earlier inputs, and gains these.
    """
    known, shapes = {} if known is None else known, tuple(x.shape for x in inputs)
    if shapes in known and known[shapes] is None:
        return False
    noise = torch.Generator().manual_seed(0)
    for x in inputs:
        if x.is_floating_point() and not x.any():  # zeros would hide most differences
            x.uniform_(generator=noise)
    with borrowed(model, example, evaluating) as found:
        held = [tensor for _, tensor in found.tensors]
        if shapes not in known:
            known[shapes] = _traced_results(trace, inputs, held)
        traced = known[shapes]
        return traced is not None and _gives(traced, _AsItIs(model, example), inputs, held)


def allow_small_sizes(
    trace: Trace, model: torch.nn.Module, example: Example, evaluating: bool, known: TracedResults
) -> None:
    """Let each condition pass at the small sizes where the trace is still the model."""

    agrees_on = partial(is_faithful, trace, model, example, evaluating, known=known)

    @cache
    def agrees(names: tuple[Symbol, ...], size: int) -> bool:
        inputs = example.tensors({str(name): size for name in names})
        sizes = trace.sizes.example | dict.fromkeys(names, size)
        short: dict[Atom, Dim] = {name: min(int(n), _SHORT) for name, n in sizes.items()}
        is_alike = all(holds(x, short) == holds(x, sizes) for x in conditions.values())
        # Thinning may leave a model nothing to work on, such as no label.
        if short != sizes and is_alike and agrees_on(_thinned(inputs, example)):
            return True
        return agrees_on(inputs)

    conditions = trace.sizes.conditions
    for text, margin in list(conditions.items()):
        names = tuple(symbols_of([margin]))
        larger: dict[Atom, Dim] = {name: name.dim + _SMALL + 1 for name in names}
        if text in trace.sizes.firm or not holds(margin, larger):
            continue  # a true limit, not a short cut
        # Each dimension small while the others are as in the example, and then all together.
        groups = dict.fromkeys([*((name,) for name in names), names])
        failing = [
            (group, size)
            for group in groups
            for size in range(1, _SMALL + 1)
            if not holds(margin, trace.sizes.example | dict.fromkeys(group, size))
        ]
        harmless = [case for case in failing if agrees(*case)]
        if len(names) == 1 and harmless == failing:
            del conditions[text]
            continue
        for group, size in [*harmless, *(((name,), 0) for name in names if name.name == BATCH)]:
            distances = [d for name in group for d in (name.dim - size, size - name.dim)]
            conditions[text] = dim_max(conditions[text], reduce(dim_min, distances))


def _thinned(inputs: tuple[torch.Tensor, ...], example: Example) -> tuple[torch.Tensor, ...]:
    """Evenly, so that padding at either end stays in."""
    thinned = []
    for x, given in zip(inputs, example.inputs, strict=True):
        for axis in given.axes:
            count = min(x.shape[axis], _SHORT)
            rows = torch.arange(count, device=x.device) * (x.shape[axis] - 1) // max(count - 1, 1)
            x = x.index_select(axis, rows)
        thinned.append(x.clone())
    return tuple(thinned)


def _traced_results(
    trace: Trace, inputs: tuple[torch.Tensor, ...], held: list[torch.Tensor]
) -> list[torch.Tensor] | None:
    try:
        with torch.random.fork_rng(devices=[]), undoing_writes(held):
            results = [y.detach().clone() for y in trace.run(inputs)]
        return None if any(y.isnan().any() for y in results) else results
    except Exception:  # it may refuse the size, with any error
        return None


def _gives(
    traced: list[torch.Tensor],
    model: torch.nn.Module,
    inputs: tuple[torch.Tensor, ...],
    held: list[torch.Tensor],
) -> bool:
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    try:
        with undoing_writes(held), watched():
            expected = [y.clone() for y in torch.func.functional_call(model, buffers, inputs)]
        if len(traced) != len(expected):  # a list of a tensor's rows is traced as that tensor
            traced, expected = ([torch.cat([y.flatten() for y in ys])] for ys in (traced, expected))
        # Flattened, because an axis that squeeze() drops only at size 1 is better kept.
        torch.testing.assert_close(
            [y.flatten() for y in traced], [y.flatten() for y in expected], rtol=1e-4, atol=1e-5
        )
    except Exception:  # the model too may refuse the size
        return False
    return True


def required(source: Var, conditions: Mapping[str, Dim]) -> Expr:
    """The input `source`, provided that the conditions hold."""
    x: Expr = source
    for text, margin in conditions.items():
        names = symbols_of([margin])
        found = " and ".join(f"{name} is {{}}" for name in names)
        message = f"the imported model needs {text}, but {found}"
        with located(Origin(source.name_hint)):
            x = require(x, margin, message, [name.dim for name in names])
    return x
