"""Optimizers. Each is a rule for one parameter, written with ops and compiled into the step."""

from gradsmith.training.optimizer.adaptive import Adam, AdamW, RMSprop
from gradsmith.training.optimizer.base import Optimizer
from gradsmith.training.optimizer.descent import SGD, Lion, MomentumSGD
from gradsmith.training.optimizer.muon import Muon

__all__ = ["SGD", "Adam", "AdamW", "Lion", "MomentumSGD", "Muon", "Optimizer", "RMSprop"]
