"""Atomic writes, locks, CSV files, the index of files and the cache. Nothing here loads TensorFlow."""
