"""LSTM, GRU and plain recurrent layers, unrolled over a sequence of fixed length."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from gradsmith.frontends.formulas import span
from gradsmith.frontends.torch.converters.layers import dropout
from gradsmith.frontends.torch.converters.registry import Site, converts, nn, op, refuse
from gradsmith.ir import Expr
from gradsmith.ops.tensor.shapes import reshaped

State = Sequence[Expr]  # the hidden vector first


class _Weights(NamedTuple):
    input: Expr
    hidden: Expr
    input_bias: Expr | None = None
    hidden_bias: Expr | None = None
    projection: Expr | None = None


# From the input's and the hidden vector's share of the gates, and the state, to the next state.
Cell = Callable[[Expr, Expr, State], State]


def _lstm(from_input: Expr, from_hidden: Expr, state: State) -> State:
    admit, keep, candidate, show = op.split(from_input + from_hidden, 4, -1)
    memory = op.sigmoid(keep) * state[1] + op.sigmoid(admit) * op.tanh(candidate)
    return op.sigmoid(show) * op.tanh(memory), memory


def _gru(from_input: Expr, from_hidden: Expr, state: State) -> State:
    reset, update, new = zip(op.split(from_input, 3, -1), op.split(from_hidden, 3, -1), strict=True)
    candidate = op.tanh(new[0] + op.sigmoid(op.add(*reset)) * new[1])
    return [candidate + op.sigmoid(op.add(*update)) * (state[0] - candidate)]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda a, b, _: [op.tanh(a + b)],
    "rnn_relu": lambda a, b, _: [nn.relu(a + b, slope_at_zero=0)],
}


def _row(x: Expr, index: int) -> Expr:
    return reshaped(span(x, 0, index, 1), x.shape[1:])


def _step(cell: Cell, from_input: Expr, state: State, weights: _Weights) -> State:
    hidden, *rest = cell(
        from_input, op.linear(state[0], weights.hidden, weights.hidden_bias), state
    )
    return hidden if weights.projection is None else op.linear(hidden, weights.projection), *rest


def _sweep(cell: Cell, x: Expr, state: State, weights: _Weights, back: bool) -> tuple[Expr, State]:
    # One large product for all the steps, outside the recurrence.
    from_inputs = op.linear(x, weights.input, weights.input_bias)
    times = range(int(x.shape[0]))
    outputs: dict[int, Expr] = {}
    for time in reversed(times) if back else times:
        state = _step(cell, _row(from_inputs, time), state, weights)
        outputs[time] = state[0]
    return op.stack([outputs[time] for time in times]), state


def _stack(cell: Cell, site: Site, x: Expr, start: Any, flat: Any, *rest: Any) -> list[Expr]:
    biased, layers, rate, training, both_ways, batch_first = rest
    x = op.permute_dims(x, (1, 0, 2)) if batch_first else x
    refuse(not isinstance(x.shape[0], int), "over a symbolic length")
    starts = [start] if isinstance(start, Expr) else start
    directions = (False, True) if both_ways else (False,)
    count = len(flat) // (layers * len(directions))
    finals: list[State] = []
    for layer in range(layers):
        x = dropout(site, x, rate, training) if layer else x
        outputs = []
        for back in directions:
            own = flat[len(finals) * count :][:count]
            weights = _Weights(*(own if biased else [*own[:2], None, None, *own[2:]]))
            y, final = _sweep(cell, x, [_row(s, len(finals)) for s in starts], weights, back)
            outputs.append(y)
            finals.append(final)
        x = op.concat(outputs, -1) if both_ways else outputs[0]
    x = op.permute_dims(x, (1, 0, 2)) if batch_first else x
    return [x, *(op.stack(parts) for parts in zip(*finals, strict=True))]


def _single(cell: Cell, site: Site, x: Expr, start: Any, *flat: Any) -> Any:
    weights, alone = _Weights(*flat), isinstance(start, Expr)
    from_input = op.linear(x, weights.input, weights.input_bias)
    state = _step(cell, from_input, [start] if alone else start, weights)
    return state[0] if alone else state


for _name, _cell in _CELLS.items():
    converts(f"{_name}.input")(partial(_stack, _cell))
    converts(f"{_name}_cell")(partial(_single, _cell))
