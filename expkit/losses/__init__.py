"""Losses for one output of a model. Importing this package registers them as `loss.<name>`."""

from expkit.losses.loss import Loss, Terms, batch_mean
from expkit.losses.standard import L1, Cox, CrossEntropy, SoftDice, sparse_cross_entropy

__all__ = ["L1", "Cox", "CrossEntropy", "Loss", "SoftDice", "Terms", "batch_mean", "sparse_cross_entropy"]
