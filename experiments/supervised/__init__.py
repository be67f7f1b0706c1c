"""Any Keras model with Keras losses and metrics, and tables. Importing this package registers their tasks."""

from expkit.experiments.supervised.table import TableTask
from expkit.experiments.supervised.task import Supervised

__all__ = ["Supervised", "TableTask"]
