"""Building blocks for image tasks. Importing this package registers the pretrained encoders."""

from expkit.vision import pretrained
from expkit.vision.task import ImageTask

__all__ = ["ImageTask", "pretrained"]
