"""Packed sequences in a trace: a layer runs on the padded batch, with the length of each row.

The packed data are a selection from that batch, so a program may read or change them as it likes.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from gradsmith.frontends.torch.converters.recurrent import CELLS, RAGGED
from gradsmith.frontends.torch.patching import in_this_thread
from gradsmith.frontends.torch.recurrence import fake_results

_SHORTER = (
    "no row is as long as the padded batch, so pad_packed_sequence would give a shorter one: "
    "pass it total_length, or cut the batch to its longest row"
)
_NAMESPACE, _NAME = RAGGED.split("::")
_library: Any = torch.library.Library(_NAMESPACE, "DEF")  # type: ignore[no-untyped-call]
_library.define(
    f"{_NAME}(Tensor x, Tensor lengths, str kind, Tensor[] starts, Tensor[] weights, bool biased, "
    "int layers, float rate, bool training, bool both_ways) -> Tensor[]",
    tags=[torch.Tag.nondeterministic_seeded],
)
_ragged = getattr(getattr(torch.ops, _NAMESPACE), _NAME).default


def _ragged_kernel(x: Tensor, lengths: Tensor, kind: str, starts: Any, *rest: Any) -> list[Tensor]:
    """It runs when a trace is compared with its model."""
    packed, start = pack_padded_sequence(x, lengths), starts if kind == "lstm" else starts[0]
    data, *finals = getattr(torch, kind)(packed.data, packed.batch_sizes, start, *rest)
    return [pad_packed_sequence(packed._replace(data=data), total_length=len(x))[0], *finals]


def _ragged_fake(x: Tensor, _: Tensor, kind: str, starts: Any, weights: Any, *rest: Any) -> Any:
    return fake_results(x, starts, weights, both_ways=rest[-1])


_library.impl(_NAME, _ragged_kernel, "CompositeExplicitAutograd")
torch.library.register_fake(_ragged, _ragged_fake, lib=_library)


class _Packing(NamedTuple):
    batch_sizes: Tensor
    lengths: Tensor
    live: Tensor  # (time, batch): whether that step is within the row

    def padded(self, data: Tensor, fill: float = 0.0) -> Tensor:
        whole = data.new_full((*self.live.shape, *data.shape[1:]), fill)
        return whole.index_put((self.live,), data)


class PackedSequences:
    """The packed sequences of one trace. Unless it `can_branch`, one graph serves every call."""

    def __init__(self, can_branch: bool) -> None:
        self._can_branch = can_branch
        self._packings: dict[int, _Packing] = {}  # by the id of their batch sizes
        self._lengths: Tensor | None = None  # while a layer runs on a packed sequence

    def installed(self) -> AbstractContextManager[None]:
        replacements: list[tuple[Any, str, Callable[..., Any]]] = [
            (torch._VF, "_pack_padded_sequence", self._pack),
            (torch._VF, "_pad_packed_sequence", self._pad),
            *((torch._VF, kind, partial(self._layers, kind)) for kind in CELLS),
            *((layer, "forward", self._forward) for layer in (nn.RNN, nn.GRU, nn.LSTM)),
        ]
        return in_this_thread(replacements)

    def _pack(self, _: Any, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        fits = ((lengths > 0) & (lengths <= x.shape[0])).all()
        torch._assert_async(fits, "each length must be from 1 to the padded length")
        is_sorted = (lengths >= lengths.roll(-1)) | (_positions(lengths) == x.shape[1] - 1)
        torch._assert_async(is_sorted.all(), "sort by falling length, or pass enforce_sorted=False")
        live = _positions(x)[:, None] < lengths
        batch_sizes = live.sum(1)[live.any(1)]
        torch._check(batch_sizes.shape[0] <= x.shape[0])  # type: ignore[no-untyped-call]
        self._packings[id(batch_sizes)] = _Packing(batch_sizes, lengths.clone(), live)
        return x[live], batch_sizes

    def _packing(self, batch_sizes: Tensor) -> _Packing:
        if id(batch_sizes) not in self._packings:  # it was packed before the trace
            live = torch.arange(int(batch_sizes[0])) < batch_sizes[:, None]
            self._packings[id(batch_sizes)] = _Packing(batch_sizes, live.sum(0), live)
        return self._packings[id(batch_sizes)]

    def _forward(self, original: Any, layer: Any, input: Any, hx: Any = None) -> Any:
        if not isinstance(input, PackedSequence):
            return original(layer, input, hx)
        packing = self._packing(input.batch_sizes)
        x, axis = packing.padded(input.data), int(layer.batch_first)
        hx = None if hx is None else layer.permute_hidden(hx, input.sorted_indices)
        self._lengths = packing.lengths
        try:
            y, last = original(layer, x.movedim(0, axis), hx)
        finally:
            self._lengths = None
        output = input._replace(data=y.movedim(axis, 0)[packing.live])
        return output, layer.permute_hidden(last, input.unsorted_indices)

    def _layers(self, kind: str, original: Any, x: Tensor, start: Any, *rest: Any) -> Any:
        if self._lengths is None:
            return original(x, start, *rest)
        starts, axis = [start] if torch.is_tensor(start) else list(start), int(rest[-1])
        y, *finals = _ragged(x.movedim(axis, 0), self._lengths, kind, starts, *rest[:-1])
        return y.movedim(0, axis), *finals

    def _pad(
        self, _: Any, data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, total: Any
    ) -> tuple[Tensor, Tensor]:
        packing = self._packing(batch_sizes)
        padded = packing.padded(data, fill)
        if not free_unbacked_symbols(total):
            widths = [*[0, 0] * (padded.ndim - 1), 0, total - padded.shape[0]]
            padded = nn.functional.pad(padded, widths, value=fill)
        elif not self._can_branch:
            torch._assert_async(packing.live[-1].any(), _SHORTER)
        elif not packing.live[-1].any():
            padded = padded[packing.live.any(1)]
        return padded.transpose(0, 1) if batch_first else padded, packing.lengths.clone()


def _positions(x: Tensor) -> Tensor:
    return torch.arange(x.shape[0])
