"""Optimizers and learning-rate schedules. Importing this package registers them."""

from expkit.optimizers import lars, schedules, standard

__all__ = ["lars", "schedules", "standard"]
