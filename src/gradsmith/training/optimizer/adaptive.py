"""Optimizers that divide each element's step by the size of its recent gradients."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from gradsmith.ir import Expr, TensorType
from gradsmith.ops import op
from gradsmith.training.optimizer.base import Groups, Optimizer, Update
from gradsmith.training.optimizer.descent import penalized, shrinkage, shrunk
from gradsmith.training.optimizer.plan import Hyper, Values
from gradsmith.training.schedule import Schedule

BETA_PRODUCTS = {"beta1_product": 1.0, "beta2_product": 1.0}


def _covering(eps: Expr) -> Expr:
    """`eps`, but at least the root of the squares that a step flushes to zero."""
    return op.maximum(eps, math.sqrt(np.finfo(eps.dtype).smallest_normal))


def adam_factors(hyper: Hyper) -> dict[str, Expr]:
    """Both bias corrections as scalars, which leaves one root and one division an element."""
    # Powers of the present betas, as in PyTorch. Running products would differ once a beta changes.
    product1, product2 = hyper.beta1**hyper.step, hyper.beta2**hyper.step
    root = op.sqrt(1 - product2)
    return {
        "beta1_product": product1,
        "beta2_product": product2,
        "intake1": 1 - hyper.beta1,
        "intake2": 1 - hyper.beta2,
        "step_size": hyper.lr * root / (1 - product1),
        "scaled_eps": hyper.eps * root,
    }


def adam_update(
    param: Expr, grad: Expr, slots: Sequence[Expr], hyper: Hyper, eps: Expr | None = None
) -> Update:
    eps = hyper.scaled_eps if eps is None else eps
    m = hyper.beta1 * slots[0] + hyper.intake1 * grad
    v = hyper.beta2 * slots[1] + hyper.intake2 * grad * grad
    return param - hyper.step_size * (m / (op.sqrt(v) + _covering(eps))), (m, v)


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). At step `t`, with `g` the gradient plus `weight_decay * p`:

    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    p -= lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)
    """

    slots = ("m", "v")
    shared: ClassVar[Mapping[str, float]] = BETA_PRODUCTS

    def __init__(
        self,
        lr: float | Schedule,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(lr, groups=groups, betas=betas, eps=eps, weight_decay=weight_decay)

    def prepare(self, hyper: Hyper) -> Mapping[str, Expr]:
        return adam_factors(hyper)

    def update(self, param: Expr, grad: Expr, slots: Sequence[Expr], hyper: Hyper) -> Update:
        return adam_update(param, penalized(grad, param, hyper), slots, hyper)


class AdamW(Adam):
    """`p *= 1 - lr * weight_decay`, and then Adam's step (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        lr: float | Schedule,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, groups=groups)

    def prepare(self, hyper: Hyper) -> Mapping[str, Expr]:
        return adam_factors(hyper) | shrinkage(hyper)

    def update(self, param: Expr, grad: Expr, slots: Sequence[Expr], hyper: Hyper) -> Update:
        return adam_update(shrunk(param, hyper), grad, slots, hyper)


class SparseAdam(Adam):
    """Adam that leaves alone the rows of a table that a step has not looked up, and their moments.

    A table is a parameter that the loss reads only through `nn.embedding`. Its rows follow
    PyTorch's SparseAdam, which adds `eps` before it corrects the bias. The others follow Adam.
    """

    lazy = True

    def __init__(
        self,
        lr: float | Schedule,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        groups: Groups | None = None,
    ) -> None:
        Optimizer.__init__(self, lr, groups=groups, betas=betas, eps=eps)

    def update(self, param: Expr, grad: Expr, slots: Sequence[Expr], hyper: Hyper) -> Update:
        return adam_update(param, grad, slots, hyper)

    def update_rows(self, param: Expr, grad: Expr, slots: Sequence[Expr], hyper: Hyper) -> Update:
        return adam_update(param, grad, slots, hyper, hyper.eps)


class Adagrad(Optimizer):
    """Adagrad (Duchi and others, 2011). At step `t`, with `g` the gradient plus `weight_decay * p`:

    s += g * g
    p -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(initial_accumulator_value + s) + eps)
    """

    slots = ("s",)

    def __init__(
        self,
        lr: float | Schedule,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(
            lr,
            groups=groups,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
        )

    def prepare(self, hyper: Hyper) -> Mapping[str, Expr]:
        return {"step_size": hyper.lr / (1 + (hyper.step - 1) * hyper.lr_decay)}

    def update(self, param: Expr, grad: Expr, slots: Sequence[Expr], hyper: Hyper) -> Update:
        g = penalized(grad, param, hyper)
        squares = slots[0] + g * g
        root = op.sqrt(hyper.initial_accumulator_value + squares)
        return param - hyper.step_size * (g / (root + _covering(hyper.eps))), (squares,)


class RMSprop(Optimizer):
    """RMSprop as PyTorch has it. With `g` the gradient plus `weight_decay * p`:

    v = alpha * v + (1 - alpha) * g * g
    m = alpha * m + (1 - alpha) * g, if centered, and otherwise 0
    b = momentum * b + g / (sqrt(v - m * m) + eps)
    p -= lr * b
    """

    optional = ("weight_decay", "momentum")

    def __init__(
        self,
        lr: float | Schedule,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(
            lr,
            groups=groups,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=bool(centered),
        )

    def slots_for(self, param: TensorType, values: Values) -> Sequence[str]:
        return ["v"] + ["m"] * bool(values["centered"]) + ["b"] * bool(values["momentum"])

    def prepare(self, hyper: Hyper) -> Mapping[str, Expr]:
        return {"intake": 1 - hyper.alpha}

    def update(self, param: Expr, grad: Expr, slots: Sequence[Expr], hyper: Hyper) -> Update:
        g = penalized(grad, param, hyper)
        variance = hyper.alpha * slots[0] + hyper.intake * g * g
        new_slots = [variance]
        if hyper.centered:
            m = hyper.alpha * slots[1] + hyper.intake * g
            new_slots.append(m)
            # Under a steady gradient, rounding can take the difference below zero.
            variance = op.maximum(variance - m * m, 0)
        direction = g / (op.sqrt(variance) + _covering(hyper.eps))
        if hyper.momentum is not None:
            direction = hyper.momentum * slots[-1] + direction
            new_slots.append(direction)
        return param - hyper.lr * direction, new_slots
