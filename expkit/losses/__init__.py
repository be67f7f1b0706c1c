"""Losses for one output of a model. Importing this package registers them as `loss.<name>`."""

from expkit.losses.absolute import L1
from expkit.losses.loss import Loss, Terms, batch_mean

__all__ = ["L1", "Loss", "Terms", "batch_mean"]
