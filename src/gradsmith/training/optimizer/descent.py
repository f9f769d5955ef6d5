"""Optimizers that follow the gradient or a running sum of it."""

from collections.abc import Mapping, Sequence

from gradsmith.ir import Expr
from gradsmith.ops import op
from gradsmith.training.optimizer.base import Groups, Optimizer, Update
from gradsmith.training.optimizer.plan import Hyper
from gradsmith.training.schedule import Schedule


def penalized(grad: Expr, param: Expr, hyper: Hyper) -> Expr:
    """Weight decay as a term of the gradient."""
    return grad if hyper.weight_decay is None else grad + hyper.weight_decay * param


def shrinkage(hyper: Hyper) -> dict[str, Expr]:
    """What `shrunk` needs from `prepare`."""
    return {} if hyper.weight_decay is None else {"shrink": 1 - hyper.lr * hyper.weight_decay}


def shrunk(param: Expr, hyper: Hyper) -> Expr:
    """Weight decay apart from the gradient."""
    return param if hyper.weight_decay is None else param * hyper.shrink


class SGD(Optimizer):
    """Plain gradient descent: `p -= lr * (g + weight_decay * p)`."""

    def __init__(
        self, lr: float | Schedule, weight_decay: float = 0, *, groups: Groups | None = None
    ) -> None:
        super().__init__(lr, groups=groups, weight_decay=weight_decay)

    def update(self, param: Expr, grad: Expr, slots: Sequence[Expr], hyper: Hyper) -> Update:
        return param - hyper.lr * penalized(grad, param, hyper), ()


class MomentumSGD(Optimizer):
    """Gradient descent with momentum. With `g` the gradient plus `weight_decay * p`:

    v = momentum * v + (1 - dampening) * g
    p -= lr * (g + momentum * v if nesterov else v)
    """

    slots = ("v",)
    optional = ("weight_decay", "dampening")

    def __init__(
        self,
        lr: float | Schedule,
        momentum: float,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(
            lr,
            groups=groups,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=bool(nesterov),
        )

    def prepare(self, hyper: Hyper) -> Mapping[str, Expr]:
        return {} if hyper.dampening is None else {"intake": 1 - hyper.dampening}

    def update(self, param: Expr, grad: Expr, slots: Sequence[Expr], hyper: Hyper) -> Update:
        g = penalized(grad, param, hyper)
        v = hyper.momentum * slots[0] + (g if hyper.dampening is None else hyper.intake * g)
        return param - hyper.lr * (g + hyper.momentum * v if hyper.nesterov else v), (v,)


class Lion(Optimizer):
    """Steps of one size, in the direction of a running mean (Chen and others, 2023):

    p = p * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
    m = beta2 * m + (1 - beta2) * g
    """

    slots = ("m",)

    def __init__(
        self,
        lr: float | Schedule,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(lr, groups=groups, betas=betas, weight_decay=weight_decay)

    def prepare(self, hyper: Hyper) -> Mapping[str, Expr]:
        return {"intake1": 1 - hyper.beta1, "intake2": 1 - hyper.beta2, **shrinkage(hyper)}

    def update(self, param: Expr, grad: Expr, slots: Sequence[Expr], hyper: Hyper) -> Update:
        (m,) = slots
        direction = op.sign(hyper.beta1 * m + hyper.intake1 * grad)
        new_m = hyper.beta2 * m + hyper.intake2 * grad
        return shrunk(param, hyper) - hyper.lr * direction, (new_m,)
