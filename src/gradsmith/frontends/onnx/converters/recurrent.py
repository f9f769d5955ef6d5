"""RNN, GRU and LSTM, unrolled over a fixed length."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.frontends.onnx.converters.axes import moved, pieces, stacked, unstacked
from gradsmith.frontends.onnx.converters.control import steps_to_unroll
from gradsmith.frontends.onnx.converters.elementwise import ACTIVATIONS
from gradsmith.frontends.onnx.node import Node, converts_each
from gradsmith.ir import Expr, const
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ops import op
from gradsmith.ops.primitives.arithmetic import as_dtype_of

# Each activation's function, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[[Expr, Any, Any], Any], tuple[float, ...]]] = {
    "sigmoid": (lambda x, a, b: op.sigmoid(x), ()),
    "tanh": (lambda x, a, b: op.tanh(x), ()),
    "affine": (lambda x, a, b: x * a + b, (1.0, 0.0)),
    "scaledtanh": (lambda x, a, b: op.tanh(x * b) * a, (1.0, 1.0)),
    "relu": (ACTIVATIONS["Relu"], ()),
    "softsign": (ACTIVATIONS["Softsign"], ()),
    "softplus": (ACTIVATIONS["Softplus"], ()),
    "leakyrelu": (ACTIVATIONS["LeakyRelu"], (0.01,)),
    "thresholdedrelu": (ACTIVATIONS["ThresholdedRelu"], (1.0,)),
    "elu": (ACTIVATIONS["Elu"], (1.0,)),
    "hardsigmoid": (ACTIVATIONS["HardSigmoid"], (0.2, 0.5)),
}


class Direction(NamedTuple):
    """What a cell needs, for one direction of a layer."""

    node: Node
    activations: Sequence[Callable[[Expr], Any]]
    recurrence: Expr  # (gates * hidden, hidden)
    bias: Expr | None  # of the recurrence
    peepholes: Expr | None

    def gates(self, x: Expr, count: int, axis: int = 1) -> list[Expr]:
        return pieces(x, axis, [self.recurrence.shape[1]] * count)

    def activate(self, which: int, x: Expr) -> Any:
        if (limit := self.node.get("clip")) is not None:
            x = op.minimum(op.maximum(x, -limit), limit)
        return self.activations[which](x)


# `cell(direction, projected input, *states)` gives the new states. The first is the output.
Cell = Callable[..., tuple[Expr, ...]]


def _rnn_cell(layer: Direction, x: Expr, h: Expr) -> tuple[Expr, ...]:
    return (layer.activate(0, x + op.linear(h, layer.recurrence, layer.bias)),)


def _gru_cell(layer: Direction, x: Expr, h: Expr) -> tuple[Expr, ...]:
    x_update, x_reset, x_new = layer.gates(x, 3)
    if layer.node["linear_before_reset"]:
        h_update, h_reset, h_new = layer.gates(op.linear(h, layer.recurrence, layer.bias), 3)
        h_new = layer.activate(0, x_reset + h_reset) * h_new
    else:
        weights = layer.gates(layer.recurrence, 3, 0)
        biases = [None] * 3 if layer.bias is None else layer.gates(layer.bias, 3, 0)
        h_update, h_reset = (op.linear(h, weights[gate], biases[gate]) for gate in (0, 1))
        h_new = op.linear(layer.activate(0, x_reset + h_reset) * h, weights[2], biases[2])
    update = layer.activate(0, x_update + h_update)
    return ((1 - update) * layer.activate(1, x_new + h_new) + update * h,)


def _lstm_cell(layer: Direction, x: Expr, h: Expr, c: Expr) -> tuple[Expr, ...]:
    i, o, f, candidate = layer.gates(x + op.linear(h, layer.recurrence, layer.bias), 4)
    peepholes = None if layer.peepholes is None else layer.gates(layer.peepholes, 3, 0)
    if peepholes:
        i, f = i + peepholes[0] * c, f + peepholes[2] * c
    i = layer.activate(0, i)
    f = 1 - i if layer.node["input_forget"] else layer.activate(0, f)
    c = f * c + i * layer.activate(1, candidate)
    o = layer.activate(0, o + peepholes[1] * c if peepholes else o)
    return o * layer.activations[2](c), c


def _activations(node: Node, usual: list[str], directions: int) -> Iterator[Callable[[Expr], Any]]:
    names = node.get("activations", usual * directions)
    if len(names) < len(usual) * directions:
        raise InvalidValueError(f"it needs {len(usual) * directions} activations, not {names}")
    given = iter(node.get("activation_alpha", ())), iter(node.get("activation_beta", ()))
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"with the activation {name}")
        function, defaults = _ACTIVATIONS[name.lower()]
        a, b, *_ = *(next(*pair) for pair in zip(given, defaults, strict=False)), None, None
        yield lambda x, function=function, a=a, b=b: function(x, a, b)  # type: ignore[misc]


# Each layer's cell, its usual activations, and the number of its states.
_LAYERS = {
    "RNN": (_rnn_cell, ["Tanh"], 1),
    "GRU": (_gru_cell, ["Sigmoid", "Tanh"], 1),
    "LSTM": (_lstm_cell, ["Sigmoid", "Tanh", "Tanh"], 2),
}


@converts_each(_LAYERS)
def unrolled(kind: tuple[Cell, list[str], int], node: Node, *inputs: Any) -> tuple[Expr, ...]:
    cell, usual, state_count = kind
    dtype, wide = inputs[0].dtype, compute_dtype(inputs[0].dtype)
    operands: list[Any] = [*inputs, *[None] * (8 - len(inputs))]
    x, weight, recurrence, bias, lengths, *initial, peepholes = (
        as_dtype_of(each, wide) if each is not None and each.dtype == dtype else each
        for each in operands
    )
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    backward = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    # `layout` puts the batch first, in the input, the states and the output.
    batch_first = bool(node.get("layout"))
    x = node.sizes.fit_axis(moved(x, int(batch_first), 0), 2, weight.shape[2])
    steps, batch, hidden = steps_to_unroll(x.shape[0]), x.shape[1], recurrence.shape[2]
    if steps == 0:
        raise UnsupportedError("with no steps")
    if node.get("hidden_size", hidden) != hidden:
        raise InvalidValueError(f"hidden_size is {node['hidden_size']}, but R is {recurrence.type}")
    if lengths is not None:
        lengths = op.check_index(node.sizes.fit(lengths, [batch]), steps + 1, what="length")
        lengths = op.reshape(lengths, (batch, 1))

    def each_direction(operand: Expr | None) -> list[Any]:
        count = len(backward)
        if operand is None:
            return [None] * count
        return unstacked(node.sizes.fit_axis(operand, 0, count), 0, count)

    zeros = op.broadcast_to(const(0, wide), (len(backward), batch, hidden))
    starts = [
        zeros if state is None else node.sizes.fit(moved(state, int(batch_first), 0), zeros.shape)
        for state in initial[:state_count]
    ]
    functions = list(_activations(node, usual, len(backward)))
    outputs, finals = [], []
    split = map(each_direction, (weight, recurrence, bias, peepholes, *starts))
    for index, (w, r, b, p, *states) in enumerate(zip(*split, strict=True)):
        input_bias, own_bias = (None, None) if b is None else pieces(b, 0, [r.shape[0]] * 2)
        layer = Direction(node, functions[index * len(usual) :], r, own_bias, p)
        projected = unstacked(op.linear(x, w, input_bias), 0, steps)
        history = {}
        for step in range(steps)[:: -1 if backward[index] else 1]:
            new = cell(layer, projected[step], *states)
            if lengths is None:
                history[step], states = new[0], list(new)
            else:
                live = lengths > step
                history[step] = op.where(live, new[0], 0)
                states = [op.where(live, *pair) for pair in zip(new, states, strict=True)]
        outputs.append(stacked(node.sizes, [history[step] for step in range(steps)], 0))
        finals.append(states)
    y = moved(stacked(node.sizes, outputs, 1), 2, 0 if batch_first else 2)
    last = (stacked(node.sizes, each, int(batch_first)) for each in zip(*finals, strict=True))
    return tuple(as_dtype_of(each, dtype) for each in (y, *last))
