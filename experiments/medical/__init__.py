"""Medical imaging. Importing this package registers `task.medical` and `task.segment`."""

from expkit.experiments.medical.segmentation.task import Segment
from expkit.experiments.medical.task import Medical

__all__ = ["Medical", "Segment"]
