"""Folders with one HDF5 file for each example."""

from expkit.data.hdf5.source import Hdf5Source, hdf5, text_of

__all__ = ["Hdf5Source", "hdf5", "text_of"]
