"""Arrays saved with `numpy.savez`."""

from expkit.data.npz.source import npz

__all__ = ["npz"]
