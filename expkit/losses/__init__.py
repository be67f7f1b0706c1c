"""Losses for one output of a model. Importing this package registers them as `loss.<name>`."""

from expkit.losses.loss import Loss, Terms, batch_mean

__all__ = ["Loss", "Terms", "batch_mean"]
