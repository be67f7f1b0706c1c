"""Losses for one output of a model. Importing this package registers them as `loss.<name>`."""

from expkit.losses.absolute import L1
from expkit.losses.classes import CrossEntropy, SoftDice
from expkit.losses.loss import Loss, Terms, batch_mean
from expkit.losses.sparse import sparse_cross_entropy
from expkit.losses.survival import Cox

__all__ = ["L1", "Cox", "CrossEntropy", "Loss", "SoftDice", "Terms", "batch_mean", "sparse_cross_entropy"]
