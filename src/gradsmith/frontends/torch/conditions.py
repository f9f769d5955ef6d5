"""Keeping the conditions on sizes that a trace relies on, and lifting those it does not need.

PyTorch and Hugging Face often take a short cut at size 1, so a trace at a larger size excludes 1
although it is right there too. A last batch of one row must work, so we find out by running both.
"""

from collections.abc import Mapping
from functools import cache, reduce

import torch

from gradsmith.frontends.torch.capture import Flattened, borrowed
from gradsmith.frontends.torch.examples import Example
from gradsmith.frontends.torch.sizes import holds
from gradsmith.frontends.torch.trace import Trace
from gradsmith.ir import Dim, Expr
from gradsmith.ir.dims import Atom, dim_max, dim_min, symbols_of
from gradsmith.ops.primitives.markers import require


def allow_size_one(
    trace: Trace, model: torch.nn.Module, example: Example, evaluating: bool
) -> None:
    """Let each condition pass at size 1, and so at 0, if the trace is still the model there."""

    @cache
    def agrees(ones: frozenset[str]) -> bool:
        with borrowed(model, evaluating), torch.inference_mode(False), torch.enable_grad():
            return _same_results(trace, Flattened(model, example), example.tensors(ones))

    conditions = trace.sizes.conditions
    for text, margin in list(conditions.items()):
        names = symbols_of([margin])
        ones: dict[Atom, Dim] = dict.fromkeys(names, 1)
        if not names or not (holds(margin, ones) or agrees(frozenset(map(str, names)))):
            continue
        if len(names) == 1 and holds(margin, {names[0]: names[0].dim + 2}):
            del conditions[text]
        elif not holds(margin, ones):
            conditions[text] = dim_max(margin, reduce(dim_min, (1 - name.dim for name in names)))


def _same_results(trace: Trace, model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> bool:
    noise = torch.Generator().manual_seed(0)
    for x in inputs:
        if x.is_floating_point() and not x.any():  # zeros would hide most differences
            x.uniform_(generator=noise)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    try:
        with torch.random.fork_rng(devices=[]):
            traced = trace.run(inputs)
        expected = torch.func.functional_call(model, buffers, inputs)
        # Flattened, because an axis that squeeze() drops only at size 1 is better kept.
        torch.testing.assert_close(
            [y.flatten() for y in traced], [y.flatten() for y in expected], rtol=1e-4, atol=1e-5
        )
    except Exception:  # either one may refuse the size, with any error
        return False
    return True


def required(x: Expr, conditions: Mapping[str, Dim]) -> Expr:
    """`x`, provided that the conditions hold."""
    for text, margin in conditions.items():
        names = symbols_of([margin])
        found = " and ".join(f"{name} is {{}}" for name in names)
        message = f"the imported model needs {text}, but {found}"
        x = require(x, margin, message, [name.dim for name in names])
    return x
