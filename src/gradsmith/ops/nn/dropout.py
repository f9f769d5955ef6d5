"""Dropout and other noise, which is a pure function of a key and each element's position."""

from gradsmith.errors import ShapeError
from gradsmith.ir import Call, Expr, Shape, const
from gradsmith.ir.types import same_type
from gradsmith.ops.attributes import Operand, Sizes
from gradsmith.ops.composite import body_of, composite
from gradsmith.ops.nn.common import Probability, flat_positions, floating
from gradsmith.ops.nn.modes import Mode, mode_rule
from gradsmith.ops.primitives.arithmetic import where
from gradsmith.ops.primitives.random import fold_in, random_uniform
from gradsmith.ops.primitives.views import broadcast_to


def _kept(key: Expr, shape: Shape, rate: float) -> Expr:
    if key.ndim:
        raise ShapeError(f"the key must be a scalar, not {key.type}")
    return random_uniform(key, flat_positions(shape)) >= rate


def dropped(x: Expr, key: Expr | None, rate: float) -> Expr:
    """`x` with the elements that `key` drops zeroed, and the others scaled to keep the mean."""
    if key is None:
        return x
    return where(_kept(key, x.shape, rate), x * (1 / (1 - rate) if rate < 1 else 0), 0)


@composite("nn.dropout")
def dropout(data: Operand, rate: Probability = 0.5) -> tuple[Expr, Expr]:
    """`(y, mask)`: `nn.keyed_dropout` in a trainer's `update`, and `(data, ones)` elsewhere."""
    return data, broadcast_to(const(1, floating(data)), data.shape)


@composite("nn.keyed_dropout", widen=True)
def keyed_dropout(data: Operand, key: Operand, rate: Probability = 0.5) -> tuple[Expr, Expr]:
    """`(data * mask / (1 - rate), mask)`, where each element of `mask` is 0 with chance `rate`.

    The mask depends only on `key`, an int64 scalar from `random.fold_in`, and on the position.
    """
    dtype = floating(data)
    return dropped(data, key, rate), _kept(key, data.shape, rate).astype(dtype)


@mode_rule(dropout)
def _dropout_in(call: Call, mode: Mode) -> Expr | None:
    if call.attrs.rate == 0:
        return None
    if not mode.training:
        return body_of(call)
    return keyed_dropout(call.args[0], mode.new_key(), call.attrs.rate)


@composite("nn.uniform")
def uniform(shape: Sizes) -> Expr:
    """float32 noise in [0, 1): new in each `update` and `predict`, and one fixed draw elsewhere."""
    return random_uniform(fold_in(0, 0), flat_positions(shape))


@mode_rule(uniform)
def _uniform_in(call: Call, mode: Mode) -> Expr | None:
    return random_uniform(mode.new_key(), flat_positions(call.shape)) if mode.training else None


@composite("internal.random_bits")
def random_bits(shape: Sizes) -> Expr:
    """int64 noise in all 64 bits, drawn whenever `nn.uniform` is."""
    return fold_in(fold_in(0, 0), flat_positions(shape))


@mode_rule(random_bits)
def _random_bits_in(call: Call, mode: Mode) -> Expr | None:
    return fold_in(mode.new_key(), flat_positions(call.shape)) if mode.training else None


@composite("nn.by_mode")
def by_mode(training: Operand, inference: Operand) -> Expr:
    """`training` in a trainer's `update`, and `inference` elsewhere."""
    if not same_type(training.type, inference.type):
        raise ShapeError(f"training gives {training.type}, but inference {inference.type}")
    return inference


@mode_rule(by_mode)
def _by_mode_in(call: Call, mode: Mode) -> Expr | None:
    return call.args[0 if mode.training else 1]
