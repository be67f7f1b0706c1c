"""Image restoration, such as cloud removal as decloud does it. Importing this package registers its components."""

from expkit.experiments.restoration import records
from expkit.experiments.restoration.task import Restoration

__all__ = ["Restoration", "records"]
