"""RNN, GRU and LSTM, over a sequence of any length."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.frontends.onnx.converters.axes import pieces, stacked, unstacked
from gradsmith.frontends.onnx.converters.elementwise import ACTIVATIONS
from gradsmith.frontends.onnx.node import Node, converts_each
from gradsmith.ir import Expr, const
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ops import op
from gradsmith.ops.nn.recurrent import (
    Activation,
    Cell,
    ElmanCell,
    GruCell,
    LstmCell,
    recurrent_layer,
)
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.tensor.shapes import moved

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


def _clipped(node: Node, activation: Activation) -> Activation:
    if (limit := node.get("clip")) is None:
        return activation
    return lambda x: activation(op.minimum(op.maximum(x, -limit), limit))


# From the activations, the weights and biases, and the peepholes of one direction.
_MakeCell = Callable[[Node, Sequence[Activation], Sequence[Any], Any], Cell]


def _rnn(node: Node, functions: Sequence[Activation], weights: Any, _: None) -> Cell:
    return replace(ElmanCell(*weights), activation=_clipped(node, functions[0]))


def _gru(node: Node, functions: Sequence[Activation], weights: Any, _: None) -> Cell:
    return replace(
        GruCell(*weights),
        order="zrn",
        resets_state=not node["linear_before_reset"],
        gate=_clipped(node, functions[0]),
        candidate=_clipped(node, functions[1]),
    )


def _lstm(node: Node, functions: Sequence[Activation], weights: Any, peepholes: Any) -> Cell:
    return replace(
        LstmCell(*weights),
        peepholes=() if peepholes is None else tuple(op.split(peepholes, 3)),
        is_coupled=bool(node["input_forget"]),
        order="iofg",
        gate=_clipped(node, functions[0]),
        candidate=_clipped(node, functions[1]),
        output=functions[2],
    )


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
    "RNN": (_rnn, ["Tanh"], 1),
    "GRU": (_gru, ["Sigmoid", "Tanh"], 1),
    "LSTM": (_lstm, ["Sigmoid", "Tanh", "Tanh"], 2),
}


@converts_each(_LAYERS)
def layer(kind: tuple[_MakeCell, list[str], int], node: Node, *inputs: Any) -> tuple[Expr, ...]:
    make_cell, usual, state_count = kind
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
    steps, batch, hidden = *x.shape[:2], recurrence.shape[2]
    if node.get("hidden_size", hidden) != hidden:
        raise InvalidValueError(f"hidden_size is {node['hidden_size']}, but R is {recurrence.type}")
    if lengths is not None:
        lengths = op.check_index(node.sizes.fit(lengths, [batch]), steps + 1, what="length")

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
        biases = [] if b is None else pieces(b, 0, [r.shape[0]] * 2)
        cell = make_cell(node, functions[index * len(usual) :], [w, r, *biases], p)
        output, final = recurrent_layer(cell, x, tuple(states), backward[index], lengths)
        outputs.append(output)
        finals.append(final)
    y = moved(stacked(node.sizes, outputs, 1), 2, 0 if batch_first else 2)
    last = (stacked(node.sizes, each, int(batch_first)) for each in zip(*finals, strict=True))
    return tuple(as_dtype_of(each, dtype) for each in (y, *last))
