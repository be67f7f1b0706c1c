"""Medical imaging from HDF5 files in the layout of PrognosAIs. Importing this package registers `task.medical`."""

from expkit.experiments.medical.task import Medical

__all__ = ["Medical"]
