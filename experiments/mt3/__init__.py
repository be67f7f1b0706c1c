"""Meta test-time training and its joint-training baseline. Importing this package registers their components."""

from expkit.experiments.mt3.augment import BatchAugment, Mt3Views
from expkit.experiments.mt3.joint import Joint
from expkit.experiments.mt3.meta import Meta
from expkit.experiments.mt3.network import byol_loss

__all__ = ["BatchAugment", "Joint", "Meta", "Mt3Views", "byol_loss"]
