"""Arrays saved with `numpy.savez`."""
