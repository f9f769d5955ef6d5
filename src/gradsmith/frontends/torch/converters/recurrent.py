"""LSTM, GRU and plain recurrent layers, and their single cells."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gradsmith.frontends.formulas import span
from gradsmith.frontends.torch.converters.layers import dropout
from gradsmith.frontends.torch.converters.registry import Site, converts, nn, op
from gradsmith.ir import Expr
from gradsmith.ops.nn.recurrent import Cell, ElmanCell, GruCell, LstmCell, State, recurrent_layer
from gradsmith.ops.tensor.shapes import reshaped

RAGGED = "gradsmith_rnn::ragged"  # our op for layers on rows of different lengths
# Each takes its weights in PyTorch's order.
CELLS: dict[str, Callable[..., Cell]] = {
    "lstm": LstmCell,
    "gru": GruCell,
    "rnn_tanh": ElmanCell,
    "rnn_relu": partial(ElmanCell, activation=partial(nn.relu, slope_at_zero=0)),
}


def _layers(
    kind: str,
    site: Site,
    x: Expr,
    start: Any,
    flat: Any,
    *options: Any,
    lengths: Expr | None = None,
) -> list[Expr]:
    biased, layers, rate, training, both_ways, batch_first = options
    x = op.permute_dims(x, (1, 0, 2)) if batch_first else x
    starts = [start] if isinstance(start, Expr) else start
    directions = (False, True) if both_ways else (False,)
    count = len(flat) // (layers * len(directions))
    finals: list[State] = []
    for layer in range(layers):
        x = dropout(site, x, rate, training) if layer else x
        outputs = []
        for reverse in directions:
            own = flat[len(finals) * count :][:count]
            cell = CELLS[kind](*(own if biased else [*own[:2], None, None, *own[2:]]))
            state = tuple(
                reshaped(span(each, 0, len(finals), 1), (x.shape[1], each.shape[2]))
                for each in starts
            )
            y, final = recurrent_layer(cell, x, state, reverse, lengths)
            outputs.append(y)
            finals.append(final)
        x = op.concat(outputs, -1) if both_ways else outputs[0]
    x = op.permute_dims(x, (1, 0, 2)) if batch_first else x
    return [x, *(op.stack(parts) for parts in zip(*finals, strict=True))]


@converts(RAGGED)
def ragged(site: Site, x: Expr, lengths: Expr, kind: str, *rest: Any) -> list[Expr]:
    return _layers(kind, site, x, *rest, False, lengths=reshaped(lengths, x.shape[1:2]))


def _single(kind: str, site: Site, x: Expr, start: Any, *weights: Any) -> Any:
    cell, is_alone = CELLS[kind](*weights), isinstance(start, Expr)
    state = cell.step(cell.project(x), (start,) if is_alone else tuple(start))
    return state[0] if is_alone else state


for _kind in CELLS:
    converts(f"{_kind}.input")(partial(_layers, _kind))
    converts(f"{_kind}_cell")(partial(_single, _kind))
