"""Losses. Called with types they give a function for `AppendLoss`, and with arrays a value."""

from gradsmith.training.loss.base import Loss
from gradsmith.training.loss.distributions import (
    BCEWithLogitsLoss,
    CategoricalCrossEntropyLoss,
    KLDivLoss,
    SoftTargetCrossEntropy,
)
from gradsmith.training.loss.labels import CrossEntropyLoss, MaskedCrossEntropyLoss
from gradsmith.training.loss.registry import build, register
from gradsmith.training.loss.regression import (
    HuberLoss,
    L1Loss,
    MarginRankingLoss,
    MaskedMSELoss,
    MSELoss,
)
from gradsmith.training.loss.sequences import CTCLoss

__all__ = [
    "BCEWithLogitsLoss", "CTCLoss", "CategoricalCrossEntropyLoss", "CrossEntropyLoss", "HuberLoss",
    "KLDivLoss", "L1Loss", "Loss", "MSELoss", "MarginRankingLoss", "MaskedCrossEntropyLoss",
    "MaskedMSELoss", "SoftTargetCrossEntropy", "build", "register",
]  # fmt: skip
