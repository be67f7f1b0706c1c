"""Image classification, from scratch or from trained weights. Importing this package registers its components."""

from expkit.experiments.classification.report import ClassReport
from expkit.experiments.classification.task import Classification

__all__ = ["ClassReport", "Classification"]
