"""Folders with one HDF5 file for each example."""
