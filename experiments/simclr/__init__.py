"""SimCLR (Chen, Kornblith, Norouzi and Hinton, 2020). Importing this package registers `task.simclr`."""

from expkit.experiments.simclr.objective import nt_xent
from expkit.experiments.simclr.task import SimCLR

__all__ = ["SimCLR", "nt_xent"]
