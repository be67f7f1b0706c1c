"""Image restoration, such as cloud removal as decloud does it. Importing this package registers `task.restoration`."""

from expkit.experiments.restoration.task import Restoration

__all__ = ["Restoration"]
