"""Recurrent cells, and a layer that scans one over a sequence of any length.

The fields cover both PyTorch's layers and ONNX's. Weights are `(gates * hidden, inputs)`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gradsmith.ir import Expr
from gradsmith.ops.control import scan
from gradsmith.ops.primitives.arithmetic import where
from gradsmith.ops.primitives.functions import tanh
from gradsmith.ops.primitives.views import iota, reshape
from gradsmith.ops.tensor.elementwise import sigmoid
from gradsmith.ops.tensor.products import linear
from gradsmith.ops.tensor.slicing import split

Activation: TypeAlias = Callable[[Expr], Expr]
State: TypeAlias = tuple[Expr, ...]  # the hidden vector, which is also the output, comes first


@dataclass(frozen=True, eq=False)
class Cell(ABC):
    input_weight: Expr
    hidden_weight: Expr
    input_bias: Expr | None = None
    hidden_bias: Expr | None = None

    def project(self, x: Expr) -> Expr:
        """What the gates get from outside the recurrence, for one step or for all at once."""
        biases = [each for each in (self.input_bias, self.hidden_bias) if each is not None]
        return linear(x, self.input_weight, sum(biases[1:], biases[0]) if biases else None)

    @abstractmethod
    def step(self, projected: Expr, state: State) -> State:
        """The next state."""


@dataclass(frozen=True, eq=False)
class ElmanCell(Cell):
    """Elman, "Finding Structure in Time", 1990."""

    activation: Activation = tanh

    def step(self, projected: Expr, state: State) -> State:
        return (self.activation(projected + linear(state[0], self.hidden_weight)),)


@dataclass(frozen=True, eq=False)
class GruCell(Cell):
    """Cho et al., 2014. `order` names the blocks of the weights: reset, update (z) and new."""

    order: str = "rzn"
    resets_state: bool = False  # before its product, as in the paper, and not the product itself
    gate: Activation = sigmoid
    candidate: Activation = tanh

    def project(self, x: Expr) -> Expr:
        # The reset gate scales the hidden bias, which therefore stays in the step.
        return linear(x, self.input_weight, self.input_bias)

    def step(self, projected: Expr, state: State) -> State:
        (h,), x = state, _blocks(projected, self.order)
        if self.resets_state:
            weight = _blocks(self.hidden_weight, self.order, axis=0)
            bias = {} if self.hidden_bias is None else _blocks(self.hidden_bias, self.order)
            own = {name: linear(h, weight[name], bias.get(name)) for name in "rz"}
            recalled = linear(self.gate(x["r"] + own["r"]) * h, weight["n"], bias.get("n"))
        else:
            own = _blocks(linear(h, self.hidden_weight, self.hidden_bias), self.order)
            recalled = self.gate(x["r"] + own["r"]) * own["n"]
        new = self.candidate(x["n"] + recalled)
        return (new + self.gate(x["z"] + own["z"]) * (h - new),)


@dataclass(frozen=True, eq=False)
class LstmCell(Cell):
    """Hochreiter and Schmidhuber, 1997. `order` names the blocks of the weights: the input, forget
    and output gates, and the candidate (g)."""

    projection: Expr | None = None  # of the hidden vector; Sak et al., 2014
    peepholes: Sequence[Expr] = ()  # from the memory to the input, output and forget gates
    is_coupled: bool = False  # it forgets as much as it lets in
    order: str = "ifgo"
    gate: Activation = sigmoid
    candidate: Activation = tanh
    output: Activation = tanh

    def step(self, projected: Expr, state: State) -> State:
        h, memory = state
        sums = _blocks(projected + linear(h, self.hidden_weight), self.order)
        peepholes = dict(zip("iof", self.peepholes, strict=False))

        def opening(name: str, memory: Expr) -> Expr:
            return self.gate(sums[name] + peepholes[name] * memory if peepholes else sums[name])

        admitted = opening("i", memory)
        kept = 1 - admitted if self.is_coupled else opening("f", memory)
        memory = kept * memory + admitted * self.candidate(sums["g"])
        h = opening("o", memory) * self.output(memory)
        return h if self.projection is None else linear(h, self.projection), memory


def _blocks(x: Expr, names: str, axis: int = -1) -> dict[str, Expr]:
    return dict(zip(names, split(x, len(names), axis), strict=True))


def recurrent_layer(
    cell: Cell, x: Expr, start: State, reverse: bool = False, lengths: Expr | None = None
) -> tuple[Expr, State]:
    """The hidden vector at each step of `x`, which is `(time, batch, inputs)`, and the last state.

    Past its entry in `lengths`, a row gives zeros and keeps its state.
    """
    if lengths is None:

        def step(state: State, projected: Expr) -> tuple[State, Expr]:
            state = cell.step(projected, state)
            return state, state[0]

        final, outputs = scan(step, start, cell.project(x), reverse=reverse)
        return outputs, final

    def masked_step(state: State, given: tuple[Expr, Expr]) -> tuple[State, Expr]:
        projected, is_live = given
        new = cell.step(projected, state)
        return tuple(where(is_live, *pair) for pair in zip(new, state, strict=True)), new[0]

    time, batch, _ = x.shape
    live = reshape(iota(time), (time, 1, 1)) < reshape(lengths.astype("int64"), (batch, 1))
    # Padding may hold anything, and a NaN would reach the weights' gradients through a zero.
    projected = cell.project(where(live, x, 0))
    final, outputs = scan(masked_step, start, (projected, live), reverse=reverse)
    return where(live, outputs, 0), final
