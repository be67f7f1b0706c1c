"""Building blocks for image tasks. Importing this package registers the pretrained encoders."""

from expkit.vision import pretrained
from expkit.vision.parent_run import FromRun
from expkit.vision.task import ImageTask

__all__ = ["FromRun", "ImageTask", "pretrained"]
