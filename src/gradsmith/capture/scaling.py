"""The two ops of `torch.amp.GradScaler`, in plain ones."""

from collections.abc import Sequence

import torch


def unscale(grads: Sequence[torch.Tensor], found: torch.Tensor, inverse: torch.Tensor) -> None:
    for grad in grads:
        found.masked_fill_(~grad.isfinite().all(), 1.0)
        grad.mul_(inverse.reshape(()))


def update_scale(
    scale: torch.Tensor,
    streak: torch.Tensor,
    found: torch.Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> torch.Tensor:
    failed = found.reshape(()) != 0
    is_due, grown = streak + 1 == interval, scale * growth
    kept = torch.where(is_due & grown.isfinite(), grown, scale)
    streak.copy_(torch.where(failed | is_due, 0, streak + 1))
    return scale.copy_(torch.where(failed, scale * backoff, kept))
