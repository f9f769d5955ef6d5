"""Ops that PyTorch cannot run on fake tensors of symbolic sizes, and twins of them that it can.

A trace calls the twin, which has the op's arguments and its converter.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

from gradsmith.frontends.torch.converters.complex import COMPLEX_CONVERTERS
from gradsmith.frontends.torch.converters.registry import CONVERTERS, converter_for

TWINS = "gradsmith_aten"
_LENGTHS = re.compile(r"\bint(\S* (?:length|\w+_lengths)\b)")
_library: Any = torch.library.Library(TWINS, "DEF")  # type: ignore[no-untyped-call]
_redispatch: Any = torch.overrides.redispatch_function


def _like_input(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.clone()


def _like_losses(log_probs: torch.Tensor, *rest: Any) -> torch.Tensor:
    is_reduced = len(rest) < 5 or rest[4]
    return log_probs.sum() if is_reduced else log_probs.sum((0, -1))


def _like_signal(spectra: torch.Tensor, size: int, *rest: Any) -> torch.Tensor:
    defaults: Any = None, None, None, True, False, None, None, False
    hop, _, _, center, _, _, length, is_complex = rest + defaults[len(rest) :]
    if length is None:
        length = (hop or size // 4) * (spectra.shape[-1] - 1) + (size % 2 if center else size)
    first = (spectra if is_complex else spectra.real)[..., 0, :1]
    return first.expand(*spectra.shape[:-2], length).clone()


def _run(original: Any, alike: Callable[..., torch.Tensor], *args: Any) -> Any:
    return (alike if any(isinstance(x, FakeTensor) for x in args) else original)(*args)


def _twin(name: str, alike: Callable[..., torch.Tensor]) -> Any:
    """`alike` gives a tensor of the result's type, which requires a gradient if that would."""
    packet = getattr(torch.ops.aten, name)
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    # A call takes the first overload that fits, and a tensor fits for a number too.
    for original in sorted(overloads, key=lambda each: -str(each._schema).count("Tensor ")):
        if original._schema.is_mutable:
            continue
        schema = str(original._schema).removeprefix("aten::").replace("Tensor self", "Tensor input")
        _library.define(_LENGTHS.sub(r"SymInt\1", schema))
        full_name = schema.partition("(")[0]
        _library.impl(full_name, partial(_run, original, alike), "CompositeImplicitAutograd")
        for table in (CONVERTERS, COMPLEX_CONVERTERS):
            if converter := converter_for(original, table):
                table[f"{TWINS}::{full_name}"] = converter
    return getattr(getattr(torch.ops, TWINS), name)


_ALIKE: dict[str, Callable[..., torch.Tensor]] = {
    "ctc_loss": _like_losses,
    "istft": _like_signal,
    "fake_quantize_per_tensor_affine": _like_input,
    "fake_quantize_per_channel_affine": _like_input,
    "_fake_quantize_learnable_per_tensor_affine": _like_input,
    "_fake_quantize_learnable_per_channel_affine": _like_input,
}
SURROGATES = {getattr(torch, name): _twin(name, alike) for name, alike in _ALIKE.items()}


class Surrogates(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.ctc_loss:
            with self:
                return _redispatch(func, types, args, kwargs or {})
        return SURROGATES.get(func, func)(*args, **kwargs or {})
