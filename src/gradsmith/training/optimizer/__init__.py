"""Optimizers. Each is a rule for one parameter, written with ops and compiled into the step."""

from gradsmith.training.optimizer.adaptive import Adagrad, Adam, AdamW, RMSprop, SparseAdam
from gradsmith.training.optimizer.base import Optimizer
from gradsmith.training.optimizer.descent import SGD, Lion, MomentumSGD
from gradsmith.training.optimizer.muon import Muon

__all__ = [
    "SGD", "Adagrad", "Adam", "AdamW", "Lion", "MomentumSGD", "Muon", "Optimizer", "RMSprop",
    "SparseAdam",
]  # fmt: skip
