"""Muon: momentum, with each matrix's step made nearly orthogonal."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from gradsmith.errors import InvalidValueError
from gradsmith.ir import Expr, TensorType
from gradsmith.ops import op
from gradsmith.training.optimizer.adaptive import BETA_PRODUCTS, adam_factors, adam_update
from gradsmith.training.optimizer.base import Groups, Optimizer, Update
from gradsmith.training.optimizer.descent import shrinkage, shrunk
from gradsmith.training.optimizer.plan import Hyper, Values
from gradsmith.training.schedule import Schedule
from gradsmith.training.settings import as_count

# The quintic of Jordan and others (2024), which drives singular values to about 1 in five rounds.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7


class Muon(Optimizer):
    """Muon for matrices, and AdamW (with `betas` and `eps`) for vectors and scalars:

    m = momentum * m + (1 - momentum) * g
    d = momentum * m + (1 - momentum) * g if nesterov else m
    p = p * (1 - lr * weight_decay) - lr * scale * orthogonalize(d)

    Axes after the first are flattened into columns. `scale` is `sqrt(max(1, rows / columns))`, or
    `0.2 * sqrt(max(rows, columns))` with `adjust_lr_fn="match_rms_adamw"`, under which one rate
    suits both rules. A group with `orthogonalize=False`, such as the embeddings, uses AdamW.
    """

    shared: ClassVar[Mapping[str, float]] = BETA_PRODUCTS

    def __init__(
        self,
        lr: float | Schedule,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        ns_steps: int = 5,
        adjust_lr_fn: str = "original",
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        groups: Groups | None = None,
    ) -> None:
        if adjust_lr_fn not in ("original", "match_rms_adamw"):
            raise InvalidValueError(
                f'adjust_lr_fn must be "original" or "match_rms_adamw", not {adjust_lr_fn!r}'
            )
        self.ns_steps, self.adjust_lr_fn = as_count("ns_steps", ns_steps), adjust_lr_fn
        super().__init__(
            lr,
            groups=groups,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=bool(nesterov),
            betas=betas,
            eps=eps,
            orthogonalize=True,
        )

    def slots_for(self, param: TensorType, values: Values) -> Sequence[str]:
        is_matrix = param.ndim > 1 and param.size != 0
        return ("m",) if is_matrix and values["orthogonalize"] else ("m", "v")

    def prepare(self, hyper: Hyper) -> Mapping[str, Expr]:
        return {"intake": 1 - hyper.momentum, **adam_factors(hyper), **shrinkage(hyper)}

    def update(self, param: Expr, grad: Expr, slots: Sequence[Expr], hyper: Hyper) -> Update:
        if len(slots) == 2:
            return adam_update(shrunk(param, hyper), grad, slots, hyper)
        m = hyper.momentum * slots[0] + hyper.intake * grad
        direction = hyper.momentum * m + hyper.intake * grad if hyper.nesterov else m
        rows, columns = int(param.shape[0]), math.prod(map(int, param.shape[1:]))
        if self.adjust_lr_fn == "original":
            scale = math.sqrt(max(1, rows / columns))
        else:
            scale = 0.2 * math.sqrt(max(rows, columns))
        step = _orthogonalize(op.reshape(direction, (rows, columns)), self.ns_steps)
        return shrunk(param, hyper) - hyper.lr * scale * op.reshape(step, param.shape), (m,)


def _orthogonalize(x: Expr, rounds: int) -> Expr:
    """Newton-Schulz iteration, over the smaller of the two Gram matrices."""
    is_tall = int(x.shape[0]) > int(x.shape[1])
    x = op.permute_dims(x) if is_tall else x
    x = x / op.maximum(op.sqrt(op.sum(x * x)), _LEAST_NORM)
    for _ in range(rounds):
        gram = x @ op.permute_dims(x)
        x = _A * x + (_B * gram + _C * (gram @ gram)) @ x
    return op.permute_dims(x) if is_tall else x
